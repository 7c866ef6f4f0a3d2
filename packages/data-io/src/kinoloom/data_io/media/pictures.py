"""From stored pictures, encoded or raw, to the frames that `Episode.frames` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ..episode import Crop, Size
from ..errors import DatasetError


def decode_frames(
    buffers: Sequence[Any], size: Size | None, crop: Crop | None, where: str
) -> NDArray[np.uint8]:
    """One or more JPEG or PNG pictures as [N, H, W, 3] RGB, cropped and then resized."""
    try:
        return fastdecode.decode_images(buffers, size, crop=crop, rgb=True, threads=1)
    except fastdecode.DecodeError as error:
        raise DatasetError(f"{where}: {error}") from error


def fit_frames(frames: NDArray[np.uint8], size: Size | None, crop: Crop | None) -> NDArray[np.uint8]:
    """[N, H, W, 3] frames, cropped and then resized."""
    if crop or (size and tuple(size) != frames.shape[1:3]):
        return fastdecode.resize_images(frames, size, crop=crop, threads=1)
    return np.ascontiguousarray(frames)
