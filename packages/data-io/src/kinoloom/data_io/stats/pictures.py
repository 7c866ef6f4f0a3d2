"""Statistics per colour channel. A histogram of the 256 levels holds all there is to know, and merges."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import NormStats

from ..episode import Dataset
from ..parallel import Keep, Runner, split
from .passes import Measured

_SHARD_FRAMES = 100
_DECODED_FRAMES = 16
_COUNTED_PIXELS = 1 << 16
_SHADES = np.arange(256) / 255


def measure_pictures(
    episodes: NDArray[np.int64], frames_per_episode: int | None, levels: Sequence[float], runner: Runner
) -> dict[str, Measured]:
    """For each camera, (3, 1, 1) statistics on a scale of 0 to 1, whose count is in frames."""
    cameras, lengths = runner.dataset.cameras, runner.dataset.lengths[episodes]
    frames = lengths if frames_per_episode is None else np.minimum(lengths, frames_per_episode)
    histograms = np.zeros((len(cameras), 3, 256), np.int64)

    def merge(part: NDArray[np.int64]) -> None:
        histograms[:] += part

    shards, keep = split(episodes, frames, _SHARD_FRAMES), Keep(frames_per_episode, reads="pictures")
    runner.map("pictures", partial(_count, frames_per_episode), shards, merge, keep)
    return {
        camera: Measured(
            summarize_shades(histogram, levels, int(frames.sum()), len(episodes)),
            per_step=False,
            skipped=0,
            distribution=_quantiles(histogram, np.linspace(0, 1, 10_001)),
        )
        for camera, histogram in zip(cameras, histograms, strict=True)
    }


def _count(frames_per_episode: int | None, dataset: Dataset, shard: list[int]) -> NDArray[np.int64]:
    histograms = np.zeros((len(dataset.cameras), 3, 256), np.int64)
    for index in shard:
        episode = dataset[index]
        steps = spread(len(episode), frames_per_episode)
        for camera, histogram in zip(dataset.cameras, histograms, strict=True):
            for start in range(0, len(steps), _DECODED_FRAMES):
                histogram += count_shades(episode.frames(camera, steps[start : start + _DECODED_FRAMES]))
    return histograms


def spread(length: int, most: int | None) -> NDArray[np.int64]:
    """At most `most` of an episode's steps, evenly spaced."""
    count = min(length, most or length)
    return (2 * np.arange(count) + 1) * length // (2 * count)


def count_shades(frames: NDArray[np.uint8]) -> NDArray[np.int64]:
    """The (3, 256) histogram of [N, H, W, 3] frames."""
    histogram = np.zeros((3, 256), np.int64)
    pixels = frames.reshape(-1, 3)
    for start in range(0, len(pixels), _COUNTED_PIXELS):
        block = pixels[start : start + _COUNTED_PIXELS]
        histogram += [np.bincount(channel, minlength=256) for channel in block.T]
    return histogram


def summarize_shades(
    histogram: NDArray[np.int64], levels: Sequence[float], frames: int, episodes: int
) -> NormStats:
    pixels = int(histogram[0].sum())
    mean = histogram @ _SHADES / pixels
    variance = (histogram * (_SHADES - mean[:, None]) ** 2).sum(axis=1) / pixels
    least, greatest, *wanted = _quantiles(histogram, [0, 1, *levels]).T.reshape(-1, 3, 1, 1)
    return NormStats(
        count=frames,
        mean=mean.reshape(3, 1, 1),
        std=np.sqrt(variance).reshape(3, 1, 1),
        min=least,
        max=greatest,
        quantiles=dict(zip(levels, wanted, strict=True)),
        episodes=episodes,
    )


def _quantiles(
    histogram: NDArray[np.int64], at: Sequence[float] | NDArray[np.float64]
) -> NDArray[np.float64]:
    below = histogram.cumsum(axis=1)
    position = np.multiply(at, below[0, -1] - 1)
    low, high = (
        _SHADES[np.stack([through.searchsorted(rank, "right") for through in below])]
        for rank in (np.floor(position), np.ceil(position))
    )
    return np.asarray(low + (high - low) * (position % 1))
