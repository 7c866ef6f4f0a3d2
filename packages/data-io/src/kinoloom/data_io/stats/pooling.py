"""Statistics in LeRobot's shapes: a column's along its last axis, and a depth map's as one number."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..parallel import Runner
from .passes import ColumnStats, measure
from .pictures import evenly_spaced
from .plan import make_plan

MOST_VALUES = 4096
"""Of a larger step, such as a depth map or a point cloud, this many values count, evenly spread."""

_Read = Callable[[Sequence[int]], Iterator[NDArray[Any]]]


def pooled(values: NDArray[Any]) -> NDArray[Any]:
    """A column [T, ..., D] as [T, N, D]: the rows of each step that are counted."""
    rows = values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)
    most = max(MOST_VALUES // rows.shape[2], 1)
    return rows if rows.shape[1] <= most else rows[:, evenly_spaced(rows.shape[1], most)]


def measure_pooled(
    dataset: Dataset, name: str, episodes: NDArray[np.int64], levels: Sequence[float]
) -> ColumnStats:
    """The statistics of a column's finite rows along its last axis, whose count is in steps."""

    def read(indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        return (pooled(columns[name]) for _, columns in dataset.read_columns(indices, [name]))

    return _measure(dataset, name, read, dataset.lengths, episodes, levels)


def measure_depth(
    dataset: Dataset,
    camera: str,
    episodes: NDArray[np.int64],
    levels: Sequence[float],
    frames_per_episode: int | None,
    unit_m: float,
) -> ColumnStats:
    """The (1, 1, 1) statistics of a depth camera in units of `unit_m`, whose count is in frames."""

    def read(indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        for episode in map(dataset.__getitem__, indices):
            steps = evenly_spaced(len(episode), frames_per_episode).tolist()
            maps = [pooled(episode.depth(camera, [step])[..., None]) for step in steps]
            yield np.concatenate(maps).astype(np.float64) / unit_m

    frames = np.minimum(dataset.lengths, frames_per_episode or dataset.lengths)
    column = _measure(dataset, camera, read, frames, episodes, levels)
    arrays: Any = {name: getattr(column.stats, name)[:, None, None] for name in ("mean", "std", "min", "max")}
    quantiles = {level: values[:, None, None] for level, values in column.stats.quantiles.items()}
    return replace(column, stats=replace(column.stats, q01=None, q99=None, quantiles=quantiles, **arrays))


def _measure(
    source: Dataset,
    name: str,
    read: _Read,
    steps: NDArray[np.int64],
    episodes: NDArray[np.int64],
    levels: Sequence[float],
) -> ColumnStats:
    rows_per_step = next(read([int(episodes[0])])).shape[1]
    rows = _Rows(source, name, read, steps * rows_per_step)
    [column] = measure(make_plan(rows, [name], episodes, None, True), levels, Runner(rows, 1)).values()
    count = -(-(column.stats.count or 0) // rows_per_step)
    return replace(column, stats=replace(column.stats, count=count), skipped=column.skipped // rows_per_step)


class _Rows(Dataset):
    """One column, in which each counted row of another dataset is a step."""

    format = "pooled"

    def __init__(self, source: Dataset, name: str, read: _Read, lengths: NDArray[np.int64]) -> None:
        self.path, self.columns, self.lengths, self._read = source.path, (name,), lengths, read

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        for index, rows in zip(indices, self._read(indices), strict=True):
            yield index, {self.columns[0]: rows.reshape(-1, rows.shape[2])}

    def _episode(self, index: int) -> Episode:
        raise NotImplementedError
