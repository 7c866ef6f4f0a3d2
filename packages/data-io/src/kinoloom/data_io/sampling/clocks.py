"""Which steps a sample takes of an episode that is unevenly timed.

An episode's timestamps are read when its first sample is, so they cost nothing at the start, and the number
of samples never depends on them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..media.timeline import Timeline, period_in_seconds

_KEPT_STEPS = 1 << 21


class Clock:
    """The steps of one episode on the samples' own scale, on which offsets are 1 apart."""

    def __init__(
        self, timeline: Timeline, fps: float | None, stride: float, edges: NDArray[np.int64]
    ) -> None:
        """Without `fps`, 1 is `stride` steps, however long they took."""
        self._edges = edges
        if fps is None:
            self._ticks = np.arange(len(timeline.times_s)) / stride
            self._handovers, margins = self._ticks[1:] - 0.5 / stride, np.full(len(self._ticks), 0.5 / stride)
        else:
            self._ticks = timeline.times_s * fps
            self._handovers, margins = timeline.handovers_s() * fps, 0.45 * timeline.usual_s * fps
        self._opens = (self._ticks - margins)[edges[:-1]]
        self._closes = (self._ticks + margins)[edges[1:] - 1]
        self._starts: dict[tuple[int, int], NDArray[np.int64]] = {}

    def steps(self, step: int, offsets: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The steps at `offsets` from one, on its side of any gap, and which of them stand in for none."""
        stretch, wanted = self._edges.searchsorted(step, "right") - 1, self._ticks[step] + offsets
        nearest = np.where(offsets == 0, step, self._handovers.searchsorted(wanted))
        steps = nearest.clip(self._edges[stretch], self._edges[stretch + 1] - 1)
        return steps, (wanted < self._opens[stretch]) | (wanted > self._closes[stretch])

    def starts(self, reach: int, every: int) -> NDArray[np.int64]:
        """Every so many of the steps from which an offset of `reach` meets no gap and no end."""
        if (reach, every) not in self._starts:
            lengths = np.diff(self._edges)
            is_due = (np.arange(len(self._ticks)) - self._edges[:-1].repeat(lengths)) % every == 0
            fits = self._ticks + reach <= self._closes.repeat(lengths)
            self._starts[reach, every] = np.flatnonzero(is_due & fits)
        return self._starts[reach, every]

    @cached_property
    def longest(self) -> tuple[int, float]:
        """The first step of the longest stretch between gaps, and the offset of its last."""
        firsts = self._edges[:-1]
        reaches = self._ticks[self._edges[1:] - 1] - self._ticks[firsts]
        return int(firsts[reaches.argmax()]), float(reaches.max())


class Clocks:
    """The `Clock` of each episode for which counting in `strides` would go wrong.

    A gap is passed over if it is no longer than `bridged` offsets, or than `bridged_share` of its episode.
    """

    def __init__(
        self,
        dataset: Dataset,
        fps: float | None,
        source_fps: float | None,
        by_time: bool,
        bridged: float = 0,
        bridged_share: float = 0,
    ) -> None:
        self._dataset, self._fps = dataset, None if source_fps else fps
        self._bridged, self._bridged_share = bridged, bridged_share
        strides = _strides(dataset, fps, source_fps, by_time)
        self._has_rate = ~np.isnan(strides)
        self.strides = np.where(self._has_rate, strides, 1.0)
        """How many steps of each episode pass in `1 / fps` seconds; 1 where either rate is unknown."""
        self._may_be_uneven = np.full(len(dataset), by_time)
        self._kept: dict[int, Clock] = {}
        self._kept_steps = 0

    def of(self, episode: Episode) -> Clock | None:
        index = episode.index
        if self._may_be_uneven[index] and index not in self._kept:
            with suppress(DatasetError):  # Reading the sample names the fault.
                self._learn(episode)
        return self._kept.get(index)

    def among(self, episodes: NDArray[np.int64]) -> Iterator[tuple[int, Clock]]:
        """The places in `episodes` of those that have a clock, each with it."""
        for place in self._may_be_uneven[episodes].nonzero()[0].tolist():
            index = int(episodes[place])
            if clock := self._kept.get(index) or self.of(self._dataset[index]):
                yield place, clock

    def _learn(self, episode: Episode) -> None:
        if (timeline := Timeline.of(episode)) is not None:
            stride = float(self.strides[episode.index])
            fps = self._fps if self._has_rate[episode.index] else None
            offset_s = 1 / fps if fps else stride / timeline.rate
            edges = timeline.edges(max(self._bridged * offset_s, self._bridged_share * timeline.times_s[-1]))
            if fps or len(edges) > 2:
                if self._kept_steps > _KEPT_STEPS:
                    self._kept, self._kept_steps = {}, 0
                self._kept[episode.index] = Clock(timeline, fps, stride, edges)
                self._kept_steps += len(episode)
                return
        self._may_be_uneven[episode.index] = False


def _strides(
    dataset: Dataset, fps: float | None, source_fps: float | None, by_time: bool
) -> NDArray[np.float64]:
    """NaN where an episode's rate is needed, and neither stated nor shown by its timestamps."""
    if fps is None or source_fps is not None:
        return np.broadcast_to((source_fps or 1.0) / fps if fps else 1.0, len(dataset))
    strides = dataset.rates() / fps
    for index in np.flatnonzero(np.isnan(strides) & by_time).tolist():
        with suppress(DatasetError):
            times = dataset[index].timestamps_s
            if times is not None and (period := period_in_seconds(times)):
                strides[index] = 1 / (period * fps)
    return strides
