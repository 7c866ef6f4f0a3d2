"""Exact quantiles in one pass, where they lie near the ends: q01 is among the least 1% of the values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .selection import interpolate


class _Least:
    """The `size` least values that have been added."""

    def __init__(self, size: int, limit: NDArray[Any] | None = None) -> None:
        self.size = size
        # Where known, `size` values are no greater than this. Not a scalar, which float32 input would round.
        self.limit = limit
        self._parts: list[NDArray[Any]] = []
        self._held = 0

    def add(self, values: NDArray[Any], *, negate: bool = False) -> None:
        if not self.size:
            return
        if self.limit is not None:
            values = values[values > -self.limit if negate else values < self.limit]
        if values.size:
            self._parts.append(-values if negate else values.copy())
            self._held += values.size
        if self._held > 1.5 * self.size:
            self.values()

    def values(self) -> NDArray[Any]:
        """The values that are kept, in no order."""
        values = np.concatenate(self._parts) if self._parts else np.empty(0, np.float32)
        if len(values) > self.size:
            values.partition(self.size - 1)
            values = values[: self.size].copy()
            self.limit = values[-1:].copy()
        self._parts, self._held = [values], len(values)
        return values


class Tails:
    """The least and the greatest values of every dimension of one lane."""

    def __init__(self, levels: Sequence[float], most_rows: int, width: int) -> None:
        self._levels, self._most_rows = levels, most_rows
        reaches = ([q for q in levels if q <= 0.5], [1 - q for q in levels if q > 0.5])
        sizes = [math.ceil(most_rows * max(reach)) + 2 if reach else 0 for reach in reaches]
        self._ends = [[_Least(size) for size in sizes] for _ in range(width)]
        self.values_kept = width * sum(sizes)

    def branch(self) -> Tails:
        """Empty tails to merge into these later. They ignore what these have already ruled out."""
        branch = Tails(self._levels, self._most_rows, 0)
        branch._ends = [[_Least(end.size, end.limit) for end in ends] for ends in self._ends]
        return branch

    def add(self, block: NDArray[Any]) -> None:
        for values, (lower, upper) in zip(block, self._ends, strict=True):
            lower.add(values)
            upper.add(values, negate=True)

    def kept(self) -> list[NDArray[Any]]:
        """The values at each end, to `merge` into the tails that these branched from."""
        return [end.values() for ends in self._ends for end in ends]

    def merge(self, kept: list[NDArray[Any]]) -> None:
        for end, values in zip(chain.from_iterable(self._ends), kept, strict=True):
            end.add(values)
            end.values()

    def quantiles(self, count: int) -> dict[float, NDArray[np.float64]]:
        ordered = [[np.sort(end.values()) for end in ends] for ends in self._ends]

        def at_rank(rank: int, is_lower: bool) -> list[float]:
            return [float(lower[rank] if is_lower else -upper[count - 1 - rank]) for lower, upper in ordered]

        # Adding 0 turns -0.0 into 0.0. Which of the two a tie keeps depends on how the shards ran.
        return {q: interpolate(q, count, partial(at_rank, is_lower=q <= 0.5)) + 0 for q in self._levels}
