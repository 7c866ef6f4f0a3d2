"""Numbered data and video files that each take whole episodes until they reach a size."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...encoding import VideoEncoder

CHUNKS_SIZE = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"

_ROW_GROUP_BYTES = 4 << 20
"""Reading one episode decodes its whole row group, while many small groups slow a full scan."""


def _position(number: int) -> dict[str, int]:
    return {"chunk_index": number // CHUNKS_SIZE, "file_index": number % CHUNKS_SIZE}


def _make_room(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class RollingTable:
    def __init__(self, root: Path, limit_mb: float) -> None:
        self.files: list[Path] = []
        self._root, self._limit = root, limit_mb * 2**20
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.Table] = []
        self._file_bytes = self._pending_bytes = 0

    def append(self, columns: dict[str, NDArray[Any]]) -> dict[str, int]:
        table = pa.table({name: _to_arrow(values) for name, values in columns.items()})
        size = sum(values.nbytes for values in columns.values())
        if self._file_bytes + size > self._limit:
            self.close()
        if self._writer is None:
            self.files.append(_make_room(self._root / DATA_PATH.format(**_position(len(self.files)))))
            self._writer, self._file_bytes = pq.ParquetWriter(self.files[-1], table.schema), 0
        self._pending.append(table.select(self._writer.schema.names))
        self._file_bytes += size
        self._pending_bytes += size
        if self._pending_bytes >= _ROW_GROUP_BYTES:
            self._flush()
        return _position(len(self.files) - 1)

    def close(self) -> None:
        if self._writer is not None:
            self._flush()
            self._writer.close()
            self._writer = None

    def _flush(self) -> None:
        if self._writer is not None and self._pending:
            self._writer.write_table(pa.concat_tables(self._pending).combine_chunks())
        self._pending, self._pending_bytes = [], 0


class RollingVideo:
    def __init__(self, root: Path, camera: str, fps: float, limit_mb: float) -> None:
        self._root, self._camera, self._fps, self._limit = root, camera, fps, limit_mb * 2**20
        self._encoder: VideoEncoder | None = None
        self._number = -1

    def append(self, frames: NDArray[np.uint8]) -> dict[str, float]:
        if self._encoder is None or self._encoder.bytes >= self._limit:
            self.close()
            self._number += 1
            path = self._root / VIDEO_PATH.format(video_key=self._camera, **_position(self._number))
            self._encoder = VideoEncoder(_make_room(path), frames.shape[1], frames.shape[2], self._fps)
            self.pixel_format = self._encoder.pixel_format
        start = self._encoder.frames
        self._encoder.append(frames)
        span = {"from_timestamp": start / self._fps, "to_timestamp": self._encoder.frames / self._fps}
        return {**_position(self._number), **span}

    def close(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder is not None:
            encoder.close()


def _to_arrow(values: NDArray[Any]) -> pa.Array:
    """LeRobot stores shape [1] as a scalar, [n] as a fixed-size list, and higher ranks as nested lists."""
    array = pa.array(values.flatten())  # A copy: the rows wait for their group while the caller moves on.
    if values.ndim == 2 and values.shape[1] > 1:
        return pa.FixedSizeListArray.from_arrays(array, values.shape[1])
    if values.ndim > 2:
        for width in reversed(values.shape[1:]):
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, width, dtype=np.int32), array)
    return array
