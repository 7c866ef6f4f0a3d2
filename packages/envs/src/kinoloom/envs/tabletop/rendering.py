"""Draws the tabletop, with smooth edges from each shape's distance field."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .simulator import BASE, BLOCK_HALF_WIDTH, COLOURS, GRIPPER_RADIUS, Points, elbows
from .tasks import TRAY_HALF_WIDTH, TRAYS

TABLE = (38, 40, 48)
ARM = (135, 140, 150)
GRIPPER = (250, 250, 245)

_ARM_RADIUS = 0.05
_OPENING = 0.4
"""The hole in an open gripper, as a share of its radius."""

Field = NDArray[Any]


def render(
    blocks: Points, states: Points, size: int, trays: Points | None = None, held: Sequence[int | None] = ()
) -> NDArray[np.uint8]:
    """One picture for each of [N, 3] states: [N, size, size, 3] uint8 RGB.

    `blocks` is [3, 2] or [N, 3, 2]. Where there are trays, a `held` block shows on top of the gripper.
    """
    centres = (np.arange(size, dtype=np.float32) + 0.5) / size
    x, y = centres[None, None, :], centres[None, :, None]

    def cover(distance: Field) -> Field:
        return (0.5 - distance * size).clip(0.0, 1.0)

    def offsets(points: Points) -> tuple[Field, Field]:
        at = points.astype(np.float32).reshape(-1, 2, 1, 1)
        return x - at[:, 0], y - at[:, 1]

    def link(start: Points, end: Points) -> Field:
        dx, dy = offsets(start)
        ex, ey = (end - start).astype(np.float32).T[:, :, None, None]
        along = np.clip((dx * ex + dy * ey) / (ex * ex + ey * ey), 0.0, 1.0)
        squared: Field = (dx - along * ex) ** 2 + (dy - along * ey) ** 2
        return squared

    def paint(picture: Field, colour: tuple[int, int, int], share: Field) -> Field:
        painted: Field = picture + share * (_planes(colour) - picture)
        return painted

    def square(centre: Points, half_width: float) -> Field:
        return cover(np.maximum(*map(np.abs, offsets(centre))) - half_width)

    picture, trays = _planes(TABLE), np.zeros((0, 2)) if trays is None else trays
    for tray, colour in zip(trays, TRAYS.values(), strict=False):
        picture = paint(picture, colour, square(tray, TRAY_HALF_WIDTH))
    for number, colour in enumerate(COLOURS.values()):
        picture = paint(picture, colour, square(blocks[..., number, :], BLOCK_HALF_WIDTH))

    grippers = states[:, :2]
    joints = elbows(grippers)
    arm = np.sqrt(np.minimum(link(BASE, joints), link(joints, grippers))) - _ARM_RADIUS
    dx, dy = offsets(grippers)
    from_gripper = np.sqrt(dx * dx + dy * dy)
    hole = (GRIPPER_RADIUS * _OPENING * (1 - 2 * states[:, 2])).astype(np.float32)[:, None, None]
    picture = paint(picture, ARM, cover(np.maximum(arm, hole - from_gripper)))
    picture = paint(picture, GRIPPER, cover(np.maximum(from_gripper - GRIPPER_RADIUS, hole - from_gripper)))
    for number, colour in enumerate(COLOURS.values()):
        if len(trays) and number in held:
            lifted = np.array([each == number for each in held])[:, None, None]
            picture = paint(picture, colour, lifted * square(grippers, 0.7 * BLOCK_HALF_WIDTH))
    return np.stack(list((picture + 0.5).astype(np.uint8)), axis=-1)


def _planes(colour: tuple[int, int, int]) -> Field:
    return np.array(colour, np.float32).reshape(3, 1, 1, 1)
