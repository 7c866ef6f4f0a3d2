"""A stream of clips of several shapes, in which each block of positions has one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from .buckets import BucketedClips, Use
from .clips import Clip
from .mixture import Mixture, Turns
from .samples import Part
from .shapes import Bucket


class BucketMixture(Mixture[Clip]):
    """A `Mixture` of `BucketedClips` in which each `block` of positions is of one bucket.

    Buckets take turns by their shares, as do the members within each, so no member's share changes.
    """

    members: dict[str, BucketedClips]  # type: ignore[assignment]

    def __init__(
        self,
        members: Mapping[str, BucketedClips],
        weights: Mapping[str, float] | None = None,
        *,
        relative: bool = False,
        block: int,
    ) -> None:
        super().__init__(members, weights, relative=relative)
        self.block, masses = block, defaultdict[Bucket, dict[str, Any]](dict)
        for (name, member), mass in zip(self.members.items(), self._masses, strict=True):
            for bucket, clips in member.parts_by_bucket.items():
                masses[bucket][name] = mass * Fraction(len(clips), len(member))
        self._buckets = sorted(masses, reverse=True)
        self._mixtures = [
            Mixture({name: members[name].parts_by_bucket[each] for name in masses[each]}, masses[each])
            for each in self._buckets
        ]
        self._blocks = Turns([sum(masses[each].values()) for each in self._buckets])
        self.bucket_shares = dict(zip(self._buckets, self._blocks.shares, strict=True))

    def at(self, position: int, seed: int = 0) -> Clip:
        number, position = self._within(position)
        return self._mixtures[number].at(position, seed)

    def parts(self, positions: Sequence[int], seed: int = 0) -> list[Part[Clip]]:
        places: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, position in enumerate(positions):
            number, own = self._within(position)
            places[number].append((row, own))
        return [
            replace(part, rows=[pairs[row][0] for row in part.rows])
            for number, pairs in places.items()
            for part in self._mixtures[number].parts([own for _, own in pairs], seed)
        ]

    def index_at(self, position: int, seed: int = 0) -> int:
        number, position = self._within(position)
        name, index = self._mixtures[number]._holder(self._mixtures[number].index_at(position, seed))
        return (
            self._starts[self._names.index(name)] + self.members[name].first_of(self._buckets[number]) + index
        )

    def uses(self) -> Iterator[Use]:
        for name, member in self.members.items():
            yield from (
                replace(use, source=name, share=use.share * self.shares[name]) for use in member.uses()
            )

    def _within(self, position: int) -> tuple[int, int]:
        """The bucket of a position, and the position in that bucket's own stream."""
        block, offset = divmod(position, self.block)
        number, turns = self._blocks.at(block)
        return number, turns * self.block + offset
