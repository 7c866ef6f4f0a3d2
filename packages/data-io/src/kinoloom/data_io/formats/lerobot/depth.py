"""Depth maps as TIFF or PNG files in the tables, or as 12-bit codes in a video."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ...errors import DatasetError
from ...storage import open_for_library
from ...storage.reading import RESTORE

_TOP_CODE = 4095


def from_files(files: Sequence[bytes], where: str) -> NDArray[Any]:
    """The maps in the unit and the dtype that they are stored in."""
    try:
        pictures = (Image.open(io.BytesIO(file), formats=("TIFF", "PNG")) for file in files)
        depth = np.stack([np.asarray(ImageOps.exif_transpose(picture)) for picture in pictures])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DatasetError(f"{where} cannot be decoded ({error}); {RESTORE}") from None
    return depth if depth.ndim == 3 else depth[..., 0]


def from_video(path: str, times_s: Sequence[float], details: Mapping[str, Any]) -> NDArray[np.float32]:
    """The frames shown at these times. fastdecode gives eight bits, so this goes through PyAV."""
    try:
        codes = _codes(path, times_s) / _TOP_CODE
        low, high = float(details["depth_min"]), float(details.get("depth_max", 10))
        shift = float(details.get("shift", 3.5))
    except (av.FFmpegError, TypeError, ValueError) as error:
        raise DatasetError(f"{path} cannot be decoded as depth ({error}); {RESTORE}") from None
    if details.get("use_log", True):
        metres = (low + shift) * ((high + shift) / (low + shift)) ** codes - shift
    else:
        metres = low + (high - low) * codes
    return np.asarray(metres, np.float32)


def _codes(path: str, times_s: Sequence[float]) -> NDArray[Any]:
    found, wanted = {}, sorted(set(times_s), reverse=True)
    with open_for_library(path) as source, av.open(source, "r", format="mp4") as container:
        stream = container.streams.video[0]
        tick_s, first = float(stream.time_base or 1), stream.start_time or 0
        container.seek(first + round(wanted[-1] / tick_s), stream=stream)
        for frame in container.decode(stream):
            if abs(((frame.pts or 0) - first) * tick_s - wanted[-1]) < tick_s / 2:
                found[wanted.pop()] = frame.to_ndarray(format="gray12le")
            if not wanted:
                return np.stack([found[time_s] for time_s in times_s])
    raise ValueError(f"it has no frame at {wanted[-1]:.3f} s")
