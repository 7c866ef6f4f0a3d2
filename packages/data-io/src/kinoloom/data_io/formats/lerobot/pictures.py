"""Cameras stored inside the parquet files, as a PNG or JPEG for each row."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...episode import Crop, Size
from ...errors import DatasetError
from ...files import RESTORE
from ...pictures import decode_frames


def decode_pictures(
    column: pa.ChunkedArray, steps: NDArray[np.int64], size: Size | None, crop: Crop | None, where: str
) -> NDArray[np.uint8]:
    cells = [column[step].as_py() for step in steps.tolist() or [0]]
    buffers: list[Any] = [cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells]
    if not all(isinstance(buffer, bytes) for buffer in buffers):
        raise DatasetError(f"{where} has rows with no picture embedded; {RESTORE}")
    return decode_frames(buffers, size, crop, f"{where}, steps {steps.tolist()}")[: len(steps)]
