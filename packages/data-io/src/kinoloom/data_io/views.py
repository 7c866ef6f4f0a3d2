"""What a sample shows of its cameras: the crop of each, and its tile in the picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

from .episode import Crop, Dataset, Episode, Size
from .errors import DatasetError
from .frame_cache import FrameCache

_TILE_ASPECT = 4 / 3


def centre_crop(source: Size, shape: Size) -> Crop:
    """The largest centred part of a picture that has the aspect of `shape`."""
    scale = min(source[0] / shape[0], source[1] / shape[1])
    height, width = max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)
    return (source[0] - height) // 2, (source[1] - width) // 2, height, width


@dataclass(frozen=True)
class RandomCrop:
    """A part of the picture at a random place, with nearly the aspect that is wanted."""

    scale: tuple[float, float] = (0.8, 1.0)
    """The range of its area, as a share of the picture's."""
    ratio: tuple[float, float] = (0.98, 1.02)
    """The range of its aspect, as a multiple of the wanted one."""

    def __post_init__(self) -> None:
        if not (0 < self.scale[0] <= self.scale[1] <= 1 and 0 < self.ratio[0] <= self.ratio[1]):
            raise ValueError(f"{self} needs rising, positive ranges, and a scale of at most 1")

    def draw(self, source: Size, shape: Size, chance: Random) -> Crop:
        """Ten tries to find one that fits, and then the centre."""
        for _ in range(10):
            area = source[0] * source[1] * chance.uniform(*self.scale)
            aspect = shape[1] / shape[0] * math.exp(chance.uniform(*map(math.log, self.ratio)))
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= source[0] and 0 < width <= source[1]:
                top = int(chance.random() * (source[0] - height + 1))
                return top, int(chance.random() * (source[1] - width + 1)), height, width
        return centre_crop(source, shape)


def tiles(count: int, size: Size) -> list[Crop]:
    """Where each of `count` cameras goes, row by row, in the grid that gives the largest 4:3 pictures."""

    def room(columns: int) -> float:
        return min(size[0] / math.ceil(count / columns), size[1] / columns / _TILE_ASPECT)

    columns = max(range(1, count + 1), key=room)
    tops = np.linspace(0, size[0], math.ceil(count / columns) + 1).astype(int).tolist()
    lefts = np.linspace(0, size[1], columns + 1).astype(int).tolist()
    cells = (divmod(number, columns) for number in range(count))
    return [(tops[r], lefts[c], tops[r + 1] - tops[r], lefts[c + 1] - lefts[c]) for r, c in cells]


class View:
    """One camera, or several tiled, at one size."""

    def __init__(
        self,
        dataset: Dataset,
        cameras: str | Sequence[str] | None,
        size: Size | None,
        cache: FrameCache | None = None,
        crop: RandomCrop | None = None,
    ) -> None:
        if not dataset.cameras:
            raise DatasetError(
                f"{dataset.path} has no camera that can be read; clips need a dataset with video"
            )
        self.cameras = (cameras,) if isinstance(cameras, str) else tuple(cameras or dataset.cameras[:1])
        for camera in self.cameras:
            if camera not in dataset.cameras:
                raise DatasetError(
                    f"{dataset.path} has no camera {camera!r}; use one of: {', '.join(dataset.cameras)}"
                )
        if size is None and (len(self.cameras) > 1 or crop is not None):
            raise ValueError("several cameras and random crops need a size")
        self.size, self._cache, self._crop = size, cache, crop
        self._tiles = tiles(len(self.cameras), size) if size else []

    def frames(self, episode: Episode, steps: NDArray[np.int64], chance: str | None) -> NDArray[np.uint8]:
        if self.size is None:
            return episode.frames(self.cameras[0], steps)
        if len(self.cameras) == 1:
            return self._fitted(episode, self.cameras[0], steps, self.size, chance)
        frames = np.zeros((len(steps), *self.size, 3), np.uint8)
        for camera, (top, left, height, width) in zip(self.cameras, self._tiles, strict=True):
            tile = self._fitted(episode, camera, steps, (height, width), chance)
            frames[:, top : top + height, left : left + width] = tile
        return frames

    def fingerprint(self, episode: Episode) -> str | None:
        """Text that changes whenever the centred frames of an episode may have."""
        sources = [episode.fingerprint(camera) for camera in self.cameras]
        return None if None in sources else f"{self.size}{self.cameras}{sources}"

    def _fitted(
        self, episode: Episode, camera: str, steps: NDArray[np.int64], size: Size, chance: str | None
    ) -> NDArray[np.uint8]:
        if self._crop is not None and chance is not None:
            crop = self._crop.draw(episode.frame_size(camera), size, Random(f"crop:{camera}:{chance}"))
            return episode.frames(camera, steps, size, crop=crop)

        def decode(wanted: NDArray[np.int64]) -> NDArray[np.uint8]:
            return episode.frames(camera, wanted, size, crop=centre_crop(episode.frame_size(camera), size))

        if self._cache is not None and (source := episode.fingerprint(camera)):
            return self._cache.frames(f"centre:{source}", steps, size, decode)
        return decode(steps)
