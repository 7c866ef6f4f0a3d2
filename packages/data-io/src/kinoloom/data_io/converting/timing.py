"""The one rate of a converted dataset, and which steps of each episode fall on its ticks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..episode import Episode
from ..errors import DatasetError
from ..media.timeline import Timeline
from ..stats.surveying import rate_of

_RATE_TOLERANCE = 0.02
"""Rates that differ by at most this share, as 29.97 and 30 do, count as one: only the clock changes."""
_NEARLY_WHOLE = 0.005
_LOOP_TOLERANCE = 0.1
"""A control loop that runs within this share of its rate keeps every action once, as a policy sends them."""


def usual_rate(probed: Sequence[Episode], stated: float) -> float:
    """The `stated` rate, unless that of most episodes varies: then one that loses no frame."""
    rates: Counter[float] = Counter()
    for episode in probed:
        with suppress(DatasetError):
            rates[timeline.rate if (timeline := Timeline.of(episode)) else 0] += 1
    uneven = [rate for rate in rates.elements() if rate]
    return float(np.quantile(uneven, 0.5, method="higher")) if len(uneven) > rates[0] else stated


def whole_rate(fps: float) -> float:
    """The whole number that a rate such as 29.97 stands for. LeRobot can add no episode at any other."""
    return float(round(fps)) if abs(round(fps) / fps - 1) <= _NEARLY_WHOLE else fps


def choose_steps(
    episode: Episode, fps: float, *, is_asked: bool, has_columns: bool
) -> tuple[NDArray[np.int64], str | None]:
    """The steps to keep and, where they were not evenly at `fps`, "resampled" or "relabelled"."""
    steps, rate, timeline = np.arange(len(episode)), rate_of(episode), Timeline.of(episode)
    has_the_rate = rate is None or abs(rate / fps - 1) <= _RATE_TOLERANCE
    if has_the_rate and timeline is None:
        return steps, None
    if has_columns and (is_asked or not (episode.fps or timeline)):
        return steps, "relabelled"
    if has_columns and episode.fps and not has_the_rate:
        raise DatasetError(
            f"it runs at {rate:g} fps and others at {fps:g}, but LeRobot has one rate, and dropping rows "
            f"would change the actions; --fps {fps:g} keeps every row and gives all episodes that rate"
        )
    if timeline is None:
        assert rate is not None
        nearest = np.rint(np.arange(max(1, round(len(episode) * fps / rate))) * rate / fps).astype(np.int64)
        return np.minimum(nearest, steps[-1]), "resampled"
    has_actions = has_columns and episode.dataset.action_columns
    if has_actions and len(stretches := timeline.stretches) > 1:
        step = stretches[1][0]
        raise DatasetError(
            f"nothing was recorded for {timeline.times_s[step] - timeline.times_s[step - 1]:.3g} s before "
            f"step {step}, and LeRobot's steps are even; cut it there with start and stop in an edit list, "
            f"or close the gap with --fps {fps:g}"
        )
    if has_actions and abs(np.quantile(timeline.usual_s, [0.1, 0.9]) * fps - 1).max() <= _LOOP_TOLERANCE:
        return steps, "relabelled"
    return timeline.resampled(fps), "resampled"
