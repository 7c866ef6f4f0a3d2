"""What a sample shows of its cameras: the crop of each, and its tile in the picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ..episode import Crop, Dataset, Episode, Size, VideoSpan
from ..errors import DatasetError
from ..media.pictures import fit_frames
from .frame_cache import FrameCache

_TILE_ASPECT = 4 / 3
_KEPT_VIDEOS = 1 << 16


def centre_crop(source: Size, shape: Size) -> Crop:
    """The largest centred part of a picture that has the aspect of `shape`."""
    scale = min(source[0] / shape[0], source[1] / shape[1])
    height, width = max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)
    return (source[0] - height) // 2, (source[1] - width) // 2, height, width


@dataclass(frozen=True)
class RandomCrop:
    """A part of the picture at a random place, with nearly the aspect that is wanted."""

    scale: tuple[float, float] = (0.8, 1.0)
    """The range of the crop's area, as a share of the picture's."""
    ratio: tuple[float, float] = (0.98, 1.02)
    """The range of the crop's aspect, as a multiple of the wanted one."""

    def __post_init__(self) -> None:
        if not (0 < self.scale[0] <= self.scale[1] <= 1 and 0 < self.ratio[0] <= self.ratio[1]):
            raise ValueError(f"{self} needs rising, positive ranges, and a scale of at most 1")

    def draw(self, source: Size, shape: Size, rng: Random) -> Crop:
        """A crop of a `source` picture with about the aspect of `shape`; after ten misses, the centre."""
        for _ in range(10):
            area = source[0] * source[1] * rng.uniform(*self.scale)
            aspect = shape[1] / shape[0] * math.exp(rng.uniform(*map(math.log, self.ratio)))
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= source[0] and 0 < width <= source[1]:
                top = int(rng.random() * (source[0] - height + 1))
                return top, int(rng.random() * (source[1] - width + 1)), height, width
        return centre_crop(source, shape)

    def whole_size(self, size: Size) -> Size:
        """The size at which to keep a picture, so that its smallest crop still has the pixels of `size`."""
        height, width = (math.ceil(side / math.sqrt(self.scale[0])) for side in size)
        return height, width

    def cut(self, frames: NDArray[np.uint8], size: Size, rng: Random | None) -> NDArray[np.uint8]:
        """One crop of [N, H, W, 3] frames, at `size`. Without `rng`, it is centred and has the mean area."""
        source = frames.shape[1], frames.shape[2]
        if rng is not None:
            return fit_frames(frames, size, self.draw(source, size, rng))
        height, width = (max(round(side * math.sqrt(sum(self.scale) / 2)), 1) for side in source)
        return fit_frames(frames, size, ((source[0] - height) // 2, (source[1] - width) // 2, height, width))


def tiles(count: int, size: Size) -> list[Crop]:
    """Where each of `count` cameras goes, row by row, in the grid that gives the largest 4:3 pictures."""

    def room(columns: int) -> float:
        return min(size[0] / math.ceil(count / columns), size[1] / columns / _TILE_ASPECT)

    columns = max(range(1, count + 1), key=room)
    tops = np.linspace(0, size[0], math.ceil(count / columns) + 1).astype(int).tolist()
    lefts = np.linspace(0, size[1], columns + 1).astype(int).tolist()
    cells = (divmod(number, columns) for number in range(count))
    return [(tops[r], lefts[c], tops[r + 1] - tops[r], lefts[c + 1] - lefts[c]) for r, c in cells]


def tiled(
    pictures: Sequence[NDArray[np.uint8]], size: Size, crop: RandomCrop | None = None
) -> NDArray[np.uint8]:
    """[H, W, 3] pictures of any sizes as the one picture that a fixed window of their cameras has."""

    def fitted(picture: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
        source, kept = picture.shape[:2], crop.whole_size(size) if crop else size
        frames = (
            picture[None] if source == kept else fit_frames(picture[None], kept, centre_crop(source, kept))
        )
        return np.asarray((crop.cut(frames, size, None) if crop else frames)[0])

    if len(pictures) == 1:
        return fitted(pictures[0], size)
    whole = np.zeros((*size, 3), np.uint8)
    for picture, (top, left, height, width) in zip(pictures, tiles(len(pictures), size), strict=True):
        whole[top : top + height, left : left + width] = fitted(picture, (height, width))
    return whole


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
        self._videos: dict[int, tuple[VideoSpan | None, Size]] = {}
        uses_cache = cache is not None and crop is None
        self.decodes_together = size is not None and len(self.cameras) == 1 and not uses_cache

    def frames(self, episode: Episode, steps: NDArray[np.int64], rng_key: str | None) -> NDArray[np.uint8]:
        if self.size is None:
            return episode.frames(self.cameras[0], steps)
        if len(self.cameras) == 1:
            return self._fitted(episode, self.cameras[0], steps, self.size, rng_key)
        frames = np.zeros((len(steps), *self.size, 3), np.uint8)
        for camera, (top, left, height, width) in zip(self.cameras, self._tiles, strict=True):
            tile = self._fitted(episode, camera, steps, (height, width), rng_key)
            frames[:, top : top + height, left : left + width] = tile
        return frames

    def frames_together(
        self, requests: Sequence[tuple[Episode, NDArray[np.int64], str]], threads: int
    ) -> list[NDArray[np.uint8]]:
        """The `frames` of each (episode, steps, rng_key), with all that lie in videos decoded in one call.

        That also keeps Python's work in one stretch: between two decodes it runs on cold caches.
        """
        assert self.size is not None
        paths, numbers, crops, in_video = [], [], [], []
        for episode, steps, rng_key in requests:
            span, source = self._video(episode)
            in_video.append(span is not None)
            if span is not None:
                paths.append(span.path)
                numbers.append(steps + span.first_frame)
                crops.append(self._crop_of(source, self.size, self.cameras[0], rng_key))
        decoded = iter(fastdecode.decode_clips(paths, numbers, self.size, crops=crops, threads=threads))
        return [
            next(decoded) if is_decoded else self.frames(*request)
            for request, is_decoded in zip(requests, in_video, strict=True)
        ]

    def fingerprint(self, episode: Episode) -> str | None:
        """Text that changes whenever the centred frames of an episode may have."""
        sources = [episode.fingerprint(camera) for camera in self.cameras]
        return None if None in sources else f"{self.size}{self.cameras}{sources}"

    def digest(self, episode: Episode, steps: NDArray[np.int64]) -> str:
        """Text that identifies the centred frames of these steps by their content."""
        return f"{self.size}{[episode.digest(camera, steps) for camera in self.cameras]}"

    def _video(self, episode: Episode) -> tuple[VideoSpan | None, Size]:
        if episode.index not in self._videos:
            if len(self._videos) >= _KEPT_VIDEOS:
                self._videos.clear()
            span = episode.video(self.cameras[0])
            self._videos[episode.index] = span, episode.frame_size(self.cameras[0]) if span else (0, 0)
        return self._videos[episode.index]

    def _crop_of(self, source: Size, size: Size, camera: str, rng_key: str | None) -> Crop:
        if self._crop is None or rng_key is None:
            return centre_crop(source, size)
        return self._crop.draw(source, size, Random(f"crop:{camera}:{rng_key}"))

    def _fitted(
        self, episode: Episode, camera: str, steps: NDArray[np.int64], size: Size, rng_key: str | None
    ) -> NDArray[np.uint8]:
        def decode(wanted: NDArray[np.int64]) -> NDArray[np.uint8]:
            crop = self._crop_of(episode.frame_size(camera), size, camera, rng_key)
            return episode.frames(camera, wanted, size, crop=crop)

        centred = self._crop is None or rng_key is None
        if self._cache is not None and centred and (source := self._cache.source_of(episode, camera)):
            return self._cache.frames(f"centre:{source}", steps, size, decode)
        return decode(steps)
