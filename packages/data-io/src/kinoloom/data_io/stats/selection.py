"""Exact quantiles of more values than fit in memory, after Floyd and Rivest (1975).

A random sample gives two values that very probably bracket the wanted rank. A pass over the data counts what
lies below the bracket and gathers what lies inside, which settles the rank. Where too much lies inside, the
pass gathers a sample of it for a narrower bracket; where the bracket missed, the next one lies beside it.
The sample decides only how many passes there are, never the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

MARGIN_SIGMAS = 5.0


@dataclass(frozen=True)
class Bracket:
    dimension: int
    ranks: tuple[int, ...]
    low: float
    high: float
    expected: float
    """About how many values lie strictly inside."""


@dataclass
class Tally:
    """What a pass, or a part of one, has seen of a bracket."""

    below: int = 0
    at_low: int = 0
    inside: int = 0
    at_high: int = 0
    gathered: list[NDArray[Any]] = field(default_factory=list)

    def add(self, values: NDArray[Any], bracket: Bracket, rate: float, rng: np.random.Generator) -> None:
        low, high = bracket.low, bracket.high
        if values.dtype == np.float32 and not (_fits_float32(low) and _fits_float32(high)):
            values = values.astype(np.float64)
        below, through = values < low, values <= high
        count = int(np.count_nonzero(below))
        self.below += count
        if low == high:
            self.at_low += int(np.count_nonzero(through)) - count
            return
        through ^= below
        # Values at the two ends are only counted, so that ties, as of a 0/1 gripper, take no memory.
        if (within := values[through]).size:
            inside = within[(within > low) & (within < high)]
            at_low = int(np.count_nonzero(within == low))
            self.at_low += at_low
            self.inside += inside.size
            self.at_high += within.size - inside.size - at_low
            if (kept := thin(inside, rate, rng)).size:
                self.gathered.append(kept)

    def merge(self, other: Tally) -> None:
        self.below += other.below
        self.at_low += other.at_low
        self.inside += other.inside
        self.at_high += other.at_high
        self.gathered += other.gathered

    def joined(self) -> Tally:
        """This tally with one array for its many small ones, which are slow to store and to send."""
        return replace(self, gathered=[np.concatenate(self.gathered)] if self.gathered else [])


class Selection:
    """The search for the quantiles of one lane. It is over when no `brackets` are left."""

    def __init__(
        self,
        levels: Sequence[float],
        count: int,
        sample: NDArray[Any],
        low: NDArray[np.float64],
        high: NDArray[np.float64],
    ) -> None:
        """`sample` is (D, M), drawn evenly from the `count` rows and sorted along M."""
        self._count, self._low, self._high = count, low, high
        self._levels = levels
        self._found: dict[tuple[int, int], float] = {}
        self.brackets: list[Bracket] = []
        for dimension, values in enumerate(sample):
            for ranks in dict.fromkeys(_neighbours(level, count) for level in levels):
                self._narrow(dimension, ranks, low[dimension], high[dimension], 0, count, values)

    def advance(self, tallies: Sequence[Tally]) -> None:
        """Take in a whole pass over the data, with a tally for each of the `brackets`."""
        brackets, self.brackets = self.brackets, []
        for bracket, tally in zip(brackets, tallies, strict=True):
            for low, high, first, size, known in self._zones(bracket, tally):
                if ranks := tuple(rank for rank in bracket.ranks if first <= rank < first + size):
                    sample = np.sort(np.concatenate(known)) if known else np.empty(0)
                    self._narrow(bracket.dimension, ranks, low, high, first, size, sample)

    def quantiles(self, count: int) -> dict[float, NDArray[np.float64]]:
        def at_rank(rank: int) -> list[float]:
            return [self._found[dimension, rank] for dimension in range(len(self._low))]

        return {level: interpolate(level, count, at_rank) for level in self._levels}

    def _zones(self, bracket: Bracket, tally: Tally) -> Iterator[tuple[float, float, int, int, list[Any]]]:
        """The five ranges that a bracket divides the values into: ends, first rank, size and known values."""
        least, greatest = self._low[bracket.dimension], self._high[bracket.dimension]
        first = 0
        for low, high, size, known in (
            (least, bracket.low, tally.below, []),
            (bracket.low, bracket.low, tally.at_low, []),
            (bracket.low, bracket.high, tally.inside, tally.gathered),
            (bracket.high, bracket.high, tally.at_high, []),
        ):
            yield low, high, first, size, known
            first += size
        yield bracket.high, greatest, first, self._count - first, []

    def _narrow(
        self,
        dimension: int,
        ranks: tuple[int, ...],
        low: float,
        high: float,
        first: int,
        size: int,
        sample: NDArray[Any],
    ) -> None:
        """Settle or bracket ranks among the `size` values in low..high, whose own ranks start at `first`."""
        if low == high or len(sample) == size:
            for rank in ranks:
                self._found[dimension, rank] = float(low if low == high else sample[rank - first])
            return
        share = (ranks[0] - first + 0.5) / size
        margin = MARGIN_SIGMAS * (math.sqrt(len(sample) * share * (1 - share)) + 2)
        start, stop = math.floor(share * len(sample) - margin), math.ceil(share * len(sample) + margin)
        low = float(sample[start] if start >= 0 else low)
        high = float(sample[stop] if stop < len(sample) else high)
        part = sample[max(start, 0) : stop]
        inside = np.count_nonzero((part > low) & (part < high))
        self.brackets.append(Bracket(dimension, ranks, low, high, (inside + 1) / (len(sample) + 1) * size))


def thin(values: NDArray[Any], rate: float, rng: np.random.Generator) -> NDArray[Any]:
    """Keep each position along the last axis with probability `rate`."""
    if rate >= 1:
        return values
    size = values.shape[-1]
    return values.take(rng.choice(size, rng.binomial(size, rate), replace=False, shuffle=False), axis=-1)


def interpolate(level: float, count: int, at_rank: Callable[[int], list[float]]) -> NDArray[np.float64]:
    """What `numpy.quantile` gives, bit for bit, from the values of each dimension at two ranks."""
    ranks = _neighbours(level, count)
    return np.asarray(np.quantile([at_rank(rank) for rank in ranks], (count - 1) * level - ranks[0], axis=0))


def _neighbours(level: float, count: int) -> tuple[int, int]:
    return math.floor((count - 1) * level), math.ceil((count - 1) * level)


def _fits_float32(value: float) -> bool:
    return abs(value) < 3e38 and float(np.float32(value)) == value
