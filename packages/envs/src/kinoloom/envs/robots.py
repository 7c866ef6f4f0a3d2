"""What is known of the robots that our simulators record."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from . import tabletop


@dataclass(frozen=True)
class Judge:
    """Judges from pixels: a video follows its instruction if both functions name the same target."""

    named: Callable[[str], str | None]
    """The target that an instruction names, if any."""
    reached: Callable[[NDArray[np.uint8]], str | None]
    """The target that a video of [N, H, W, 3] ends on, if any."""
    noun: str
    """What a target is, such as "block"."""


@dataclass(frozen=True)
class SimulatedRobot:
    environment: str
    """The gymnasium id in which a policy for this robot acts."""
    judge: Judge | None = None


SIMULATED_ROBOTS: dict[str | None, SimulatedRobot] = {
    tabletop.ROBOT: SimulatedRobot(
        "kinoloom/TabletopReach-v0", Judge(tabletop.named_block, tabletop.reached_block, "block")
    ),
    f"{tabletop.ROBOT}_place": SimulatedRobot("kinoloom/TabletopPlace-v0"),
}
"""The simulated robots, by the `robot` of a dataset."""
