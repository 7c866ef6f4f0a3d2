"""One stream from the samples of several datasets."""

import math
import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate

from .samples import EpisodeSamples, Part, S, Samples


class Turns:
    """An endless order in which some take turns, each in proportion to its mass."""

    def __init__(self, masses: Sequence[Fraction]) -> None:
        left = list(accumulate(reversed(masses)))[::-1]
        self.shares = [float(mass / left[0]) for mass in masses]
        self.ratios = [(mass / rest).as_integer_ratio() for mass, rest in zip(masses, left, strict=True)]

    def at(self, position: int) -> tuple[int, int]:
        """Whose turn it is, and how many it has had. Each takes its part of what those before it left."""
        for number, ratio in enumerate(self.ratios):
            taken = _taken(position, ratio)
            if _taken(position + 1, ratio) > taken:
                return number, taken
            position -= taken
        raise AssertionError("the last member takes all that is left")


class Mixture(Samples[S]):
    """`Clips` or `Windows` of several datasets, by name. Each sample says its `source`.

    A member's share of the stream is in proportion to its weight, or with `relative`, to its weight times
    its number of samples. Members take turns rather than being drawn, so every batch has nearly the asked
    shares, and each member goes through all of its samples before it repeats one. As a sequence, a mixture
    is its members one after another.
    """

    def __init__(
        self,
        members: Mapping[str, EpisodeSamples[S]],
        weights: Mapping[str, float] | None = None,
        *,
        relative: bool = False,
    ) -> None:
        weights = dict.fromkeys(members, 1.0) if weights is None else weights
        if weights.keys() != members.keys():
            raise ValueError(f"the weights name {sorted(weights)}, but the members are {sorted(members)}")
        if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
            raise ValueError(f"weights must be at least 0, and one above it, not {dict(weights)}")
        self.members = {name: members[name] for name in sorted(members) if weights[name]}
        self._masses = [
            Fraction(str(weights[name])) * (len(member) if relative else 1)
            for name, member in self.members.items()
        ]
        self._turns = Turns(self._masses)
        self.shares = dict(zip(self.members, self._turns.shares, strict=True))
        self._names = list(self.members)
        self._starts = [0, *accumulate(map(len, self.members.values()))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> S:
        name, index = self._holder(index)
        return replace(self.members[name][index], source=name)

    def at(self, position: int, seed: int = 0) -> S:
        number, position = self._turns.at(position)
        name = self._names[number]
        return replace(self.members[name].at(position, seed + number), source=name)

    def parts(self, positions: Sequence[int], seed: int = 0) -> list[Part[S]]:
        turns: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for row, position in enumerate(positions):
            number, own_position = self._turns.at(position)
            rows, own_positions = turns[number]
            rows.append(row)
            own_positions.append(own_position)
        names = self._names
        return [Part(names[n], self.members[names[n]], *turns[n], seed + n) for n in sorted(turns)]

    def batch(self, positions: Sequence[int], seed: int = 0, *, threads: int = 1) -> list[S]:
        by_row: dict[int, S] = {}
        for part in self.parts(positions, seed):
            samples = part.samples.batch(part.positions, part.seed, threads=threads)
            by_row |= {
                row: replace(each, source=part.source) for row, each in zip(part.rows, samples, strict=True)
            }
        return [by_row[row] for row in range(len(positions))]

    def index_at(self, position: int, seed: int = 0) -> int:
        number, position = self._turns.at(position)
        return self._starts[number] + self.members[self._names[number]].index_at(position, seed + number)

    def locate(self, index: int) -> tuple[EpisodeSamples[S], int]:
        name, index = self._holder(index)
        return self.members[name].locate(index)

    def source_of(self, index: int) -> str:
        """The name of the member that holds a sample."""
        return self._holder(index)[0]

    def spread(self, count: int) -> list[int]:
        """The indices of at most `count` samples in the members' shares, evenly spaced within each."""
        indices = []
        for start, member, ratio in zip(
            self._starts, self.members.values(), self._turns.ratios, strict=False
        ):
            taken = _taken(count, ratio)
            indices += [start + index for index in member.spread(taken)]
            count -= taken
        return indices

    def _holder(self, index: int) -> tuple[str, int]:
        index = range(len(self))[operator.index(index)]
        number = bisect_right(self._starts, index) - 1
        return self._names[number], index - self._starts[number]


def _taken(count: int, ratio: tuple[int, int]) -> int:
    """That fraction of `count`, rounded to the nearest."""
    numerator, denominator = ratio
    return (2 * count * numerator + denominator) // (2 * denominator)
