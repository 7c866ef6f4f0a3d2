"""Cameras stored inside the parquet files, as a PNG or JPEG for each row."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Size
from ...errors import DatasetError
from .info import RESTORE


def decode_pictures(
    column: pa.ChunkedArray, steps: NDArray[np.int64], size: Size | None, crop: Crop | None, where: str
) -> NDArray[np.uint8]:
    cells = [column[step].as_py() for step in steps.tolist() or [0]]
    buffers: list[Any] = [cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells]
    if not all(isinstance(buffer, bytes) for buffer in buffers):
        raise DatasetError(f"{where} has rows with no picture embedded; {RESTORE}")
    try:
        frames = fastdecode.decode_images(buffers, None if crop else size, rgb=True, threads=1)
    except fastdecode.DecodeError as error:
        raise DatasetError(f"{where}, steps {steps.tolist()}: {error}") from error
    if crop:
        top, left, height, width = crop
        frames = frames[:, top : top + height, left : left + width]
        if min(crop) < 0 or frames.shape[1:3] != (height, width):
            raise ValueError(f"the crop {crop} leaves the pictures of {where}")
        if size:
            from PIL import Image

            frames = np.stack(
                [np.asarray(Image.fromarray(f).resize(size[::-1], Image.Resampling.BILINEAR)) for f in frames]
            )
    return np.ascontiguousarray(frames[: len(steps)])
