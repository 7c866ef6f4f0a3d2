"""Statistics per colour channel. A histogram of the 256 levels holds all there is to know, and merges."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import NormStats

_COUNTED_PIXELS = 1 << 18
_INTENSITIES = np.arange(256) / 255


def evenly_spaced(length: int, most: int | None) -> NDArray[np.int64]:
    """At most `most` of an episode's steps, evenly spaced."""
    count = min(length, most or length)
    return (2 * np.arange(count) + 1) * length // (2 * count)


def count_intensities(frames: NDArray[np.uint8]) -> NDArray[np.int64]:
    """The (3, 256) histogram of [N, H, W, 3] frames."""
    from PIL import Image  # It counts several times as fast as numpy, but is slow to load.

    histogram = np.zeros(3 * 256, np.int64)
    pixels = frames.reshape(1, -1, 3)
    for start in range(0, pixels.shape[1], _COUNTED_PIXELS):
        histogram += Image.fromarray(pixels[:, start : start + _COUNTED_PIXELS]).histogram()
    return histogram.reshape(3, 256)


def histogram_stats(
    histogram: NDArray[np.int64], levels: Sequence[float], frames: int, episodes: int
) -> NormStats:
    pixels = int(histogram[0].sum())
    mean = histogram @ _INTENSITIES / pixels
    variance = (histogram * (_INTENSITIES - mean[:, None]) ** 2).sum(axis=1) / pixels
    least, greatest, *wanted = histogram_quantiles(histogram, [0, 1, *levels]).T.reshape(-1, 3, 1, 1)
    return NormStats(
        count=frames,
        mean=mean.reshape(3, 1, 1),
        std=np.sqrt(variance).reshape(3, 1, 1),
        min=least,
        max=greatest,
        quantiles=dict(zip(levels, wanted, strict=True)),
        episodes=episodes,
    )


def histogram_quantiles(
    histogram: NDArray[np.int64], at: Sequence[float] | NDArray[np.float64]
) -> NDArray[np.float64]:
    below = histogram.cumsum(axis=1)
    position = np.multiply(at, below[0, -1] - 1)
    low, high = (
        _INTENSITIES[np.stack([through.searchsorted(rank, "right") for through in below])]
        for rank in (np.floor(position), np.ceil(position))
    )
    return np.asarray(low + (high - low) * (position % 1))
