"""How a run of config version 1 read, recognized and split its data. It stored no more than a digest."""

import hashlib
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from kinoloom.data_io import Dataset, DatasetError, split_episodes

_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "eval", "test")
_RATES = {"dobbe": 3.75, "libero_openvla": None}


def first_facts(dataset: Dataset) -> dict[str, Any]:
    """What to state so that a dataset has the steps and the pictures that it had for such a run."""
    usual = {"filler": [], "executed": "", "observation": "before"}
    facts: dict[str, Any] = {
        key: each for key, each in usual.items() if dataset.fact(key).origin != "unknown"
    }
    for key, each in (("channels", "rgb"), ("way_up", "upright")):
        known = {name: dataset.fact(key, name) for name in dataset.cameras}
        if cameras := [name for name, fact in known.items() if fact.origin == "catalogue" or not fact.value]:
            facts[key] = dict.fromkeys(cameras, each)
    if dataset.first_state is not None and dataset.fact("state").origin != "catalogue":
        facts["state"] = dataset.first_state
    return facts | {key: value for key, value in (dataset.first_reading or {}).items() if key != "fps"}


def restore_first_rate(dataset: Dataset) -> None:
    """Undo what the catalogue or the reader has since learnt of a dataset's rate."""
    if "fps" in (first := dataset.first_reading or {}):
        dataset.know("fps", first["fps"])
    if dataset.entry and dataset.entry.name in _RATES and dataset.fact("fps").origin == "catalogue":
        dataset.know("fps", _RATES[dataset.entry.name], origin="catalogue")


def count_of(dataset: Dataset, digest: str) -> int | None:
    """How many episodes the dataset had when it had that `digest`, if it has at most been added to since."""

    @cache
    def held_by(index: int) -> bytes:
        episode, held = dataset[index], b""
        with suppress(DatasetError):  # Clips of video can be had without the numbers.
            held = f"{episode.fps}:{episode.task}".encode(errors="replace")
            held += b"" if (actions := episode.actions) is None else actions.tobytes()
        return held

    def fits(count: int, lengths: "hashlib.blake2b") -> bool:
        whole = lengths.copy()
        for index in range(0, count, max(count // 8, 1)):
            whole.update(held_by(index))
        return whole.hexdigest() == digest

    if fits(len(dataset), hashlib.blake2b(dataset.lengths.tobytes(), digest_size=16)):
        return len(dataset)
    lengths = hashlib.blake2b(digest_size=16)
    for count in range(1, len(dataset)):
        lengths.update(dataset.lengths[count - 1 : count].tobytes())
        if fits(count, lengths):
            return count
    return None


def first_sides(
    dataset: Dataset, count: int, held_out: float, *, by_files: bool
) -> tuple[list[int], list[int]]:
    """The training and held-out ones among the first `count` episodes, which went by their positions."""
    recordings, splits = dataset.first_grouping or (dataset.recordings, dataset.splits)
    recordings = np.arange(count) if recordings is None else recordings
    parts = {
        name.lower(): each[each < count] for name, each in splits.items() if by_files and (each < count).any()
    }
    pool = next((np.unique(parts[name]) for name in _TRAINING if name in parts), np.arange(count))
    for named in (np.unique(parts[name]) for name in _HELD_OUT if held_out and name in parts):
        training = np.setdiff1d(pool, named)
        unseen = named[~np.isin(recordings[named], recordings[training])]
        if len(training) and len(unseen):
            return training.tolist(), unseen.tolist()
    distinct = np.unique(recordings[pool])
    held = np.isin(recordings[pool], distinct[split_episodes(len(distinct), held_out)[1]])
    return pool[~held].tolist(), pool[held].tolist()
