"""Between pixels and the world. Focal lengths keep their sign, which in the simulator is negative."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...episode import Size

_LARGEST_CODE = 2**24 - 1
_FARTHEST_PIXEL = 2**31 - 1
_OFF_CENTRE = 1.25
"""A real camera's principal point is nearer than this factor to the middle of its picture."""


def depth_m(pixels: NDArray[np.uint8], near: float, far: float) -> NDArray[np.float32]:
    """[H, W] along the optical axis, from [H, W, 3] pixels that spell a 24-bit number with red on top.

    The number 0 is a real camera's missing reading, and stays 0.
    """
    code = pixels[..., 0].astype(np.int32)
    for channel in (1, 2):
        code <<= 8
        code |= pixels[..., channel]
    depth = (code * ((far - near) / _LARGEST_CODE) + near).astype(np.float32)
    if not code.all():
        depth[code == 0] = 0
    return depth


def fitted(intrinsics: NDArray[np.float64], stored: Size) -> NDArray[np.float64] | None:
    """[N, 3, 3] matrices for pictures of the stored size, which may have been resized since the recording.

    A renderer's principal point is the middle of its picture, and so tells that size. A real camera's is only
    near the middle: the result is None where that shows a resize, but not by how much.
    """
    if not len(intrinsics):
        return intrinsics
    recorded, sides = 2 * intrinsics[0, :2, 2], np.array(stored[::-1])
    if (np.abs(recorded - sides) <= 1).all() or not (recorded > 0).all():
        return intrinsics
    scales = sides / recorded
    if intrinsics[0, 0, 0] > 0:  # Not RLBench's own renderer.
        if scales.max() > 1 / _OFF_CENTRE and scales.min() < _OFF_CENTRE:
            return intrinsics
        if (recorded % 1).any():
            return None
    resize = np.diag([*scales, 1.0])
    resize[:2, 2] = (scales - 1) / 2  # Pixels are counted from the centre of the first.
    return np.asarray(resize @ intrinsics)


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
    """Fill [3, H, W] with the world points of a depth picture that holds the given rows and columns.

    A missing reading gives NaN, since its point would lie in the camera.
    """
    rays = extrinsics[:3, :3] @ np.linalg.inv(intrinsics)
    across = (rays[:, 0, None] * columns).astype(np.float32)
    down = (rays[:, 1, None] * rows + rays[:, 2, None]).astype(np.float32)
    np.add(across[:, None, :], down[:, :, None], out=out)
    out *= depth if depth.all() else np.where(depth == 0, np.nan, depth)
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
