"""Which bucket each episode goes to, and how much it is stretched, cropped and enlarged there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..episode import Size
from .cameras import tiles
from .lengths import Long, span_of, stretch_of

Bucket = tuple[int, int, int]
"""The (frames, height, width) of a clip."""

MAX_CROP = 0.5
MOST_ENLARGED = 2
"""How many times a side may grow before the picture counts as too small."""

_ALIKE = 0.05
"""Buckets that cut off no more than this further share of a picture are as near to it in aspect."""
_STRETCH_WEIGHT = 4
"""How much worse it is to slow an episode down than to show only a part of it at a time."""


@dataclass(frozen=True)
class Fit:
    """How episodes fit buckets. Each array is [buckets, episodes], or after `chosen`, [episodes]."""

    stretch: NDArray[np.float64]
    spare: NDArray[np.float64]
    """How many clips long an episode is."""
    cropped: NDArray[np.float64]
    """The share of the picture that is cut off, of the camera that loses most."""
    enlarged: NDArray[np.float64]

    @classmethod
    def of(
        cls,
        buckets: Sequence[Bucket],
        lengths: NDArray[np.int64],
        strides: NDArray[np.float64],
        sizes: NDArray[np.int64],
        long: Long,
    ) -> "Fit":
        """`sizes` is [episodes, cameras, 2], and 0 where it is not known."""
        rows, is_known = [], sizes.all((1, 2))
        for frames, height, width in buckets:
            spans = span_of(frames, strides, long)
            scales = np.array(tiles(sizes.shape[1], (height, width)))[:, 2:] / np.maximum(sizes, 1)
            cropped = np.where(is_known, (1 - scales.min(2) / scales.max(2)).max(1), 0)
            enlarged = np.where(is_known, scales.max((1, 2)), 1)
            rows.append(
                (stretch_of(lengths, spans, frames), np.maximum(lengths / spans, 1), cropped, enlarged)
            )
        return cls(*np.stack(rows, axis=1))

    def nearest(self, allowed: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Each episode's bucket among those `allowed`: by aspect, then by length, then by size."""
        off_length = _STRETCH_WEIGHT * np.log(np.minimum(self.stretch, 1e9)) + np.log(self.spare)
        for distance, margin in ((self.cropped, _ALIKE), (off_length, 1e-9)):
            allowed = allowed & (distance <= np.where(allowed, distance, np.inf).min(0) + margin)
        off_size = np.abs(np.log(self.enlarged)) + _STRETCH_WEIGHT * self.cropped
        nearest: NDArray[np.int64] = np.where(allowed, off_size, np.inf).argmin(0)
        return nearest

    def chosen(self, buckets: NDArray[np.int64]) -> "Fit":
        episodes = np.arange(len(buckets))
        return Fit(*(each[buckets, episodes] for each in vars(self).values()))


def nearest_bucket(buckets: Sequence[Bucket], size: Size) -> Bucket:
    """The first of the buckets whose aspect is nearest to that of a picture."""
    return min(buckets, key=lambda each: abs(math.log(each[1] * size[1] / (each[2] * size[0]))))
