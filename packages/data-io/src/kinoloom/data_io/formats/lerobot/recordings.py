"""Which episodes were cut from one recording. LeRobot has no place for that, and passes over this file."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage.reading import read_json

_FILE = "meta/recordings.json"
_VERSION = 1


def write_recordings(root: Path, recordings: NDArray[np.int64]) -> None:
    """`recordings` has a number for each `episode_index`. Nothing is written where all differ."""
    distinct, numbers = np.unique(recordings, return_inverse=True)
    if len(distinct) < len(numbers):
        text = json.dumps({"version": _VERSION, "recordings": numbers.tolist()})
        (root / _FILE).write_text(text, encoding="utf-8")


def read_recordings(root: Path, episode_ids: NDArray[np.int64]) -> NDArray[np.int64] | None:
    """An episode that was added later is a recording of its own."""
    if not (path := root / _FILE).exists():
        return None
    match read_json(path):
        case {"version": version, "recordings": list(numbers)} if version == _VERSION and all(
            type(number) is int and 0 <= number < len(numbers) for number in numbers
        ):
            recordings, listed = episode_ids.copy(), episode_ids < len(numbers)
            recordings[listed] = np.array(numbers, np.int64)[episode_ids[listed]]
            return recordings
    raise DatasetError(f"{path} is no list of recordings in version {_VERSION}; convert again, or remove it")
