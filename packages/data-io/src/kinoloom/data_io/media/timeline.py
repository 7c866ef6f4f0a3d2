"""When the steps of an episode were recorded, where its rate alone does not say."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..episode import Episode
from ..errors import DatasetError

_JITTER, _DRIFT = 0.7, 0.05
"""In an even episode, any n steps take n periods, give or take `_JITTER + n * _DRIFT`."""
_GAP = 2.5
"""A step that takes this many times as long as those on both sides of it has lost two or more."""
_NEIGHBOURS = 5
_LONGEST_PERIOD_S = 0.9
"""Timestamps that are usually further apart may count frames or milliseconds."""
_OTHER_UNIT = 4
"""They do, if they are also this many times too slow for the files' rate."""
_OTHER_RATE = 1.02
"""A rate that the user gives replaces the clock's, unless it is this near."""
_MOST_GROWTH = 100


@dataclass(frozen=True)
class Timeline:
    """The times of an episode whose rate varies, is not the stated one, or has gaps."""

    name: str
    times_s: NDArray[np.float64]
    """When each step was recorded, [T], from 0 on and never going back."""
    usual_s: NDArray[np.float64]
    """How long a step usually takes around each one, [T]."""

    @classmethod
    def of(cls, episode: Episode) -> Timeline | None:
        """None where the steps are even, up to jitter, or have no timestamps that could say otherwise."""
        times, rate = episode.timestamps_s, episode.fps
        if times is None or len(times) < 2:
            return None
        periods = times[1:] - times[:-1]
        if rate and abs(periods * rate - 1).max() < _DRIFT:
            return None
        if (typical := _typical(periods)) is None:
            return None
        period = 1 / rate if rate else typical
        times = times - times[0]
        if episode.dataset.fact("fps").origin == "user":
            times = times if _keeps(periods, period, _OTHER_RATE) else times * (period / typical)
        elif typical > _LONGEST_PERIOD_S and not _keeps(periods, period, _OTHER_UNIT):
            times = times * (period / typical)
        if _is_even(times / period):
            return None
        periods = np.diff(times)
        usual = _usual(periods, min(period, float(np.quantile(periods, 0.75, method="lower"))))
        # Where the clock was set back, the time that passed is unknown, so it counts as a gap.
        periods = np.where(periods < -usual[:-1], 2 * _GAP * usual[:-1], np.maximum(periods, 0))
        return cls(str(episode), np.append(0, periods.cumsum()), usual)

    @property
    def rate(self) -> float:
        """The fastest rate that it keeps up for a tenth of its steps, to three figures."""
        periods = np.diff(self.times_s)
        short = np.quantile(self.usual_s, 0.1, method="lower")
        steady = periods[abs(periods / short - 1) < 0.5]
        return float(f"{1 / (steady.mean() if len(steady) else short):.3g}")

    @property
    def stretches(self) -> list[tuple[int, int]]:
        """The start and stop of each run of steps between gaps."""
        return list(pairwise(self.edges().tolist()))

    def edges(self, bridged_s: float = 0) -> NDArray[np.int64]:
        """0, the step after each gap that is longer than `bridged_s`, and the number of steps."""
        gaps = np.flatnonzero(np.diff(self.times_s) > np.maximum(_GAP * self.usual_s[:-1], bridged_s))
        return np.concatenate([[0], gaps + 1, [len(self.times_s)]]).astype(np.int64)

    def handovers_s(self) -> NDArray[np.float64]:
        """When each step but the first becomes the nearest. A tie, or a gap, goes to the step before."""
        periods, usual = np.diff(self.times_s), self.usual_s[:-1]
        return self.times_s[1:] - 0.45 * np.where(periods > _GAP * usual, usual, periods)

    def resampled(self, fps: float) -> NDArray[np.int64]:
        """The step for each tick of `1 / fps` seconds, until the last step is over."""
        duration = self.times_s[-1] + self.usual_s[-1]
        if duration > _MOST_GROWTH * self.usual_s.sum():
            step = int(np.diff(self.times_s).argmax()) + 1
            raise DatasetError(
                f"{self.name} lasts {duration:.3g} s, nearly all of it gaps, the longest before step {step}; "
                "correct its timestamps, or cut it there with start and stop in an edit list"
            )
        ticks = np.arange(max(round(duration * fps), 1)) / fps
        return self.handovers_s().searchsorted(ticks).astype(np.int64)


def stretches_of(episode: Episode) -> list[tuple[int, int]]:
    """The start and stop of each run of an episode's steps between gaps in time."""
    with suppress(DatasetError):  # Reading the steps names the fault.
        if timeline := Timeline.of(episode):
            return timeline.stretches
    return [(0, len(episode))]


def period_in_seconds(times: NDArray[np.float64]) -> float | None:
    """The usual time between steps, if the timestamps give one that can only be in seconds."""
    period = _typical(np.diff(times))
    return period if period and period <= _LONGEST_PERIOD_S else None


def _typical(periods: NDArray[np.float64]) -> float | None:
    """The median time between steps, or None for a clock that mostly stands still or gives no numbers."""
    if not len(periods) or not np.isfinite(periods).all():
        return None
    median = float(np.quantile(periods, 0.5, method="lower"))
    return median if median > 0 else None


def _keeps(periods: NDArray[np.float64], period: float, slack: float) -> bool:
    """Whether steps take `period` on average or for a while, within a factor of `slack`."""
    kept = np.append(np.quantile(periods[periods > 0], [0.1, 0.9], method="nearest"), abs(periods.mean()))
    return bool(kept.min() / slack <= period <= kept.max() * slack)


def _is_even(ticks: NDArray[np.float64]) -> bool:
    errors = ((abs(ticks[count:] - ticks[:-count] - count), count) for count in (1, 4, 16, 64))
    return all((error <= _JITTER + count * _DRIFT).all() for error, count in errors)


def _usual(periods: NDArray[np.float64], least: float) -> NDArray[np.float64]:
    """For each step, the median period of the steps before it or of those after, whichever is longer."""
    padded = np.pad(periods, (_NEIGHBOURS, _NEIGHBOURS + 1), constant_values=least)
    medians = np.median(sliding_window_view(padded, _NEIGHBOURS), axis=1)
    usual: NDArray[np.float64] = np.maximum(medians[: -_NEIGHBOURS - 1], medians[_NEIGHBOURS + 1 :])
    return np.where(usual > least / _GAP, usual, least)
