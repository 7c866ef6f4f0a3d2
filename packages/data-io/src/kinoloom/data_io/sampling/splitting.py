"""Training and held-out episodes, with no footage on both sides."""

import hashlib

import numpy as np

from ..episode import Dataset

_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "eval", "test")


def split_episodes(count: int, held_out: float, seed: int = 0) -> tuple[list[int], list[int]]:
    """Split the episodes 0 to `count` - 1 into (training, held out), each in rising order.

    `held_out` is a share. Each side gets at least one episode, unless the share is 0 or there is only
    one. Episodes are ranked by a hash of their number, so appending more moves few of them across.
    """
    if not 0 <= held_out < 1:
        raise ValueError(f"held_out must be at least 0 and below 1, not {held_out}")
    kept = min(max(round(count * held_out), 1), count - 1) if held_out and count else 0
    ranked = sorted(
        range(count), key=lambda i: hashlib.blake2b(f"{seed}:{i}".encode(), digest_size=8).digest()
    )
    return sorted(ranked[kept:]), sorted(ranked[:kept])


def split_dataset(dataset: Dataset, held_out: float, *, by_files: bool = True) -> tuple[list[int], list[int]]:
    """Split a dataset's episodes into (training, held out), with all of one recording on one side.

    With `by_files`, a dataset that names its own training part is trained on that alone. Its validation part
    (or else its test part) is then held out in place of a share, less any recording that is also trained on.
    """
    recordings = np.arange(len(dataset)) if dataset.recordings is None else dataset.recordings
    parts = {name.lower(): each for name, each in dataset.splits.items() if by_files and len(each)}
    pool = next((np.unique(parts[name]) for name in _TRAINING if name in parts), np.arange(len(dataset)))
    for named in (np.unique(parts[name]) for name in _HELD_OUT if held_out and name in parts):
        training = np.setdiff1d(pool, named)
        unseen = named[~np.isin(recordings[named], recordings[training])]
        if len(training) and len(unseen):
            return training.tolist(), unseen.tolist()
    distinct = np.unique(recordings[pool])
    held = np.isin(recordings[pool], distinct[split_episodes(len(distinct), held_out)[1]])
    return pool[~held].tolist(), pool[held].tolist()
