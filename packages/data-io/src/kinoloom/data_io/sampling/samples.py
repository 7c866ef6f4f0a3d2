"""Numbered samples, and the endless order in which training meets them."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..errors import DatasetError
from .shuffling import Order, permute

MAX_OFFSETS = 1 << 20
"""The most frames, states or actions in one sample."""
_REPLACEMENTS = 200
"""How many other samples are tried for a sample that cannot be read."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    source: str = ""
    """The member of a mixture that the sample came from."""
    skipped: str = ""
    """The episode and the fault of an unreadable sample that this one replaces, if any."""


S = TypeVar("S", bound=Sample)
T = TypeVar("T")


@dataclass(frozen=True)
class Part(Generic[S]):
    """What one dataset gives to a batch: the `positions` of its own stream, for those `rows` of the batch."""

    source: str
    samples: EpisodeSamples[S]
    rows: Sequence[int]
    positions: Sequence[int]
    seed: int


class Samples(ABC, Generic[S]):
    """Numbered samples. `samples[index]` is fixed, and `at(position, seed)` adds random cuts and crops."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> S: ...

    @abstractmethod
    def at(self, position: int, seed: int = 0) -> S:
        """The sample at a position of an endless stream.

        It depends on the seed and the position alone, so any rank or worker can take up any part.
        """

    @abstractmethod
    def index_at(self, position: int, seed: int = 0) -> int:
        """Which sample stands at a position of the stream."""

    @abstractmethod
    def locate(self, index: int) -> tuple[EpisodeSamples[S], int]:
        """The samples of one dataset that hold this one, and its index among them."""

    @abstractmethod
    def parts(self, positions: Sequence[int], seed: int = 0) -> list[Part[S]]:
        """Which datasets the samples at these positions come from."""

    def batch(self, positions: Sequence[int], seed: int = 0, *, threads: int = 1) -> list[S]:
        """What `at` gives for each position, decoded together on `threads` where the files allow it."""
        return [self.at(position, seed) for position in positions]

    def spread(self, count: int) -> list[int]:
        """The indices of at most `count` samples, evenly spaced."""
        return evenly(range(len(self)), count)


class EpisodeSamples(Samples[S]):
    """Samples of one dataset, `counts[i]` of them from `episodes[i]`. Each pass shows every one once."""

    cameras: tuple[str, ...]
    stand_ins: EpisodeSamples[S] | None = None
    """With `skip_bad`, where to find a replacement if none of these samples can be read."""

    def __init__(
        self, dataset: Dataset, episodes: NDArray[np.int64], counts: NDArray[np.int64], skip_bad: bool
    ) -> None:
        self.dataset, self.episodes, self._skip_bad = dataset, episodes, skip_bad
        self.counts, self._starts = counts, np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        self._count = int(self._starts[-1])
        if not self._count:
            raise DatasetError(f"{dataset.path} has no frames in the chosen episodes; choose others")
        self._order = Order(self._count)

    @abstractmethod
    def _read(self, episode: Episode, number: int, rng_key: str | None) -> S:
        """An episode's sample of this number. All that is random in it comes from the text `rng_key`."""

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> S:
        return self._readable(range(self._count)[operator.index(index)], None)

    def at(self, position: int, seed: int = 0) -> S:
        return self._readable(self.index_at(position, seed), f"{seed}:{position}")

    def index_at(self, position: int, seed: int = 0) -> int:
        return self._order.at(position, seed)

    def parts(self, positions: Sequence[int], seed: int = 0) -> list[Part[S]]:
        return [Part("", self, range(len(positions)), positions, seed)] if len(positions) else []

    def locate(self, index: int) -> tuple[EpisodeSamples[S], int]:
        return self, range(self._count)[index]

    def episode_of(self, index: int) -> int:
        """The number of the episode that a sample is taken from."""
        return self._place(index)[0].index

    def _place(self, index: int) -> tuple[Episode, int]:
        slot = int(self._starts.searchsorted(index, "right")) - 1
        return self.dataset[int(self.episodes[slot])], index - int(self._starts[slot])

    def _readable(self, index: int, rng_key: str | None) -> S:
        skipped, key = "", f"instead of {index}:{rng_key}"
        for attempt in range(_REPLACEMENTS):
            episode, number = self._place(index)
            try:
                sample = self._read(episode, number, rng_key)
                return replace(sample, skipped=skipped) if skipped else sample
            except DatasetError as error:
                if not self._skip_bad:
                    raise DatasetError(blame(episode, error)) from error
                skipped = skipped or f"{episode}: {error}"
            index = permute(attempt % self._count, self._count, key)
        if (others := self.stand_ins) is not None:
            return replace(others._readable(permute(0, len(others), key), rng_key), skipped=skipped)
        raise DatasetError(
            f"{_REPLACEMENTS} samples in a row of {self.dataset.path} could not be read, too many to skip; "
            f"the first: {skipped}"
        )


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most `most` of the items, evenly spaced from the first to the last."""
    return [items[int(i)] for i in np.linspace(0, len(items) - 1, min(most, len(items))).round()]


def stacked(arrays: Sequence[NDArray[Any]], what: str) -> NDArray[Any]:
    """The arrays of several samples as one."""
    if len(shapes := sorted({each.shape for each in arrays})) > 1:
        raise DatasetError(
            f"the {what} of one batch have the shapes {shapes[0]} and {shapes[1]}; "
            "`episodes check` finds the episodes that differ"
        )
    return np.stack(arrays)


def blame(episode: Episode, error: DatasetError) -> str:
    """The error's message, made to name the episode."""
    message = str(error)
    named = f"episode {episode.index}" in message and (episode.name or "") in message
    return message if named else f"{episode}: {message}"


def chosen_episodes(dataset: Dataset, episodes: Sequence[int] | None) -> NDArray[np.int64]:
    return np.arange(len(dataset)) if episodes is None else np.asarray(episodes, np.int64)


def unopenable(
    dataset: Dataset, episodes: NDArray[np.int64], cameras: Sequence[str]
) -> Iterator[tuple[Episode, DatasetError]]:
    """The episodes in which the file of a camera is missing, cut off or too short."""
    for index in episodes.tolist():
        episode = dataset[index]
        if not len(episode):
            continue
        try:
            for camera in cameras:
                episode.frame_size(camera)
        except DatasetError as error:
            yield episode, error


def unmeasured(dataset: Dataset, episodes: NDArray[np.int64], cameras: Sequence[str]) -> dict[int, str]:
    """The episodes whose one step stands in for a length that could not be read, each with the cause."""
    suspects = episodes[dataset.lengths[episodes] == 1]
    return {each.index: f"{each}: {error}" for each, error in unopenable(dataset, suspects, cameras)}
