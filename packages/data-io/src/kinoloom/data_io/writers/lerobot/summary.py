"""The statistics that LeRobot expects beside a dataset: per episode, and in `meta/stats.json`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import NormStats

from ...episode import Dataset, Episode
from ...errors import DatasetError
from ...formats.lerobot.info import PathTemplate
from ...formats.lerobot.tables import EpisodeRows, Tables
from ...stats.passes import compute_statistics
from ...stats.pictures import count_intensities, histogram_stats
from .rolling import DATA_PATH, position

WIDEST_ROW = 4096
"""Columns with more values in a row, such as depth maps and point clouds, get no statistics."""

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOMENTS = ("min", "max", "mean", "std")

Statistics = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class PixelHistogram:
    """The (3, 256) histogram of some frames."""

    counts: NDArray[np.int64]
    frames: int

    @classmethod
    def of(cls, frames: NDArray[np.uint8]) -> Self:
        return cls(count_intensities(frames), len(frames))

    def __add__(self, other: "PixelHistogram") -> "PixelHistogram":
        return PixelHistogram(self.counts + other.counts, self.frames + other.frames)


def of_episodes(values: NDArray[Any], lengths: NDArray[np.int64]) -> Statistics:
    """For the rows of consecutive episodes, each statistic as [episodes, ...]."""
    if math.prod(values.shape[1:]) > WIDEST_ROW:
        return {}
    rows = values.astype(np.float64).reshape(len(values), *values.shape[1:] or (1,))
    starts, counts = np.cumsum(lengths) - lengths, lengths.reshape(-1, *[1] * (rows.ndim - 1))
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.add.reduceat(rows, starts) / counts
        std = np.sqrt(np.add.reduceat((rows - mean.repeat(lengths, axis=0)) ** 2, starts) / counts)
        least, greatest = np.minimum.reduceat(rows, starts), np.maximum.reduceat(rows, starts)
    return {"min": least, "max": greatest, "mean": mean, "std": std, "count": lengths[:, None]}


def of_episode_pictures(histograms: Sequence[PixelHistogram]) -> Statistics:
    each = [histogram_stats(one.counts, (), one.frames, 1) for one in histograms]
    moments = {key: np.stack([getattr(stats, key) for stats in each]) for key in _MOMENTS}
    return moments | {"count": np.array([[one.frames] for one in histograms])}


def overall(written: "WrittenColumns", histograms: Mapping[str, PixelHistogram]) -> dict[str, dict[str, Any]]:
    """The whole dataset's statistics. Quantiles do not merge, so the columns are read back, less NaN rows."""
    levels = list(_QUANTILES.values())
    features: dict[str, NormStats] = {}
    for name in written.columns:
        with suppress(DatasetError):  # A column with no finite row has no statistics.
            features |= compute_statistics(written, [name], quantiles=levels, skip_nonfinite=True, workers=1)
    for camera, total in histograms.items():
        features[camera] = histogram_stats(total.counts, levels, total.frames, len(written))
    return {name: _as_json(stats) for name, stats in features.items()}


def _as_json(stats: NormStats) -> dict[str, Any]:
    arrays = {key: getattr(stats, key) for key in _MOMENTS}
    arrays |= {key: stats.quantiles[level] for key, level in _QUANTILES.items()}
    return {key: values.tolist() for key, values in arrays.items()} | {"count": [stats.count]}


class WrittenColumns(Dataset):
    """The columns of a dataset whose data files are closed, and whose metadata is still to be written."""

    format = "lerobot"
    reads_in_bulk = True

    def __init__(
        self, root: Path, columns: Sequence[str], lengths: Sequence[int], files: Sequence[int]
    ) -> None:
        self.path, self.columns, self.lengths = root, tuple(columns), np.array(lengths, np.int64)
        self._files, self._template = files, PathTemplate(root, DATA_PATH)

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        places = [
            EpisodeRows(self._template.expand(**position(self._files[i])), i, int(self.lengths[i]))
            for i in indices
        ]
        return zip(indices, Tables(self._template, shared=True).read_many(places, names), strict=True)

    def _episode(self, index: int) -> Episode:
        raise NotImplementedError
