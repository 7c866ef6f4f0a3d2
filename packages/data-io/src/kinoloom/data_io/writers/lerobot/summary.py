"""The statistics that LeRobot expects beside a dataset: per episode, and in `meta/stats.json`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import NormStats, RunningStats

from ...episode import Dataset, Episode
from ...errors import DatasetError
from ...formats.lerobot.info import PathTemplate
from ...formats.lerobot.tables import EpisodeRows, Tables
from ...stats.passes import compute_statistics
from ...stats.pictures import count_intensities, histogram_stats
from ...stats.pooling import MOST_VALUES, measure_pooled, pooled
from ...stats.surveying import Kind
from .rolling import DATA_PATH, position

COUNTED_FRAMES = 8
"""How many frames of each episode go into a conversion's statistics."""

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


def has_statistics(name: str, shape: tuple[int, ...]) -> bool:
    """LeRobot's tools stop at statistics that are not a camera's under a name with "image" in it."""
    return "image" not in name or len(shape) == 1


def of_episodes(values: NDArray[Any], lengths: NDArray[np.int64]) -> Statistics:
    """For the steps of consecutive episodes, each statistic as [episodes, D], along the last axis.

    They are all that LeRobot writes for an episode, since it reads no list of episodes whose files differ.
    """
    rows = pooled(values)
    counts = lengths * rows.shape[1]
    block = np.array(rows.reshape(-1, rows.shape[2]).T, np.float64, order="C")
    if values.dtype.kind == "f" and not np.isfinite(block).all():
        block, counts = _finite(block, counts)
    starts = np.cumsum(counts) - counts
    for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
        block[:, start : start + count].sort()
    found = {"min": block[:, starts], "max": block[:, starts + counts - 1]}
    with np.errstate(over="ignore", invalid="ignore"):
        for key, level in _QUANTILES.items():
            rank, share = np.divmod(level * (counts - 1), 1)
            below = starts + rank.astype(np.int64)
            found[key] = block[:, below] + share * (block[:, below + (share > 0)] - block[:, below])
        found["mean"] = np.add.reduceat(block, starts, axis=1) / counts
        block -= found["mean"].repeat(counts, axis=1)
        found["std"] = np.sqrt(np.add.reduceat(np.square(block, out=block), starts, axis=1) / counts)
    moments, quantiles = ({key: found[key].T for key in keys} for keys in (_MOMENTS, _QUANTILES))
    return moments | {"count": lengths[:, None]} | quantiles


def _finite(block: NDArray[Any], counts: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """A (D, N) block without the rows that hold NaN or infinity, but for episodes that have no others."""
    starts, finite = np.cumsum(counts) - counts, np.isfinite(block).all(axis=0)
    kept = finite | ~np.logical_or.reduceat(finite, starts).repeat(counts)
    return block.compress(kept, axis=1), np.add.reduceat(kept, starts, dtype=np.int64)


def of_episode_pictures(histograms: Sequence[PixelHistogram]) -> Statistics:
    each = [
        histogram_stats(one.counts, list(_QUANTILES.values()), one.frames, 1).arrays() for one in histograms
    ]
    moments, quantiles = (
        {key: np.stack([arrays[key] for arrays in each]) for key in keys} for keys in (_MOMENTS, _QUANTILES)
    )
    return moments | {"count": np.array([[one.frames] for one in histograms])} | quantiles


def of_episode_depths(maps: Sequence[NDArray[Any]]) -> Statistics:
    values = np.concatenate([each.reshape(-1, each.shape[2]) for each in maps])
    found = of_episodes(values, np.array([each[..., 0].size for each in maps]))
    counts = np.array([[len(each)] for each in maps])
    return {key: each[..., None, None] for key, each in found.items()} | {"count": counts}


def overall(
    written: "WrittenColumns",
    kinds: Mapping[str, Kind],
    histograms: Mapping[str, PixelHistogram],
    depths: Mapping[str, RunningStats],
) -> dict[str, dict[str, Any]]:
    """The whole dataset's statistics. Quantiles do not merge, so the columns are read back, less NaN rows."""
    levels = list(_QUANTILES.values())
    features: dict[str, NormStats] = {}
    for name, (_, shape) in kinds.items():
        if not has_statistics(name, shape) or shape[-1] > MOST_VALUES:
            continue
        with suppress(DatasetError):  # A column with no finite row has no statistics.
            if len(shape) > 1:
                features[name] = measure_pooled(written, name, np.arange(len(written)), levels).stats
            else:
                features |= compute_statistics(
                    written, [name], quantiles=levels, skip_nonfinite=True, workers=1
                )
    for camera, total in histograms.items():
        features[camera] = histogram_stats(total.counts, levels, total.frames, len(written))
    found = {name: _as_json(stats) for name, stats in features.items()}
    frames = int(np.minimum(written.lengths, COUNTED_FRAMES).sum())
    for name, running in depths.items():
        if running.count:
            stats = _as_json(running.statistics())
            found[name] = {key: [[[one]] for one in each] for key, each in stats.items()} | {
                "count": [frames]
            }
    return found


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
