"""Cameras stored inside the parquet files: for each row a PNG or JPEG, the path of one, or a plain array."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...episode import Crop, Size
from ...errors import DatasetError
from ...media.pictures import decode_frames, fit_frames
from ...storage.reading import RESTORE, inside
from ..common.arrays import read_rgb
from .info import Info
from .parquet import to_array


def decode_pictures(
    column: pa.ChunkedArray,
    steps: NDArray[np.int64],
    size: Size | None,
    crop: Crop | None,
    info: Info,
    camera: str,
    where: str,
) -> NDArray[np.uint8]:
    chosen = steps if steps.size else np.array([0])
    if not holds_arrays(column):
        buffers = stored_files(column, chosen, info, where)
        return decode_frames(buffers, size, crop, f"{where}, steps {steps.tolist()}")[: len(steps)]

    def read(rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        pixels = np.concatenate([to_array(column.slice(row, 1), where) for row in rows.tolist()])
        shape = info.shapes.get(camera, ())
        return pixels.reshape(-1, *shape) if pixels.shape[1:] == (np.prod(shape),) else pixels

    return fit_frames(read_rgb(read, chosen, len(column), where), size, crop)[: len(steps)]


def holds_arrays(column: pa.ChunkedArray) -> bool:
    return isinstance(column.type, pa.BaseExtensionType) or "list" in str(column.type).partition("<")[0]


def stored_files(column: pa.ChunkedArray, steps: NDArray[np.int64], info: Info, where: str) -> list[bytes]:
    files = []
    for step in steps.tolist():
        if isinstance(cell := _cell(column, step), str):
            path = _path_of(cell, info, where)
            try:
                cell = path.read_bytes()
            except OSError as error:
                raise DatasetError(f"{where} needs {path} ({error.strerror}); {RESTORE}") from None
        if not isinstance(cell, bytes):
            raise DatasetError(f"{where} has rows with no picture embedded; {RESTORE}")
        files.append(cell)
    return files


def named_files(column: pa.ChunkedArray, info: Info, where: str) -> list[Path]:
    """The files that a column names, if its first row names one."""
    if not len(column) or not isinstance(_cell(column, 0), str):
        return []
    cells = (_cell(column, step) for step in range(len(column)))
    return [_path_of(cell, info, where) for cell in cells if isinstance(cell, str)]


def _cell(column: pa.ChunkedArray, step: int) -> object:
    cell = column[step].as_py()
    return (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell


def _path_of(name: str, info: Info, where: str) -> Path:
    return info.data.root / inside(name, where, allow_outside=info.data.allow_outside)
