"""Says from pixels alone which block a tabletop video goes to."""

import numpy as np
from numpy.typing import NDArray

from .rendering import ARM, GRIPPER, TABLE
from .simulator import BLOCK_HALF_WIDTH, COLOURS, GRIPPER_RADIUS, Points

_PALETTE = np.array([*COLOURS.values(), GRIPPER, ARM, TABLE], np.float32)
_TOUCHING = BLOCK_HALF_WIDTH + GRIPPER_RADIUS / 2
"""Less than half the spacing of the blocks, so at most one can be touched."""


def named_block(instruction: str) -> str | None:
    return next((word for word in instruction.lower().split() if word in COLOURS), None)


def reached_block(video: NDArray[np.uint8]) -> str | None:
    """The colour of the block under the gripper at the end of [N, H, W, 3] frames, or None.

    Blocks are found in the first frame and the gripper in the last. A gripper that has faded, split
    in two or stopped beside a block reaches nothing.
    """
    gripper = _pixels_of(video[-1], len(COLOURS))
    if len(gripper) < 0.25 * np.pi * GRIPPER_RADIUS**2 * video[-1, ..., 0].size:
        return None
    for number, colour in enumerate(COLOURS):
        block = _pixels_of(video[0], number)
        if len(block):
            distances = np.linalg.norm(gripper - np.median(block, axis=0), axis=1)
            if np.mean(distances <= _TOUCHING) >= 0.75:
                return colour
    return None


def _pixels_of(frame: NDArray[np.uint8], entry: int) -> Points:
    """The positions, as fractions of the picture, of the pixels nearest to one colour of the palette."""
    nearest = np.square(frame[..., None, :] - _PALETTE).sum(-1).argmin(-1)
    positions: Points = (np.argwhere(nearest == entry) + 0.5) / frame.shape[:2]
    return positions
