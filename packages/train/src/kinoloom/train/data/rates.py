"""From the rate of a dataset and `data.fps` to the steps of a sample."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from kinoloom.data_io import Dataset, DatasetError
from kinoloom.runtime.errors import UsageError

from ..config import Config
from ..config.limits import MOST_ACTIONS


def steps_per_frame(dataset_fps: float | None, fps: float | None) -> float:
    return dataset_fps / fps if dataset_fps and fps else 1.0


def actions_per_frame(stride: float, intervals: int) -> int:
    """The fewest evenly spaced actions in each interval of `stride` steps that leave out none of a clip."""
    if stride * intervals > MOST_ACTIONS:
        raise UsageError(
            f"a clip would hold {stride * intervals:,.0f} actions, more than {MOST_ACTIONS:,}; "
            "raise data.fps, or lower data.frames"
        )
    return math.ceil(stride - 0.49 / max(intervals, 1))


def action_steps(stride: float, intervals: int, count: int) -> list[int]:
    """The steps of a clip's `count` evenly spaced actions. Where it has fewer steps, some repeat."""
    steps: list[int] = np.rint(np.arange(count) / (count // intervals) * stride).astype(int).tolist()
    return steps


def is_timed(dataset: Dataset) -> bool:
    """Whether its episodes have a rate or timestamps. The first that has no rate stands for the others."""
    for index in np.flatnonzero(np.isnan(dataset.rates()) & (dataset.lengths > 1)).tolist():
        with suppress(DatasetError):
            return dataset[index].timestamps_s is not None
    return True


def require_rate(config: Config, dataset: Dataset, is_known: Callable[[], object]) -> None:
    """Refuse a `data.fps` that nothing relates to the dataset's steps. A run of version 1 ignores it."""
    if config.data.fps and config.version > 1 and not is_known():
        setting = "data.mix.NAME.source_fps" if config.data.mix else "data.source_fps"
        raise UsageError(
            f"{dataset.path} states no frame rate, so data.fps = {config.data.fps:g} cannot be met; set "
            f"{setting} to the rate that it was recorded at, or --set data.fps=none to take every step"
        )
