"""All of an episode but its pictures, as the converted dataset will hold it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Episode
from ..errors import DatasetError
from ..stats.surveying import describe, kind_of
from ..writers.lerobot.content import EpisodeContent
from .inheriting import annotations
from .plan import KEYFRAME, ConversionPlan

_MOST_AXES = 5


def read_numbers(episode: Episode, plan: ConversionPlan, steps: NDArray[np.int64]) -> EpisodeContent:
    stored = {name: _column(episode, plan, name)[steps] for name in plan.columns}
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
        nearest = np.minimum(steps.searchsorted(episode.keyframes or []), len(steps) - 1)
        columns[KEYFRAME] = np.isin(np.arange(len(steps)), nearest)
    starts = {int(steps.searchsorted(step)): text for step, text in episode.tasks_by_step()}
    instructions = [
        (start, _storable(text if text.strip() else plan.options.task or text))
        for start, text in starts.items()
        if start < len(steps)
    ]
    return EpisodeContent(len(steps), instructions, columns, {}, {}, annotations(episode, columns))


def _column(episode: Episode, plan: ConversionPlan, name: str) -> NDArray[Any]:
    if name not in episode.columns:
        raise DatasetError(f"it has no column {name!r}, which others have; leave that out with --without")
    values = episode.column(name)
    if len(values) != len(episode):
        raise DatasetError(f"its column {name!r} has {len(values)} rows for {len(episode)} steps")
    dtype, shape = plan.kinds[name]
    if kind_of(values)[1] != shape or not _fits(values, np.dtype(dtype)):
        raise DatasetError(
            f"its column {name!r} is {describe(kind_of(values))}, but {describe(plan.kinds[name])} "
            "elsewhere, and LeRobot allows only one; leave that out with --without"
        )
    if len(shape) > _MOST_AXES:
        shape = (*shape[: _MOST_AXES - 1], -1)
    return values.astype(dtype, copy=False).reshape(len(values), *shape)  # In this machine's byte order.


def _fits(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` holds the values, or as floats at least six of their digits."""
    if values.dtype.name == dtype.name:
        return True
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
    if dtype.kind == "f":
        return np.allclose(cast, values, rtol=1e-6, atol=1e-30, equal_nan=True)
    return np.array_equal(cast, values)


def _storable(text: str) -> str:
    """Text without the lone surrogates of a file name that is not UTF-8, which parquet cannot hold."""
    return text.encode(errors="replace").decode()
