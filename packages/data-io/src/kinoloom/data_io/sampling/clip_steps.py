"""Which of an episode's steps a clip shows."""

from __future__ import annotations  # Evaluating them for each sample would slow it.

from random import Random

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..episode import Episode
from .clocks import Clock, Clocks
from .lengths import Long, Short, span_of


class ClipSteps:
    """The arguments are those of `Clips`."""

    def __init__(self, num_frames: int, clocks: Clocks, long: Long, short: Short, start_every: int) -> None:
        self._ticks, self._long, self._short = np.arange(num_frames), long, short
        self.clocks, self.strides, self._start_every = clocks, clocks.strides, start_every

    def span(self, stride: NDArray[np.float64]) -> NDArray[np.int64]:
        return span_of(len(self._ticks), stride, self._long)

    def spare(self, lengths: ArrayLike, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many clips of `"every_start"` follow an episode's first."""
        return np.asarray(np.maximum(np.subtract(lengths, spans), 0) // self._start_every, np.int64)

    def of(self, episode: Episode, number: int, rng_key: str | None) -> tuple[NDArray[np.int64], int]:
        """The steps of an episode's clip of this number, and how many of the last ones are padding."""
        if clock := self.clocks.of(episode):
            return self._timed_steps(clock, episode, number, rng_key)
        length, stride, count = len(episode), self.strides[episode.index], len(self._ticks)
        if self._long == "every_start":
            steps = np.rint(self._ticks * stride).astype(np.int64) + number * self._start_every
        else:
            span = max(int(self.span(stride)), length if self._long == "speedup" else 0)
            start = _cut(max(length - span, 0), rng_key)
            steps = np.rint(start + np.linspace(0, span - 1, count)).astype(np.int64)
        if steps[-1] < length:
            return steps, 0
        if self._short == "pad_last":
            return np.minimum(steps, length - 1), int((steps >= length).sum())
        return np.rint(np.linspace(0, length - 1, count)).astype(np.int64), 0

    def _timed_steps(
        self, clock: Clock, episode: Episode, number: int, rng_key: str | None
    ) -> tuple[NDArray[np.int64], int]:
        """The episode has as many clips as an even one would, and they share out the starts that fit."""
        offsets, is_every = self._ticks.astype(np.float64), self._long == "every_start"
        starts = clock.starts(len(offsets) - 1, self._start_every if is_every else 1)
        if len(starts) and is_every:
            last = int(self.spare(len(episode), self.span(self.strides[episode.index])))
            start = starts[round(number * (len(starts) - 1) / max(last, 1))]
        elif len(starts) and self._long == "random_cut":
            start = starts[_cut(len(starts) - 1, rng_key)]
        else:
            start, reach = clock.longest
            if len(starts) or self._short != "pad_last":
                offsets = np.linspace(0, reach, len(offsets))
        steps, outside = clock.steps(int(start), offsets)
        return steps, int(outside.sum())


def _cut(spare: int, rng_key: str | None) -> int:
    """A number from 0 to `spare`: the middle one, or one that is drawn."""
    return spare // 2 if rng_key is None else int(Random(f"cut:{rng_key}").random() * (spare + 1))
