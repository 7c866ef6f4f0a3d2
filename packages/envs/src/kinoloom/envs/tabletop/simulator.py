"""A planar two-link arm over a table with coloured blocks, seen from above.

Positions are (x, y) as fractions of the picture: x runs right and y runs down.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]

FPS = 10
STEPS = 17
COLOURS = {"red": (225, 45, 40), "green": (40, 190, 70), "blue": (50, 95, 240)}
BLOCK_HALF_WIDTH = 0.075
GRIPPER_RADIUS = 0.085
BASE = np.array([0.5, 1.12])
LINK_LENGTH = 0.56
MAX_MOVE = 0.09
"""The furthest that the gripper travels in one step."""

_BLOCK_AREA = ((0.12, 0.12), (0.88, 0.56))
_START_AREA = ((0.3, 0.78), (0.7, 0.86))
_BLOCK_SPACING = 0.28
_TRAVEL_STEPS = 10


@dataclass
class Tabletop:
    """State and action are both (x, y, grip): where the gripper is, or should go, and 1 for closed.

    The task is to reach the named block and close the gripper on it.
    """

    blocks: Points
    """[len(COLOURS), 2], in the order of `COLOURS`."""
    target: int
    state: Points
    trays: Points = field(default_factory=lambda: np.zeros((0, 2)))
    held: int | None = None
    """The block that the gripper closed on, and carries."""

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        while True:
            blocks = rng.uniform(*_BLOCK_AREA, size=(len(COLOURS), 2))
            gaps = np.linalg.norm(blocks[:, None] - blocks, axis=-1)[np.triu_indices(len(blocks), 1)]
            if gaps.min() >= _BLOCK_SPACING:
                return cls(blocks, int(rng.integers(len(blocks))), np.append(rng.uniform(*_START_AREA), 0.0))

    @property
    def instruction(self) -> str:
        return f"reach the {list(COLOURS)[self.target]} block"

    def step(self, action: Points) -> None:
        move = np.clip(action[:2], 0.0, 1.0) - self.state[:2]
        move *= MAX_MOVE / max(float(np.hypot(*move)), MAX_MOVE)
        was_open, self.state = not self.state[2], np.append(self.state[:2] + move, float(action[2] > 0.5))
        if self.held is not None:
            self.blocks = self.blocks + move * (np.arange(len(COLOURS)) == self.held)[:, None]
        if not self.state[2]:
            self.held = None
        elif was_open:
            distances = np.linalg.norm(self.blocks - self.state[:2], axis=1)
            self.held = int(distances.argmin()) if distances.min() <= BLOCK_HALF_WIDTH else None

    def outcome(self) -> bool | None:
        """Whether the task is done right, or None while that is open."""
        return None if self.held is None else self.held == self.target

    def expert_action(self, step: int) -> Points:
        """Go straight to the named block at an even pace, then close the gripper on it."""
        position, goal = self.state[:2], self.blocks[self.target]
        return np.append(
            position + (goal - position) / max(_TRAVEL_STEPS - step, 1), float(step >= _TRAVEL_STEPS)
        )

    def disturbed(self, action: Points, rng: np.random.Generator) -> Points:
        """What the arm does in a demonstration when the expert asks for `action`."""
        return action

    def is_over(self, step: int) -> bool:
        """Whether a demonstration ends with this step."""
        return step == STEPS - 1

    def demonstrate(self, rng: np.random.Generator) -> tuple[list[Self], Points]:
        """Let the expert act for a whole episode. Returns the scene at each step, and the actions."""
        scenes: list[Self] = []
        actions = []
        while not scenes or not scenes[-1].is_over(len(scenes) - 1):
            actions.append(self.expert_action(len(scenes)))
            scenes.append(replace(self))
            self.step(self.disturbed(actions[-1], rng))
        return scenes, np.stack(actions)


def elbows(grippers: Points) -> Points:
    """Inverse kinematics: the elbow that bends to the right, for [N, 2] gripper positions."""
    reach = grippers - BASE
    distance = np.linalg.norm(reach, axis=-1, keepdims=True)
    bulge = np.sqrt(np.maximum(LINK_LENGTH**2 - (distance / 2) ** 2, 0.0))
    result: Points = BASE + reach / 2 + bulge * reach[:, ::-1] * (-1, 1) / distance
    return result
