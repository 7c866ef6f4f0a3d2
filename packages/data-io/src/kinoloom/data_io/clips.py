"""Clips of a fixed length, rate and size, and the endless order in which training meets them."""

from __future__ import annotations  # Evaluating them in `__getitem__` would slow every sample.

import hashlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from .episode import Crop, Dataset, Size
from .errors import DatasetError
from .frame_cache import FrameCache


@dataclass(frozen=True)
class Clip:
    frames: NDArray[np.uint8]
    """[N, H, W, 3] RGB."""
    task: str
    """The instruction at its first frame."""
    episode: int
    steps: NDArray[np.int64]
    """[N]: the step of the episode that each frame shows, which also indexes its state and actions."""


class Clips:
    """Every clip that fits into the chosen episodes, one for each step that it can start at.

    Frames are `1 / fps` seconds apart (by default, consecutive steps). An episode shorter than a clip is
    slowed down to fill one. With a `size`, pictures are cropped about their centre to its shape and then
    resized. Only the frames of a clip are decoded, and only from `camera` (by default, the first).
    """

    def __init__(
        self,
        dataset: Dataset,
        num_frames: int,
        *,
        size: Size | None = None,
        fps: float | None = None,
        camera: str | None = None,
        episodes: Sequence[int] | None = None,
        cache: FrameCache | None = None,
    ) -> None:
        if num_frames < 1 or (fps is not None and not fps > 0):
            raise ValueError(f"num_frames and fps must be positive, not {num_frames} and {fps}")
        if not dataset.cameras:
            raise DatasetError(
                f"{dataset.path} has no camera that can be read; clips need a dataset with video"
            )
        self.dataset, self.size, self._cache = dataset, size, cache
        self.camera = dataset.cameras[0] if camera is None else camera
        self.episodes = np.arange(len(dataset)) if episodes is None else np.asarray(episodes, np.int64)
        stride = dataset.fps / fps if fps and dataset.fps else 1.0
        self._offsets = np.rint(np.arange(num_frames) * stride).astype(np.int64)
        lengths = dataset.lengths[self.episodes]
        self._starts = np.cumsum([0, *np.where(lengths > 0, np.maximum(lengths - self._offsets[-1], 1), 0)])
        if not len(self):
            raise DatasetError(f"{dataset.path} has no frames in the chosen episodes; choose others")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Clip:
        index = range(len(self))[operator.index(index)]
        slot = int(self._starts.searchsorted(index, "right")) - 1
        episode = self.dataset[int(self.episodes[slot])]
        if len(episode) > self._offsets[-1]:
            steps = self._offsets + (index - self._starts[slot])
        else:
            steps = np.rint(np.linspace(0, len(episode) - 1, len(self._offsets))).astype(np.int64)

        def decode(wanted: NDArray[np.int64]) -> NDArray[np.uint8]:
            crop = self.size and centre_crop(episode.frame_size(self.camera), self.size)
            return episode.frames(self.camera, wanted, self.size, crop=crop)

        if self._cache is not None and self.size is not None and (source := episode.fingerprint(self.camera)):
            frames = self._cache.frames(f"centre:{source}", steps, self.size, decode)
        else:
            frames = decode(steps)
        return Clip(frames, episode.task_at(int(steps[0])), episode.index, steps)

    def at(self, position: int, seed: int = 0) -> Clip:
        """The clip at a position of an endless stream, which shows every clip once in each pass.

        It depends on the seed and the position alone, so any rank or worker can take up any part.
        """
        epoch, offset = divmod(position, len(self))
        return self[_permute(offset, len(self), f"{seed}:{epoch}")]

    def spread(self, count: int) -> list[int]:
        """The indices of at most `count` clips, evenly spaced."""
        return [int(i) for i in np.linspace(0, len(self) - 1, min(count, len(self))).round()]


def centre_crop(source: Size, shape: Size) -> Crop:
    """The largest centred part of a picture that has the aspect of `shape`."""
    scale = min(source[0] / shape[0], source[1] / shape[1])
    height, width = max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)
    return (source[0] - height) // 2, (source[1] - width) // 2, height, width


@lru_cache(maxsize=8)
def _round_keys(key: str) -> list[int]:
    digest = hashlib.blake2b(key.encode(), digest_size=48).digest()
    return [int.from_bytes(digest[i : i + 8], "little") for i in range(0, 48, 8)]


def _permute(index: int, count: int, key: str) -> int:
    """A keyed shuffle of range(count) that needs no table: a Feistel network, repeated until in range."""
    half = max((count - 1).bit_length() + 1, 4) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_key in _round_keys(key):
            mixed = (right ^ round_key) * 0xBF58476D1CE4E5B9 % 2**64
            mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB % 2**64
            left, right = right, left ^ mixed >> (64 - half)
        index = left << half | right
        if index < count:
            return index
