"""From stored pictures, encoded or raw, to the frames that `Episode.frames` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

from .episode import Crop, Size
from .errors import DatasetError


def decode_frames(
    buffers: Sequence[Any], size: Size | None, crop: Crop | None, where: str
) -> NDArray[np.uint8]:
    """One or more JPEG or PNG pictures as [N, H, W, 3] RGB, cropped and then resized."""
    try:
        frames = fastdecode.decode_images(buffers, None if crop else size, rgb=True, threads=1)
    except fastdecode.DecodeError as error:
        raise DatasetError(f"{where}: {error}") from error
    return fit_frames(frames, size, crop) if crop else frames


def fit_frames(frames: NDArray[np.uint8], size: Size | None, crop: Crop | None) -> NDArray[np.uint8]:
    """[N, H, W, 3] frames, cropped and then resized."""
    if crop:
        top, left, height, width = crop
        frames = frames[:, top : top + height, left : left + width]
        if min(crop) < 0 or frames.shape[1:3] != (height, width):
            raise ValueError(f"the crop {crop} leaves the pictures")
    if size and tuple(size) != frames.shape[1:3]:
        from PIL import Image

        resized = [
            np.asarray(Image.fromarray(f).resize(size[::-1], Image.Resampling.BILINEAR)) for f in frames
        ]
        return np.array(resized, np.uint8).reshape(len(frames), *size, 3)
    return np.ascontiguousarray(frames)
