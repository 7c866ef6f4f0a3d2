"""The video of one camera for one shard: copied where that gives the same pictures, else encoded."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..episode import Episode, Size
from ..media.remuxing import UNREADABLE, Cut, VideoSource
from ..stats.pictures import count_intensities, evenly_spaced
from ..writers.lerobot.rolling import VIDEO_FILE_MB, RollingVideo, VideoPosition
from ..writers.lerobot.summary import COUNTED_FRAMES, PixelHistogram
from .plan import ConversionPlan

_DECODED_BYTES = 16 << 20


class CameraWriter:
    """With `verifies`, every frame is decoded before it is copied, since only that shows most damage."""

    def __init__(
        self, plan: ConversionPlan, camera: str, path_of: Callable[[int], Path], *, verifies: bool
    ) -> None:
        self._verifies = verifies
        self._camera, self._size, self._reencode = camera, plan.sizes[camera], plan.options.reencode
        encoding = plan.encodings[camera]
        self._video = RollingVideo(path_of, self._size, plan.fps, encoding, VIDEO_FILE_MB, threads=1)
        self._source: VideoSource | None = None
        self.begun = 0
        """How many episodes it has begun to write. One that then failed has left frames behind."""

    def add(self, episode: Episode, steps: NDArray[np.int64]) -> tuple[VideoPosition, PixelHistogram, str]:
        """Append an episode's frames. The last result is "copied", "encoded" or "resized"."""
        size, counted = episode.frame_size(self._camera), evenly_spaced(len(steps), COUNTED_FRAMES)
        histogram = PixelHistogram(np.zeros((3, 256), np.int64), len(counted))

        def frames(numbers: NDArray[np.int64]) -> Iterator[NDArray[np.uint8]]:
            decoded = chain.from_iterable(self._pictures(episode, steps[numbers], size))
            for frame, is_counted in zip(decoded, np.isin(numbers, counted), strict=True):
                if is_counted:
                    histogram.counts[:] += count_intensities(frame)
                yield frame

        every = np.arange(len(steps))
        as_stored = size == self._size and np.array_equal(steps, np.arange(len(episode)))
        if as_stored and not self._reencode and (cut := self._cut(episode)):
            assert self._source is not None
            deque(frames(every if self._verifies or cut.has_zeros else counted), maxlen=0)
            self.begun += 1
            return self._video.copy(self._source, cut), histogram, "copied"
        self.begun += 1
        return self._video.encode(frames(every)), histogram, "encoded" if size == self._size else "resized"

    def close(self) -> None:
        self._close_source()
        self._video.close()

    def _cut(self, episode: Episode) -> Cut | None:
        if (span := episode.video(self._camera)) is None:
            return None
        with suppress(*UNREADABLE):
            if self._source is None or self._source.path != span.path:
                self._close_source()
                self._source = VideoSource(span.path)
            cut = self._source.cut(span.first_frame, len(episode))
            return cut if cut and self._video.can_copy(self._source, cut) else None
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
