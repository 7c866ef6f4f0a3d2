"""One episode of a replay buffer: its rows of the arrays, and its videos."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...episode import Crop, Dataset, Episode, Size
from ...errors import DatasetError
from ...media.pictures import fit_frames
from ...storage.reading import RESTORE
from ..common.arrays import read_rgb
from ..common.depth import in_metres
from ..common.files import part_fingerprint
from ..common.videos import episode_video
from .array import ZarrArray
from .videos import frames_of_steps


class ReplayBuffer(Dataset):
    """What a `ZarrEpisode` needs of its dataset."""

    _edges: NDArray[np.int64]
    _arrays: dict[str, ZarrArray]
    _videos: dict[str, str]
    _joined: dict[str, list[str]]


class ZarrEpisode(Episode):
    dataset: ReplayBuffer

    @property
    def task(self) -> str:
        return ""

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        return self._seconds_in("timestamp")

    def fingerprint(self, camera: str) -> str | None:
        arrays = self.dataset._arrays
        try:
            if (path := self._video_file(camera)) is None:
                return arrays[camera].fingerprint(*self._span)
            times = arrays.get("timestamp")
            return part_fingerprint(path, times.fingerprint(*self._span) if times else "")
        except OSError:
            return None

    def problems(self) -> Iterator[str]:
        """Lost chunks of pictures, which a check that decodes few frames would not meet."""
        for name in (*self.dataset.cameras, *self.dataset.depth_cameras):
            if array := self.dataset._arrays.get(name):
                try:
                    array.require_chunks(self._span[0], min(self._span[1], array.shape[0]))
                except DatasetError as error:
                    yield str(error)

    def _column(self, name: str) -> NDArray[Any]:
        joined = self._side_by_side(self.dataset._joined.get(name, ()))
        return self._rows(name, np.arange(len(self))) if joined is None else joined

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        if (path := self._video_file(camera)) is not None:
            with episode_video(path, self.index) as video:
                frames = frames_of_steps(video, path, self.timestamps_s, len(self))
                return video.frames(frames[steps], size, crop=crop)
        pixels = read_rgb(lambda rows: self._rows(camera, rows), steps, len(self), self._where(camera))
        return fit_frames(pixels, size, crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        return in_metres(self._rows(camera, steps), self.dataset.depth_unit_m(camera), self._where(camera))

    def _frame_size(self, camera: str) -> Size:
        _, height, width, _ = self._frames(camera, np.empty(0, np.int64), None, None).shape
        return height, width

    @property
    def _span(self) -> tuple[int, int]:
        start, stop = self.dataset._edges[self.index : self.index + 2].tolist()
        return start, stop

    def _video_file(self, camera: str) -> Path | None:
        name = self.dataset._videos.get(camera)
        return None if name is None else self.dataset.path.parent / f"videos/{self.index}/{name}"

    def _where(self, name: str) -> str:
        return f"{self.dataset._arrays[name]} of episode {self.index}"

    def _rows(self, name: str, steps: NDArray[np.int64]) -> NDArray[Any]:
        array, (start, stop) = self.dataset._arrays[name], self._span
        if stop > array.shape[0]:
            raise DatasetError(
                f"{array} has {array.shape[0]} rows, but episode {self.index} ends at {stop}; {RESTORE}"
            )
        return array.rows(start + steps)
