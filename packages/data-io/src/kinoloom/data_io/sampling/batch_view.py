"""The pictures of a whole batch of windows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from random import Random

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Size
from .cameras import RandomCrop, View, centre_crop
from .frame_cache import FrameCache
from .samples import stacked

Frames = NDArray[np.uint8]


class BatchView(View):
    """A view that reads many samples at once, and takes its random crops from the cached pictures.

    With `crop_source` it takes them from the source instead, as a plain `View` does.
    """

    def __init__(
        self,
        dataset: Dataset,
        cameras: Sequence[str],
        size: Size | None,
        cache: FrameCache | None,
        crop: RandomCrop | None,
        crop_source: bool,
    ) -> None:
        super().__init__(dataset, cameras, size, cache, crop)
        self._dataset, self._crops_source = dataset, crop_source and crop is not None
        self._frame_count = int(dataset.lengths.sum())
        self._sources: dict[str, dict[int, str]] = {camera: {} for camera in self.cameras}
        """Each episode's fingerprint, which costs more than a cached frame."""

    def batch(self, episodes: list[int], steps: NDArray[np.int64], rng_keys: Sequence[str | None]) -> Frames:
        """[B, N, H, W, 3], for [B, N] `steps`. A sample without a key is a fixed one."""
        if self.size is None or self._crops_source:
            requests = zip(episodes, steps, rng_keys, strict=True)
            videos = [self.frames(self._dataset[index], wanted, key) for index, wanted, key in requests]
            return stacked(videos, "pictures")
        if len(self.cameras) == 1:
            return self._tile(self.cameras[0], self.size, episodes, steps, rng_keys)
        frames = np.zeros((*steps.shape, *self.size, 3), np.uint8)
        for camera, (top, left, height, width) in zip(self.cameras, self._tiles, strict=True):
            tile = self._tile(camera, (height, width), episodes, steps, rng_keys)
            frames[:, :, top : top + height, left : left + width] = tile
        return frames

    def _tile(
        self,
        camera: str,
        size: Size,
        episodes: list[int],
        steps: NDArray[np.int64],
        rng_keys: Sequence[str | None],
    ) -> Frames:
        crop, streams = self._crop, rng_keys[0] is not None
        whole = self._centred(camera, crop.whole_size(size) if crop else size, episodes, steps, streams)
        if crop is None:
            return whole
        draws = (None if key is None else Random(f"crop:{camera}:{key}") for key in rng_keys)
        return np.stack([crop.cut(frames, size, rng) for frames, rng in zip(whole, draws, strict=True)])

    def _centred(
        self, camera: str, size: Size, episodes: list[int], steps: NDArray[np.int64], streams: bool
    ) -> Frames:
        cache, dataset, known = self._cache, self._dataset, self._sources[camera]
        if cache is None:
            requests = zip(episodes, steps, strict=True)
            return np.stack([self._decode(index, camera, size, wanted) for index, wanted in requests])
        for index in set(episodes).difference(known):
            if source := cache.source_of(dataset[index], camera):
                known[index] = f"centre:{source}"
        sources = [known.get(index) for index in episodes]
        frames, missing = cache.stored(sources, steps, size)
        # A stream comes to every frame, so it pays to decode them in runs, if they can all stay.
        in_runs = missing and streams and cache.holds(self._frame_count, size)
        for row in missing:
            index, source = episodes[row], sources[row]
            decode, length = partial(self._decode, index, camera, size), int(dataset.lengths[index])
            if source is None:
                frames[row] = decode(steps[row])
            else:
                frames[row] = cache.frames(source, steps[row], size, decode, length if in_runs else None)
        return frames

    def _decode(self, index: int, camera: str, size: Size, steps: NDArray[np.int64]) -> Frames:
        episode = self._dataset[index]
        return episode.frames(camera, steps, size, crop=centre_crop(episode.frame_size(camera), size))
