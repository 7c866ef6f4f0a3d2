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
_UNIT_RANGE = 2
"""Float pixels that stay below this span 0..1 or -1..1, and others 0..255."""
_OVERSHOOT = 1.25
_DIGITS = re.compile("[0-9]+")
_CENTRED = 2e-4
"""How near to 0 rounding leaves the mean of a centred picture, as a share of its largest value."""


def natural(name: str) -> str:
    """A sort key that puts "demo_2" before "demo_10"."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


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


def read_rgb(
    read: Callable[[NDArray[np.int64]], NDArray[Any]],
    steps: NDArray[np.int64],
    length: int,
    where: str,
    *,
    any_colours: bool = False,
) -> NDArray[np.uint8]:
    """Steps of an episode's raw pictures as [N, H, W, 3], whatever their channels, axes and range.

    Pictures whose colours cannot be restored are refused, unless `any_colours` will do.
    """
    pixels = _channels_last(read(steps), where)
    if pixels.dtype.kind == "f" and pixels.size:
        low, high = pixels.min(), pixels.max()
        if not np.isfinite([low, high]).all():
            raise DatasetError(f"{where} has pixels that are NaN or infinite; leave the episode out")
        if high < _UNIT_RANGE or low < 0:  # A dark moment tells little, so the rest of the episode has a say.
            others = _channels_last(read(np.unique([0, length // 2, length - 1])), where)
            low, high = min(low, others.min()), max(high, others.max())
            if low < 0 and not any_colours and (low < -max(_OVERSHOOT, high / 4) or _are_centred(others)):
                raise DatasetError(
                    f"{where} is normalized by a mean that is not stored, so its colours cannot be restored; "
                    "record it as bytes (normalize=False in Isaac Lab), or leave it out with `cameras`"
                )
            if high < _UNIT_RANGE:
                pixels = (pixels + 1) * 127.5 if low < -0.1 else pixels * np.float32(255)
        pixels = np.rint(pixels)
    elif pixels.dtype == np.uint16:
        pixels = pixels >> 8
    if pixels.dtype != np.uint8:
        pixels = pixels.clip(0, 255).astype(np.uint8)
    return pixels.repeat(3, axis=3) if pixels.shape[3] == 1 else pixels[..., :3]


def _channels_last(stored: NDArray[Any], where: str) -> NDArray[Any]:
    pixels = stored[..., None] if stored.ndim == 3 else stored
    if pixels.dtype.kind not in "biuf" or pixels.ndim != 4 or not {*pixels.shape[1::2]} & {1, 3, 4}:
        raise DatasetError(f"{where} has the shape {pixels.shape[1:]}, which is no picture; export it again")
    return pixels if pixels.shape[3] in (1, 3, 4) else pixels.transpose(0, 2, 3, 1)


def _are_centred(pixels: NDArray[Any]) -> bool:
    """Whether each picture has had its own mean taken away."""
    means = pixels[..., :3].mean(axis=(1, 2, 3), dtype=np.float64)
    return bool(np.abs(means).max() <= _CENTRED * np.abs(pixels[..., :3]).max())
