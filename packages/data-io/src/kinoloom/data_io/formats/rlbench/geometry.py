"""Between pixels and the world. Focal lengths keep their sign, which in the simulator is negative."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...episode import Size

_LARGEST_CODE = 2**24 - 1
_FARTHEST_PIXEL = 2**31 - 1


def depth_m(pixels: NDArray[np.uint8], near: float, far: float) -> NDArray[np.float32]:
    """[H, W] along the optical axis, from [H, W, 3] pixels that spell a 24-bit number with red on top."""
    code = pixels[..., 0].astype(np.int32)
    for channel in (1, 2):
        code <<= 8
        code |= pixels[..., channel]
    return (code * ((far - near) / _LARGEST_CODE) + near).astype(np.float32)


def nearest(stored: int, wanted: int) -> NDArray[np.int64]:
    """For each of `wanted` pixels along a side, the stored pixel under its centre."""
    return (2 * np.arange(wanted) + 1) * stored // (2 * wanted)


def unproject(
    depth: NDArray[np.float32],
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    intrinsics: NDArray[Any],
    extrinsics: NDArray[Any],
    out: NDArray[np.float32],
) -> None:
    """Fill [3, H, W] with the world points of a depth picture that holds the given rows and columns."""
    rays = extrinsics[:3, :3] @ np.linalg.inv(intrinsics)
    across = (rays[:, 0, None] * columns).astype(np.float32)
    down = (rays[:, 1, None] * rows + rays[:, 2, None]).astype(np.float32)
    np.add(across[:, None, :], down[:, :, None], out=out)
    out *= depth
    out += extrinsics[:3, 3, None, None].astype(np.float32)


def project(
    points: NDArray[Any], intrinsics: NDArray[Any], extrinsics: NDArray[Any], stored: Size, size: Size
) -> NDArray[np.int64]:
    """[N, 2] pixels (column, row) of [N, 3] world points, each with its own matrices, after a resize.

    They are not clipped to the picture, and a point in the camera's own plane lands very far outside it.
    """
    local = np.linalg.solve(extrinsics[:, :3, :3], (points - extrinsics[:, :3, 3])[..., None])
    scaled = (intrinsics @ local)[..., 0]
    with np.errstate(all="ignore"):
        pixels = scaled[:, :2] / scaled[:, 2:]
        if size != stored:
            pixels = (pixels + 0.5) * np.divide(size, stored)[::-1] - 0.5
    pixels = np.nan_to_num(pixels, nan=_FARTHEST_PIXEL).clip(-_FARTHEST_PIXEL, _FARTHEST_PIXEL)
    return np.asarray(np.rint(pixels), np.int64)
