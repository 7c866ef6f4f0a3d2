"""For formats that store bare arrays: which are pictures, depth or state, and how to show them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError

Role = Literal["camera", "depth", "column"]

_PICTURE = re.compile(r"image|img|rgb|cam|pixel|view|frame|video|colou?r", re.IGNORECASE)
_NO_PICTURE = re.compile(r"point|cloud|xyz|flow|normal|feature|embed|intrinsic|extrinsic", re.IGNORECASE)
_SECONDARY = re.compile(r"wrist|hand|gripper|depth|mask|seg|goal", re.IGNORECASE)
_NO_STATE = re.compile(r"embed|language|instruction|time|demo_(start|end)|intrinsic|extrinsic", re.IGNORECASE)
_STATE_WIDTH = 64


def natural(name: str) -> str:
    """A sort key that puts "demo_2" before "demo_10"."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def names_by_role(roles: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
    """The cameras, depth cameras and columns. Views of the whole scene lead, as the first is the default."""
    cameras, depths, columns = ([name for name in roles if roles[name] == role] for role in get_args(Role))
    cameras.sort(key=lambda name: (bool(_SECONDARY.search(name)), natural(name)))
    return tuple(cameras), tuple(depths), tuple(columns)


def role_of(name: str, dtype: np.dtype[Any], shape: Sequence[int]) -> Role:
    """What an array is, given the shape of one of its steps."""
    if "depth" in name.lower() and dtype.itemsize > 1 and len([n for n in shape if n != 1]) == 2:
        return "depth"
    named = _PICTURE.search(name) and not _NO_PICTURE.search(name)
    if len(shape) == 3 and {shape[0], shape[2]} & {1, 3, 4} and shape[1] > 4:
        is_picture = dtype == np.uint8 or (named and dtype.kind in "fiu" and sorted(shape)[1] > 4)
    else:
        is_picture = len(shape) == 2 and min(shape) > 4 and dtype == np.uint8 and named
    return "camera" if is_picture else "column"


def state_of(shapes: Mapping[str, Sequence[int]], *usual: Sequence[str]) -> tuple[str, ...]:
    """The first of the usual choices that is there in full, or else every short vector."""
    for names in usual:
        if all(name in shapes for name in names):
            return tuple(names)
    short = [name for name, shape in shapes.items() if len(shape) < 2 and 0 < np.prod(shape) <= _STATE_WIDTH]
    return tuple(name for name in short if not _NO_STATE.search(name))


def read_rgb(
    read: Callable[[NDArray[np.int64]], NDArray[Any]], steps: NDArray[np.int64], length: int, where: str
) -> NDArray[np.uint8]:
    """Steps of an episode's raw pictures as [N, H, W, 3], whatever their channels, axes and range."""
    pixels = read(steps)
    if pixels.dtype.kind == "f" and pixels.size:
        low, high = pixels.min(), pixels.max()
        if not np.isfinite([low, high]).all():
            raise DatasetError(f"{where} has pixels that are NaN or infinite; leave the episode out")
        if high < 2:  # Perhaps only a dark moment, so the rest of the episode has a say.
            others = read(np.unique([0, length // 2, length - 1]))
            if not others.max() >= 2:
                pixels = (pixels + 1) * 127.5 if min(low, others.min()) < -0.1 else pixels * np.float32(255)
        pixels = np.rint(pixels)
    elif pixels.dtype == np.uint16:
        pixels = pixels >> 8
    if pixels.dtype != np.uint8:
        pixels = pixels.clip(0, 255).astype(np.uint8)
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.ndim != 4 or not {pixels.shape[1], pixels.shape[3]} & {1, 3, 4}:
        raise DatasetError(f"{where} has the shape {pixels.shape[1:]}, which is no picture; export it again")
    if pixels.shape[3] not in (1, 3, 4):
        pixels = pixels.transpose(0, 2, 3, 1)
    return pixels.repeat(3, axis=3) if pixels.shape[3] == 1 else pixels[..., :3]


def to_metres(depth: NDArray[Any]) -> NDArray[np.float32]:
    """Depth as [N, H, W] metres. No format stores the unit: integers are millimetres, as from a camera."""
    values = depth.reshape(len(depth), *(n for n in depth.shape[1:] if n != 1)).astype(np.float32)
    return values if depth.dtype.kind == "f" else values / np.float32(1000)
