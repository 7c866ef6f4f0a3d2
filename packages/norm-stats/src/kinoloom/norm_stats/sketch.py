"""A mergeable quantile sketch (Karnin, Lang and Liberty, 2016) over all dimensions at once.

It keeps actual values and only ever compares them, so offsets, outliers and ties cannot hurt it.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .stats import Array

# Capacities shrink by _DECAY from the top level down, so all levels hold three times the top at most.
_TOP_CAPACITY = 24_576
_DECAY = 2 / 3
_LEAST_CAPACITY = 64

WeightedValues = tuple[NDArray[Any], float]
"""Values (D, N), and the number of rows that each of them stands for."""


class Sketch:
    def __init__(self) -> None:
        # Sorted (D, N) arrays, never changed in place; a value of level L stands for 2**L rows.
        self._levels: dict[int, NDArray[Any]] = {}
        self._halvings = 0

    def add(self, ordered: NDArray[Any]) -> None:
        """Take in a (D, N) block that is sorted along N. The caller may reuse its memory afterwards."""
        self._insert(0, ordered.view())
        self._compact()

    def merge(self, other: Sketch) -> None:
        for level, run in list(other._levels.items()):
            self._insert(level, run)
        self._halvings += other._halvings
        self._compact()

    def runs(self) -> list[WeightedValues]:
        return [(run, 2.0**level) for level, run in self._levels.items()]

    def _insert(self, level: int, run: NDArray[Any]) -> None:
        if level in self._levels:
            run = np.concatenate([self._levels[level], run], axis=1)
            run.sort(axis=1)
        self._levels[level] = run

    def _compact(self) -> None:
        while (level := self._lowest_overfull()) is not None:
            run = self._levels.pop(level)
            # A coin that depends on the data: results repeat, yet the errors of separate shards cancel.
            self._halvings += 1
            coin = zlib.crc32(run[:, run.shape[1] // 2].tobytes() + b"%d" % self._halvings) & 1
            if run.shape[1] % 2:
                self._levels[level], run = run[:, :1].copy(), run[:, 1:]
            self._insert(level + 1, run[:, coin::2])
        for level, run in self._levels.items():
            if run.base is not None:  # A view would keep, or share, the memory behind it.
                self._levels[level] = run.copy()

    def _lowest_overfull(self) -> int | None:
        for level in sorted(self._levels):
            capacity = max(_LEAST_CAPACITY, _TOP_CAPACITY * _DECAY ** (max(self._levels) - level))
            if self._levels[level].shape[1] > capacity:
                return level
        return None


def weighted_quantiles(runs: list[WeightedValues], levels: Array) -> Array:
    """(Q, D) quantiles. Where every weight is 1 they are those of `numpy.quantile`, bit for bit."""
    weights = np.concatenate([np.full(run.shape[1], weight) for run, weight in runs])
    position = levels * (np.rint(weights.sum()) - 1)
    rank = np.floor(position)
    neighbours = np.empty((len(runs[0][0]), 2, len(levels)))
    for dimension in range(len(neighbours)):
        values = np.concatenate([run[dimension] for run, _ in runs])
        order = np.argsort(values)
        index = np.searchsorted(np.cumsum(weights[order]), np.stack([rank + 0.5, rank + 1.5]))
        neighbours[dimension] = values[order[np.minimum(index, len(order) - 1)]]
    result = np.empty((len(levels), len(neighbours)))
    for row, fraction in enumerate(position - rank):
        result[row] = np.quantile(neighbours[:, :, row], fraction, axis=1)
    return result
