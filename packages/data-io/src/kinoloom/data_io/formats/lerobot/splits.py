"""Splits that are no ranges of episodes. LeRobot has no place for them, and ignores their file."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage.reading import read_json

SPLITS_FILE = "meta/splits.json"

_VERSION = 1

Splits = Mapping[str, NDArray[np.int64]]


def write_scattered_splits(root: Path, splits: Splits, episodes: int) -> None:
    """Store the `episode_index` of each split's members, out of so many episodes."""
    members = {name: numbers.tolist() for name, numbers in splits.items()}
    text = json.dumps({"version": _VERSION, "episodes": episodes, "splits": members})
    (root / SPLITS_FILE).parent.mkdir(parents=True, exist_ok=True)
    (root / SPLITS_FILE).write_text(text, encoding="utf-8")


def read_scattered_splits(root: Path, episode_ids: NDArray[np.int64]) -> dict[str, NDArray[np.int64]] | None:
    """The positions in each split, where they are stored. As in LeRobot, a later episode joins "train"."""
    if not (path := root / SPLITS_FILE).exists():
        return None
    match read_json(path):
        case {"version": version, "episodes": int(count), "splits": dict(splits)} if (
            version == _VERSION
            and all(
                isinstance(members, list) and all(type(each) is int and 0 <= each < count for each in members)
                for members in splits.values()
            )
        ):
            return {
                name: np.flatnonzero(
                    np.isin(episode_ids, members) | ((episode_ids >= count) & (name == "train"))
                )
                for name, members in splits.items()
            }
    raise DatasetError(f"{path} is no list of splits in version {_VERSION}; convert again, or remove it")
