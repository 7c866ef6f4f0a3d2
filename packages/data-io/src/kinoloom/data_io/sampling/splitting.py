"""Training and held-out episodes, with no recording on both sides."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..identity.digests import scrambled
from ..identity.recordings import joined, marks_of

_TRAINING_NAMES = ("train", "training")
_HELD_OUT_NAMES = ("val", "valid", "validation", "eval", "test")

_UNUSED, _FREE, _TRAINING, _HELD_OUT = range(4)
"""What the files ask for an episode."""

Sides = tuple[list[int], list[int]]


@dataclass(frozen=True)
class History:
    """The marks of the episodes that earlier runs trained on, and of those that they held out."""

    trained: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    held_out: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def of(cls, trained: NDArray[np.uint64], held_out: NDArray[np.uint64]) -> "History":
        """From marks that may repeat, or be 0. One that is on both sides counts as trained on."""

        def distinct(marks: NDArray[np.uint64]) -> NDArray[np.uint64]:
            marks = np.sort(marks)
            return np.compress(np.diff(marks, prepend=np.uint64(0)) != 0, marks)

        trained, held_out = distinct(trained), distinct(held_out)
        return cls(trained, np.setdiff1d(held_out, trained, assume_unique=True))


def split_episodes(count: int, held_out: float, seed: int = 0) -> Sides:
    """Split the numbers 0 to `count` - 1 into (training, held out), each in rising order.

    `held_out` is a share. Each side gets at least one, unless the share is 0 or there is only one. It knows
    nothing of what the episodes hold; for a dataset, use `split_dataset`.
    """
    _require_share(held_out)
    kept = min(max(round(count * held_out), 1), count - 1) if held_out and count else 0
    ranked = sorted(
        range(count), key=lambda i: hashlib.blake2b(f"{seed}:{i}".encode(), digest_size=8).digest()
    )
    return sorted(ranked[kept:]), sorted(ranked[:kept])


def split_dataset(dataset: Dataset, held_out: float, *, by_files: bool = True, seed: int = 0) -> Sides:
    """Split a dataset's episodes into (training, held out), with all cuts and copies of a recording together.

    A recording is held out, with the probability `held_out`, by a hash of what it holds and of `seed`. So it
    stays on its side when others are added or dropped, except that a small dataset gets one on each side.

    With `by_files`, a dataset that names its own training part is trained on that alone. Its validation part
    (or else its test part) is then held out in place of a share, less any recording that is also trained on.
    """
    return split_together([dataset], held_out, by_files=by_files, seed=seed)[0]


def split_together(
    datasets: Sequence[Dataset],
    held_out: float,
    *,
    by_files: bool = True,
    seed: int = 0,
    keep_failed: bool = True,
    history: History | None = None,
) -> list[Sides]:
    """`split_dataset` for the members of a mixture: what several of them hold falls on one side in all.

    The recordings of a `history` stay on their sides. Without `keep_failed`, failures are on neither.
    """
    _require_share(held_out)
    each = [marks_of(dataset, pictures=len(datasets) > 1 or history is not None) for dataset in datasets]
    roles = np.concatenate(
        [
            _roles(dataset, marks[:, 0], by_files=by_files, scored=held_out > 0, keep_failed=keep_failed)
            for dataset, marks in zip(datasets, each, strict=True)
        ]
    )
    marks = np.concatenate(each)
    keys = joined(marks) if len(datasets) > 1 else marks[:, 0]
    ranks = scrambled(keys ^ scrambled(np.array([seed % 2**64], np.uint64))) / 2.0**64

    def whole(chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """With all other episodes of their recordings."""
        return chosen | np.isin(keys, keys[chosen & (keys != 0)]) if chosen.any() else chosen

    trained = was_held = np.zeros(len(keys), bool)
    if history is not None:
        known = history.trained, history.held_out
        trained, was_held = (whole(np.any(np.isin(marks, it), 1)) for it in known)
    trained = trained | whole((roles == _TRAINING) & ~was_held) | ((keys == 0) & (roles != _HELD_OUT))
    held = ~trained & (was_held | whole(roles == _HELD_OUT) | ((roles == _FREE) & (ranks < held_out)))
    members = [slice(*bounds) for bounds in pairwise([0, *accumulate(map(len, datasets))])]
    trainable = (roles == _FREE) | (roles == _TRAINING)

    needed = []  # A recording of each member, which no other may take for its held-out one.
    for member in members:
        sound = trainable[member] & (keys[member] != 0)
        if sound.any() and not (sound & trained[member]).any():
            preference = np.where(sound, ranks[member] - held[member], -2)
            needed.append(keys[member][preference.argmax()])
            if held[member][preference.argmax()]:
                held &= keys != needed[-1]
    free = (roles == _FREE) & ~trained & ~np.isin(keys, np.array(needed, np.uint64))
    for member in members if held_out else ():
        if free[member].any() and not (held[member] & (roles[member] != _UNUSED)).any():
            held |= keys == keys[member][np.where(free[member], ranks[member], 2).argmin()]
    sides = trainable & ~held, held & (roles != _UNUSED)
    return [(np.flatnonzero(sides[0][m]).tolist(), np.flatnonzero(sides[1][m]).tolist()) for m in members]


def named_parts(dataset: Dataset) -> list[NDArray[np.bool_]]:
    """Which episodes the files give for training, and then those of each part that they hold out."""
    parts = {}
    for name, members in dataset.splits.items():
        if len(members):
            parts[name.lower()] = np.zeros(len(dataset), bool)
            parts[name.lower()][members] = True
    held_out = [parts[name] for name in _HELD_OUT_NAMES if name in parts]
    others = ~np.any([np.zeros(len(dataset), bool), *held_out], 0)
    pool = next((parts[name] for name in _TRAINING_NAMES if name in parts), others)
    return [pool if pool.any() else ~pool, *held_out]


def _roles(
    dataset: Dataset, keys: NDArray[np.uint64], *, by_files: bool, scored: bool, keep_failed: bool
) -> NDArray[np.int64]:
    usable = np.ones(len(dataset), bool) if keep_failed or dataset.failed is None else ~dataset.failed
    pool, *parts = (part & usable for part in named_parts(dataset)) if by_files else [usable]
    for named in parts if scored else ():
        training = pool & ~named
        if training.any() and (named & ~np.isin(keys, keys[training & (keys != 0)])).any():
            return np.select([named, training], [_HELD_OUT, _TRAINING], _UNUSED)
    return np.where(pool, _FREE, _UNUSED)


def _require_share(held_out: float) -> None:
    if not 0 <= held_out < 1:
        raise ValueError(f"held_out must be at least 0 and below 1, not {held_out}")
