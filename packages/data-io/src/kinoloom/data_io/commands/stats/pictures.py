"""The statistics of each camera's colour channels, for `--images`, and of each depth map."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...episode import Dataset
from ...formats.lerobot.reader import LeRobotDataset
from ...parallel import ResultSpec, Runner, split
from ...stats.passes import ColumnStats
from ...stats.pictures import count_intensities, evenly_spaced, histogram_quantiles, histogram_stats
from ...stats.pooling import measure_depth

_SHARD_FRAMES = 100
_DECODED_FRAMES = 16


def measure_depths(
    dataset: Dataset, episodes: NDArray[np.int64], frames_per_episode: int | None, levels: Sequence[float]
) -> dict[str, ColumnStats]:
    """For each depth camera, (1, 1, 1) statistics in the unit that LeRobot stores it in, or in metres."""
    source = dataset[int(episodes[0])].unedited.dataset
    return {
        name: measure_depth(
            dataset, camera, episodes, levels, frames_per_episode, _stored_unit_m(source, camera)
        )
        for camera, name in depth_names(dataset).items()
    }


def depth_names(dataset: Dataset) -> dict[str, str]:
    """The name of each depth camera's statistics, which is its own unless a colour camera has that."""
    return {name: f"depth.{name}" if name in dataset.cameras else name for name in dataset.depth_cameras}


def _stored_unit_m(dataset: Dataset, camera: str) -> float:
    if not isinstance(dataset, LeRobotDataset):
        return 1
    stated = dataset.files.info.depths.get(camera, {}).get("depth_unit")
    return 0.001 if stated == "mm" else dataset.fact("depth", camera).value or 1


def measure_pictures(
    episodes: NDArray[np.int64], frames_per_episode: int | None, levels: Sequence[float], runner: Runner
) -> dict[str, ColumnStats]:
    """For each camera, (3, 1, 1) statistics on a scale of 0 to 1, whose count is in frames."""
    cameras, lengths = runner.dataset.cameras, runner.dataset.lengths[episodes]
    frames = lengths if frames_per_episode is None else np.minimum(lengths, frames_per_episode)
    histograms = np.zeros((len(cameras), 3, 256), np.int64)

    def merge(part: NDArray[np.int64]) -> None:
        histograms[:] += part

    shards, keep = split(episodes, frames, _SHARD_FRAMES), ResultSpec(frames_per_episode, reads="pictures")
    runner.map("pictures", partial(_count, frames_per_episode), shards, merge, keep)
    return {
        camera: ColumnStats(
            histogram_stats(histogram, levels, int(frames.sum()), len(episodes)),
            per_step=False,
            skipped=0,
            distribution=histogram_quantiles(histogram, np.linspace(0, 1, 10_001)),
        )
        for camera, histogram in zip(cameras, histograms, strict=True)
    }


def _count(frames_per_episode: int | None, dataset: Dataset, shard: list[int]) -> NDArray[np.int64]:
    histograms = np.zeros((len(dataset.cameras), 3, 256), np.int64)
    for index in shard:
        episode = dataset[index]
        steps = evenly_spaced(len(episode), frames_per_episode)
        for camera, histogram in zip(dataset.cameras, histograms, strict=True):
            for start in range(0, len(steps), _DECODED_FRAMES):
                histogram += count_intensities(episode.frames(camera, steps[start : start + _DECODED_FRAMES]))
    return histograms
