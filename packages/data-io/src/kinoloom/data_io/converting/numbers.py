"""All of an episode but its pictures, as the converted dataset will hold it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Episode
from ..errors import DatasetError
from ..stats.surveying import describe, kind_of, rate_of
from ..writers.lerobot.assembly import EpisodeContent
from .plan import KEYFRAME, ConversionPlan

_RATE_TOLERANCE = 0.02
"""Rates that differ by at most this share, as 29.97 and 30 do, count as one: only the clock changes."""
_MOST_AXES = 5


def choose_steps(episode: Episode, plan: ConversionPlan) -> tuple[NDArray[np.int64], str | None]:
    """The steps to keep and, where the episode has another rate, "resampled" or "relabelled"."""
    steps, rate = np.arange(len(episode)), rate_of(episode)
    if rate is None or abs(rate / plan.fps - 1) <= _RATE_TOLERANCE:
        return steps, None
    if not plan.columns:
        count = max(1, round(len(episode) * plan.fps / rate))
        nearest = np.rint(np.arange(count) * rate / plan.fps).astype(np.int64)
        return np.minimum(nearest, steps[-1]), "resampled"
    if plan.options.fps or not episode.fps:
        return steps, "relabelled"
    raise DatasetError(
        f"it runs at {rate:g} fps and others at {plan.fps:g}, but LeRobot has one rate, and dropping rows "
        f"would change the actions; --fps {plan.fps:g} keeps every row and gives all episodes that rate"
    )


def read_numbers(episode: Episode, plan: ConversionPlan, steps: NDArray[np.int64]) -> EpisodeContent:
    stored = {name: _column(episode, plan, name) for name in plan.columns}
    columns = {
        name: np.concatenate([stored[source].reshape(len(steps), -1) for source in sources], axis=1)
        for name, sources in plan.joined.items()
    }
    columns |= {plan.columns[name]: values for name, values in stored.items()}
    for camera, name in plan.depths.items():
        columns[name] = episode.depth(camera, steps)
        if columns[name].shape[1:] != plan.depth_sizes[camera]:
            raise DatasetError(f"the depth of {camera!r} has another size than elsewhere; leave out --depth")
    if plan.keyframes:
        columns[KEYFRAME] = np.isin(steps, episode.keyframes or [])
    starts = {int(steps.searchsorted(step)): text for step, text in episode.tasks_by_step()}
    instructions = [
        (start, _storable(text if text.strip() else plan.options.task or text))
        for start, text in starts.items()
        if start < len(steps)
    ]
    return EpisodeContent(len(steps), instructions, columns, {}, {})


def _column(episode: Episode, plan: ConversionPlan, name: str) -> NDArray[Any]:
    if name not in episode.columns:
        raise DatasetError(f"it has no column {name!r}, which others have; leave that out with --without")
    values = episode.column(name)
    if len(values) != len(episode):
        raise DatasetError(f"its column {name!r} has {len(values)} rows for {len(episode)} steps")
    if kind_of(values) != plan.kinds[name]:
        raise DatasetError(
            f"its column {name!r} is {describe(kind_of(values))}, but {describe(plan.kinds[name])} "
            "elsewhere, and LeRobot allows only one; leave that out with --without"
        )
    dtype, shape = plan.kinds[name]
    if len(shape) > _MOST_AXES:
        shape = (*shape[: _MOST_AXES - 1], -1)
    return values.astype(dtype).reshape(len(values), *shape)  # A copy, in this machine's byte order.


def _storable(text: str) -> str:
    """Text without the lone surrogates of a file name that is not UTF-8, which parquet cannot hold."""
    return text.encode(errors="replace").decode()
