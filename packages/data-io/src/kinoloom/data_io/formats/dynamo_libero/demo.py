"""The files of one demo. Each may have either of the spellings that DynaMo uses."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Size
from ...errors import DatasetError
from ...media.pictures import fit_frames
from ...storage import open_binary, open_video
from ...storage.lfs import refuse_lfs_pointer
from ...storage.reading import RESTORE
from ..common.unpickling import StoredArray, load_pth

CAMERAS = ("agentview_image", "robot0_eye_in_hand_image")
STATE_COLUMNS = ("robot0_joint_pos", "robot0_eef", "robot0_gripper_pos", "object_states")
COLUMNS = (*STATE_COLUMNS, "actions")

_OTHER_SPELLINGS = {"robot0_gripper_pos": ("robot0_gripper_qpos",)}


def read_column(folder: Path, name: str, length: int | None = None) -> NDArray[Any]:
    """One column of a demo, [T, D], which must have `length` rows."""
    for spelling in (name, *_OTHER_SPELLINGS.get(name, ())):
        path = f"{folder}/{spelling}.npy"
        try:
            with open_binary(path, buffering=0) as file:
                values = _parse_npy(file.read(), path)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}") from None
        if length is not None and len(values) != length:
            raise _uneven(path, len(values), length)
        return values
    raise DatasetError(f"{folder}/{name}.npy is missing; {RESTORE}")


def _parse_npy(data: bytes, path: str) -> NDArray[Any]:
    """Unlike `np.load`, this trusts no header's size, and parses a repeated header once."""
    length_end = 10 if data[6:7] == b"\x01" else 12  # Version 1 gives the header's length in two bytes.
    start = length_end + int.from_bytes(data[8:length_end], "little")
    try:
        shape, fortran, dtype = _parse_header(data[:start])
    except (ValueError, SyntaxError, TokenError, TypeError, RecursionError):
        refuse_lfs_pointer(path)
        raise DatasetError(f"{path} is cut off or no .npy file; {RESTORE}") from None
    if dtype.kind not in "biuf" or len(shape) != 2 or min(shape) < 0:
        raise DatasetError(
            f"{path} holds {dtype} {list(shape)}, not a row of numbers for each step; {RESTORE}"
        )
    if not shape[0]:
        raise DatasetError(f"{path} has no rows, so the demo is empty; remove its folder")
    if len(data) - start < math.prod(shape) * dtype.itemsize:
        raise DatasetError(f"{path} is cut off; {RESTORE}")
    stored: NDArray[Any] = np.ndarray(shape, dtype, data, start, order="F" if fortran else "C")
    return stored.astype(dtype.newbyteorder("="), order="C")


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(header)
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def picture_file(folder: Path, camera: str) -> Path:
    """The file of a camera: the lossless one, where there are both."""
    for suffix in (".pth", ".mp4"):
        if (path := folder / f"{camera}{suffix}").exists():
            return path
    raise DatasetError(f"{folder} has neither {camera}.pth nor {camera}.mp4; {RESTORE}")


def frame_size(path: Path, length: int) -> Size:
    if path.suffix == ".mp4":
        with _video(path, length) as video:
            return video.height, video.width
    _, height, width, _ = _tensor(path, length).shape
    return height, width


def read_frames(
    path: Path, length: int, steps: NDArray[np.int64], size: Size | None = None, crop: Crop | None = None
) -> NDArray[np.uint8]:
    """The frames of these steps, [N, H, W, 3]. No others are read."""
    if path.suffix == ".mp4":
        with _video(path, length) as video:
            return video.frames(steps, size, crop=crop)
    tensor = _tensor(path, length)
    frames = np.empty((len(steps), *tensor.shape[1:]), np.uint8)
    # Where time is not the outermost axis in the file, every frame is spread over all of it.
    stored = tensor if tensor.strides[0] == max(tensor.strides) else np.asarray(tensor)
    for frame, step in zip(frames, steps.tolist(), strict=True):
        values = np.asarray(stored[step])
        frame[...] = values if values.dtype == np.uint8 else np.rint(np.nan_to_num(values).clip(0, 255))
    return fit_frames(frames, size, crop)


def _tensor(path: Path, length: int) -> StoredArray:
    tensor = load_pth(path)
    if (
        not isinstance(tensor, StoredArray)
        or len(tensor.shape) != 4
        or tensor.shape[3] != 3
        or 0 in tensor.shape[1:]
    ):
        held = f"shape {list(tensor.shape)}" if isinstance(tensor, StoredArray) else "no tensor"
        raise DatasetError(f"{path} holds {held}; save the frames as one tensor [T, H, W, 3] from 0 to 255")
    if len(tensor) != length:
        raise _uneven(path, len(tensor), length)
    return tensor


@contextmanager
def _video(path: Path, length: int) -> Iterator[fastdecode.VideoReader]:
    try:
        video = open_video(path)
        if len(video) != length:
            raise _uneven(path, len(video), length)
        yield video
    except OSError as error:
        raise DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}") from None
    except fastdecode.DecodeError as error:
        raise DatasetError(str(error)) from error


def _uneven(path: str | Path, found: int, length: int) -> DatasetError:
    return DatasetError(f"{path} has {found} steps, but {COLUMNS[0]}.npy beside it has {length}; {RESTORE}")
