"""How a run of config version 1 read, recognized and split its data. It stored no more than a digest."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io import Dataset, DatasetError, split_episodes
from kinoloom.data_io.storage import is_remote

_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "eval", "test")
_RATES = {"dobbe": 3.75, "libero_openvla": None}
_TRIED_PAUSES, _LEAST_PAUSE_S = 16, 2.0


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
    unstated = {"fps", "splits"}
    if dataset.fact("state").origin == "catalogue":
        unstated.add("state")
    return facts | {key: value for key, value in dataset.first_reading.items() if key not in unstated}


def restore_first_rate(dataset: Dataset) -> None:
    """Undo what the catalogue or the reader has since learnt of a dataset's rate."""
    if "fps" in dataset.first_reading:
        dataset.know("fps", dataset.first_reading["fps"])
    if dataset.entry and dataset.entry.name in _RATES and dataset.fact("fps").origin == "catalogue":
        dataset.know("fps", _RATES[dataset.entry.name], origin="catalogue")


def episodes_with(dataset: Dataset, digest: str) -> NDArray[np.int64] | None:
    """The episodes that the dataset had when it had that `digest`, if it has at most been added to since."""

    @cache
    def held_by(index: int) -> bytes:
        episode, held = dataset[index], b""
        with suppress(DatasetError):  # Clips of video can be had without the numbers.
            held = f"{episode.fps}:{episode.task}".encode(errors="replace")
            held += b"" if (actions := episode.actions) is None else actions.tobytes()
        return held

    def fits(episodes: NDArray[np.int64], lengths: "hashlib.blake2b | None" = None) -> bool:
        whole = lengths or hashlib.blake2b(dataset.lengths[episodes].tobytes(), digest_size=16)
        for index in episodes[:: max(len(episodes) // 8, 1)].tolist():
            whole.update(held_by(index))
        return whole.hexdigest() == digest

    if fits(everything := np.arange(len(dataset))):
        return everything
    if (older := next(filter(fits, _earlier_files(dataset)), None)) is not None:
        return older
    lengths = hashlib.blake2b(digest_size=16)
    for count in range(1, len(dataset)):
        lengths.update(dataset.lengths[count - 1 : count].tobytes())
        if fits(everything[:count], lengths.copy()):
            # Videos of one length and caption fit however they are chosen, and then nothing is known.
            return None if fits(everything[-count:]) else everything[:count]
    return None


def _earlier_files(dataset: Dataset) -> Iterator[NDArray[np.int64]]:
    """The episodes whose videos were there before each of the longest pauses in their writing."""
    if dataset.format != "videos" or is_remote(dataset.path):
        return
    written_s = np.zeros(len(dataset))
    for episode in dataset:
        with suppress(DatasetError, OSError):
            if span := episode.video(dataset.cameras[0]):
                written_s[episode.index] = span.path.stat().st_mtime
    times_s = np.sort(written_s)
    for pause in np.argsort(-(pauses_s := np.diff(times_s)))[:_TRIED_PAUSES]:
        if pauses_s[pause] >= _LEAST_PAUSE_S:
            yield np.flatnonzero(written_s <= times_s[pause])


def first_sides(
    dataset: Dataset, episodes: NDArray[np.int64], held_out: float, *, by_files: bool
) -> tuple[list[int], list[int]]:
    """The training and held-out ones among these `episodes`, which went by their positions."""
    recordings = np.arange(len(dataset)) if dataset.recordings is None else dataset.recordings
    splits = dataset.first_reading.get("splits", dataset.splits) if by_files else {}
    parts = {name.lower(): own for name, each in splits.items() if len(own := np.intersect1d(each, episodes))}
    pool = next((parts[name] for name in _TRAINING if name in parts), episodes)
    for named in (parts[name] for name in _HELD_OUT if held_out and name in parts):
        training = np.setdiff1d(pool, named)
        unseen = named[~np.isin(recordings[named], recordings[training])]
        if len(training) and len(unseen):
            return training.tolist(), unseen.tolist()
    distinct = np.unique(recordings[pool])
    held = np.isin(recordings[pool], distinct[split_episodes(len(distinct), held_out)[1]])
    return pool[~held].tolist(), pool[held].tolist()
