"""Numbered data and video files that each take whole episodes until they reach a size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...episode import Size
from ...media.encoding import Quality, VideoEncoder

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
    def __init__(
        self,
        path_of: Callable[[int], Path],
        fps: float,
        limit_mb: float,
        threads: int = 0,
        quality: Quality = "auto",
    ) -> None:
        self._path_of, self._fps, self._limit, self._threads = path_of, fps, limit_mb * 2**20, threads
        self._quality, self._file_numbers = quality, count()
        # One of each stays open, so that episodes which alternate between the two still share files.
        self._encoder: VideoEncoder | None = None
        self._copier: VideoCopier | None = None
        self._encoder_file = self._copier_file = 0

    def encode(self, frames: Iterable[NDArray[np.uint8]], size: Size) -> VideoPosition:
        if self._encoder is None or self._encoder.bytes >= self._limit:
            self._close_encoder()
            self._encoder_file = next(self._file_numbers)
            self._encoder = VideoEncoder(
                self._path_of(self._encoder_file),
                *size,
                self._fps,
                quality=self._quality,
                threads=self._threads,
            )
        encoder = self._encoder
        start = VideoPosition(self._encoder_file, encoder.frames, size, encoder.codec, encoder.pixel_format)
        encoder.append(frames)
        return start

    def copy(self, source: VideoSource, cut: Cut) -> VideoPosition:
        from ...media.remuxing import VideoCopier  # It imports PyAV, which is slow to load.

        if self._copier is None or self._copier.bytes >= self._limit or not self._copier.takes(source, cut):
            self._close_copier()
            self._copier_file = next(self._file_numbers)
            self._copier = VideoCopier(self._path_of(self._copier_file), source, cut, self._fps)
        first = self._copier.frames + cut.lead
        self._copier.append(source, cut)
        return VideoPosition(self._copier_file, first, source.size, source.codec, source.pixel_format)

    def close(self) -> None:
        try:
            self._close_encoder()
        finally:
            self._close_copier()

    def _close_encoder(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder is not None:
            encoder.close()

    def _close_copier(self) -> None:
        copier, self._copier = self._copier, None
        if copier is not None:
            copier.close()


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
