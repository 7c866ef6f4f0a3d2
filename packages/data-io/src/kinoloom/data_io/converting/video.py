"""The video of one camera for one shard: copied where that gives the same pictures, else encoded."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

import fastdecode

from ..episode import Episode, Size
from ..media.remuxing import Cut, VideoSource
from ..stats.pictures import evenly_spaced
from ..writers.lerobot.rolling import VIDEO_FILE_MB, RollingVideo, VideoPosition
from ..writers.lerobot.summary import PixelHistogram
from .plan import ConversionPlan

COUNTED_FRAMES = 8
"""How many frames of each episode go into the statistics. Decoding them is most of the cost of a copy."""

_DECODED_BYTES = 16 << 20


class CameraWriter:
    def __init__(self, plan: ConversionPlan, camera: str, path_of: Callable[[int], Path]) -> None:
        self._camera, self._size, self._reencode = camera, plan.sizes[camera], plan.options.reencode
        self._video = RollingVideo(path_of, plan.fps, VIDEO_FILE_MB, threads=1)
        self._source: VideoSource | None = None

    def add(self, episode: Episode, steps: NDArray[np.int64]) -> tuple[VideoPosition, PixelHistogram, str]:
        """Append an episode's frames. The last result is "copied", "encoded" or "resized"."""
        size = episode.frame_size(self._camera)
        counted = self._pictures(episode, steps[evenly_spaced(len(steps), COUNTED_FRAMES)], size)
        histogram = sum(map(PixelHistogram.of, counted), PixelHistogram(np.zeros((3, 256), np.int64), 0))
        as_stored = size == self._size and np.array_equal(steps, np.arange(len(episode)))
        if as_stored and not self._reencode and (cut := self._cut(episode)):
            assert self._source is not None
            return self._video.copy(self._source, cut), histogram, "copied"
        frames = (frame for batch in self._pictures(episode, steps, size) for frame in batch)
        return (
            self._video.encode(frames, self._size),
            histogram,
            "encoded" if size == self._size else "resized",
        )

    def close(self) -> None:
        self._close_source()
        self._video.close()

    def _cut(self, episode: Episode) -> Cut | None:
        if (span := episode.video(self._camera)) is None:
            return None
        # Whatever stands in the way of a copy, encoding either gets past it or explains it.
        with suppress(av.FFmpegError, fastdecode.DecodeError, OSError, StopIteration, IndexError):
            if self._source is None or self._source.path != span.path:
                self._close_source()
                self._source = VideoSource(span.path)
            if self._source.size == self._size:
                return self._source.cut(span.first_frame, len(episode))
        return None

    def _pictures(
        self, episode: Episode, steps: NDArray[np.int64], size: Size
    ) -> Iterator[NDArray[np.uint8]]:
        """The frames in batches. Those of another size are scaled to fit, between black bars."""
        height, width = self._size
        scale = min(height / size[0], width / size[1])
        fitted = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
        top, left = (height - fitted[0]) // 2, (width - fitted[1]) // 2
        bars = (0, 0), (top, height - fitted[0] - top), (left, width - fitted[1] - left), (0, 0)
        batch = max(1, _DECODED_BYTES // (3 * height * width))
        for start in range(0, len(steps), batch):
            wanted = steps[start : start + batch]
            frames = episode.frames(self._camera, wanted, None if size == self._size else fitted)
            if size == self._size and frames.shape[1:3] != size:  # The size changes within the episode.
                frames = episode.frames(self._camera, wanted, size)
            yield frames if fitted == self._size else np.pad(frames, bars)

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if source is not None:
            source.close()
