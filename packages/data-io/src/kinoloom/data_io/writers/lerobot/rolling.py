"""Numbered data and video files that each take whole episodes until they reach a size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...episode import Size
from ...media.encoding import Encoding, VideoEncoder

if TYPE_CHECKING:
    from ...media.remuxing import Cut, VideoCopier, VideoSource

CHUNKS_SIZE = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
OWN_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
DATA_FILE_MB, VIDEO_FILE_MB = 100, 200


def position(number: int) -> dict[str, int]:
    return {"chunk_index": number // CHUNKS_SIZE, "file_index": number % CHUNKS_SIZE}


def prepare_path(root: Path, template: str, number: int, camera: str = "") -> Path:
    path = root / template.format(video_key=camera, **position(number))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class RollingTable:
    def __init__(self, root: Path, template: str) -> None:
        self._root, self._template = root, template
        self._writer: pq.ParquetWriter | None = None
        self._number = -1

    def append(self, columns: Mapping[str, pa.Array], number: int) -> None:
        """Add a row group to file `number`, which closes the one before."""
        table = pa.table(columns)
        if self._writer is None or number != self._number:
            self.close()
            path = prepare_path(self._root, self._template, number)
            # Trying a dictionary on measured values takes most of the time, and saves nothing.
            repeating = [name for name in OWN_COLUMNS if name != "index"]
            self._writer = pq.ParquetWriter(path, table.schema, use_dictionary=repeating)
            self._number = number
        self._writer.write_table(table.select(self._writer.schema.names))

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


@dataclass(frozen=True)
class VideoPosition:
    """Where an episode's frames lie among the files of one camera, and how they are stored."""

    file: int
    first_frame: int
    size: Size
    codec: str
    pixel_format: str


class RollingVideo:
    """Only the last file ever grows: LeRobot's `resume` writes over the one after the last episode's."""

    def __init__(
        self,
        path_of: Callable[[int], Path],
        size: Size,
        fps: float,
        encoding: Encoding,
        limit_mb: float,
        threads: int = 0,
    ) -> None:
        self._path_of, self._size, self._fps, self._encoding = path_of, size, fps, encoding
        self._limit, self._threads = limit_mb * 2**20, threads
        self._open: VideoEncoder | VideoCopier | None = None
        self._file = -1

    def encode(self, frames: Iterable[NDArray[np.uint8]]) -> VideoPosition:
        if not isinstance(encoder := self._open, VideoEncoder) or encoder.bytes >= self._limit:
            encoder = VideoEncoder(self._next_path(), self._size, self._fps, self._encoding, self._threads)
            self._open = encoder
        start = self._position(encoder.frames)
        encoder.append(frames)
        return start

    def can_copy(self, source: VideoSource, cut: Cut) -> bool:
        ours = self._size, self._encoding.codec, self._encoding.pixel_format
        return (source.size, source.codec, source.pixel_format) == ours and cut.delay <= self._encoding.delay

    def copy(self, source: VideoSource, cut: Cut) -> VideoPosition:
        from ...media.remuxing import VideoCopier  # It imports PyAV, which is slow to load.

        copier = self._open
        if (
            not isinstance(copier, VideoCopier)
            or copier.bytes >= self._limit
            or copier.signature != source.signature
        ):
            self._open = copier = VideoCopier(self._next_path(), source, self._fps, self._encoding.delay)
        start = self._position(copier.frames)
        copier.append(source, cut)
        return start

    def close(self) -> None:
        file, self._open = self._open, None
        if file is not None:
            file.close()

    def _next_path(self) -> Path:
        self.close()
        self._file += 1
        return self._path_of(self._file)

    def _position(self, frame: int) -> VideoPosition:
        return VideoPosition(self._file, frame, self._size, self._encoding.codec, self._encoding.pixel_format)


def to_column(values: NDArray[Any]) -> pa.Array:
    """LeRobot stores shape [1] as a scalar, [n] as a fixed-size list, and higher ranks as nested lists."""
    if values.ndim > 2:
        return to_lists(values)
    array = pa.array(values.ravel())
    return pa.FixedSizeListArray.from_arrays(array, values.shape[1]) if len(array) > len(values) else array


def to_lists(values: NDArray[Any]) -> pa.Array:
    array = pa.array(values.ravel())
    for width in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, width, dtype=np.int32), array)
    return array
