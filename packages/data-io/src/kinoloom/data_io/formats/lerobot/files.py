"""Where each episode's rows and frames lie, according to a LeRobot dataset's metadata."""

from collections import Counter
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...errors import DatasetError
from ...storage.fingerprints import file_fingerprint
from ...storage.lru import LruCache
from ...storage.reading import RESTORE
from ..common.videos import episode_video
from .bookkeeping import Bookkeeping
from .info import read_info
from .listing import UNKNOWN, read_listing, read_tasks
from .tables import EpisodeRows, Tables

_TIMESTAMPS = LruCache[NDArray[np.float64]](128 << 20)
"""When each frame of a video is shown. A shared file has too many to list them for each clip."""
_MANY_FRAMES = 1000

_KEPT_PLACES = 20_000


class LeRobotFiles:
    """The metadata, tables and videos of one dataset. An `index` is an episode's position in it."""

    def __init__(self, path: Path, allow_outside: bool) -> None:
        self.path = path
        self.info = read_info(path, allow_outside=allow_outside)
        self.listing = read_listing(path, self.info)
        self.tables = Tables(self.info.data, self.info.shares_files)
        self.bookkeeping = Bookkeeping(self.tables, self.info.fps)
        self.lengths = self.listing.numbers["length"]
        for camera in self.info.videos:
            self._place_unlisted_videos(camera)
        self._starts_s: dict[str, NDArray[np.float64]] = {}
        self._places: dict[tuple[int, str], tuple[str, str, str]] = {}

    def rows(self, index: int) -> EpisodeRows:
        """Where the metadata says that an episode's rows are."""
        fields = self._fields(index, "data")
        return EpisodeRows(self.info.data.expand(**fields), fields["episode_index"], int(self.lengths[index]))

    def video_path(self, index: int, camera: str) -> str:
        assert self.info.video is not None
        return self.info.video.expand(**self._fields(index, f"videos/{camera}"), video_key=camera)

    def place(self, index: int, camera: str) -> tuple[str, str, str]:
        """An episode's video, its table, and its part of them as text. Each cached sample asks for these."""
        if (place := self._places.get((index, camera))) is None:
            span = f"{self.span_s(index, camera)}{self.lengths[index]}:{index}"
            place = self.video_path(index, camera), self.rows(index).path, span
            if len(self._places) < _KEPT_PLACES:
                self._places[index, camera] = place
        return place

    def span_s(self, index: int, camera: str) -> tuple[float, float]:
        """Where an episode starts and ends in its video file."""
        numbers = self.listing.numbers
        duration = int(self.lengths[index]) / self.info.fps
        if (starts := numbers.get(f"videos/{camera}/from_timestamp")) is not None:
            ends = numbers.get(f"videos/{camera}/to_timestamp")
            end = starts[index] + duration if ends is None or ends[index] == UNKNOWN else ends[index]
            return float(starts[index]), float(end)
        assert self.info.video is not None
        if not self.info.shares_files or "{episode_index" in self.info.video.pattern:
            return 0.0, np.inf
        if camera not in self._starts_s:
            self._starts_s[camera] = self._frames_before(camera) / self.info.fps
        start = float(self._starts_s[camera][index])
        return start, start + duration

    @cached_property
    def tasks(self) -> dict[int, str]:
        """The instruction for each `task_index`. It is empty if their list is damaged, which is a problem."""
        try:
            return read_tasks(self.path)
        except DatasetError:
            return {}

    @cached_property
    def task_texts(self) -> set[str]:
        return set(self.tasks.values())

    def video(self, index: int, camera: str) -> AbstractContextManager[fastdecode.VideoReader]:
        """The video file that holds an episode. Failures within the block become `DatasetError`s."""
        place = self._fields(index, f"videos/{camera}")
        if UNKNOWN in (place["chunk_index"], place["file_index"], self.span_s(index, camera)[0]):
            raise DatasetError(
                f"{self.path / 'meta'} does not say which video of {camera} holds episode {index}, as when a "
                f"recording stops before it is encoded; leave the episode out, or {RESTORE}"
            )
        return episode_video(self.video_path(index, camera), index)

    def frame_range(self, video: fastdecode.VideoReader, index: int, camera: str) -> tuple[int, int]:
        """The first frame of an episode in its video, and the one after its last."""
        span_s = np.subtract(self.span_s(index, camera), 0.5 / video.fps)
        first, stop = self.shown_s(video, index, camera).searchsorted(span_s).tolist()
        return first, stop

    def shown_s(self, video: fastdecode.VideoReader, index: int, camera: str) -> NDArray[np.float64]:
        """The `timestamps` of the video that holds an episode."""
        if len(video) < _MANY_FRAMES:
            return video.timestamps
        return _TIMESTAMPS.get(file_fingerprint(self.video_path(index, camera)), lambda: video.timestamps)

    def _frames_before(self, camera: str) -> NDArray[np.int64]:
        """For each episode, the rows of the earlier ones in its video."""
        places = (self.listing.numbers.get(f"videos/{camera}/{name}_index") for name in ("chunk", "file"))
        zeros = np.zeros(len(self.lengths), np.int64)
        counted, before = Counter[tuple[int, ...]](), zeros.copy()
        for index, file in enumerate(zip(*(zeros if each is None else each for each in places), strict=True)):
            before[index] = counted[file]
            counted[file] += int(self.lengths[index])
        return before

    def _fields(self, index: int, prefix: str) -> dict[str, int]:
        """The values for a path template, from the listing's columns under `prefix`."""
        numbers = self.listing.numbers
        episode = int(numbers["episode_index"][index])
        chunk = episode // self.info.chunks_size
        defaults = (0, 0) if self.info.shares_files else (chunk, episode)
        fields = {"episode_index": episode, "episode_chunk": chunk}
        for name, default in zip(("chunk_index", "file_index"), defaults, strict=True):
            column = numbers.get(f"{prefix}/{name}")
            fields[name] = default if column is None else int(column[index])
        return fields

    def _place_unlisted_videos(self, camera: str) -> None:
        """Where episodes do not name their video, a new file begins wherever their clock falls back."""
        numbers, prefix, template = self.listing.numbers, f"videos/{camera}", self.info.video
        assert template is not None
        if (
            not self.info.shares_files
            or f"{prefix}/file_index" in numbers
            or "{file_index" not in template.pattern
        ):
            return
        if (starts := numbers.get(f"{prefix}/from_timestamp")) is not None:
            files, known = np.full(len(starts), UNKNOWN), starts != UNKNOWN
            files[known] = np.cumsum(np.diff(starts[known], prepend=-1) <= 0)
        elif (count := len(template.existing(camera))) == len(self.lengths):
            files = np.arange(count)
        elif count > 1:
            files = np.full(len(self.lengths), UNKNOWN)
        else:
            return
        numbers[f"{prefix}/file_index"] = np.where(files < 0, UNKNOWN, files % self.info.chunks_size)
        numbers.setdefault(f"{prefix}/chunk_index", np.maximum(files, 0) // self.info.chunks_size)
