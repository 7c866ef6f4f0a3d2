"""The tabletop's tasks beyond reaching, in which the gripper moves blocks."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from .simulator import COLOURS, Points, Tabletop

TRAYS = {"yellow": (215, 185, 40), "purple": (150, 70, 190)}
TRAY_HALF_WIDTH = 0.1

_TRAY_AREAS = (((0.11, 0.75), (0.24, 0.89)), ((0.76, 0.75), (0.89, 0.89)))
_PACE = 0.08
_NEAR = 0.035
_WOBBLE = 0.015
"""How far a demonstration strays from each action, so that it also shows how to recover."""


@dataclass
class Placing(Tabletop):
    """Put the named block in the named tray. Either tray may be on either side."""

    tray: int = 0

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        scene = super().random(rng)
        scene.trays = rng.permutation([rng.uniform(*area) for area in _TRAY_AREAS])
        scene.tray = int(rng.integers(len(TRAYS)))
        return scene

    @property
    def instruction(self) -> str:
        return f"put the {list(COLOURS)[self.target]} block in the {list(TRAYS)[self.tray]} tray"

    def outcome(self) -> bool | None:
        """Decided when any block is let go in any tray."""
        inside = np.abs(self.blocks[:, None] - self.trays).max(-1) <= TRAY_HALF_WIDTH
        return bool(inside[self.target, self.tray]) if inside.any() and self.held is None else None

    def expert_action(self, step: int) -> Points:
        position, carrying = self.state[:2], self.held == self.target
        if self.outcome() is not None or (self.state[2] and not carrying):
            return np.append(position, 0.0)
        way = (self.trays[self.tray] if carrying else self.blocks[self.target]) - position
        distance = float(np.hypot(*way))
        return np.append(position + way * _PACE / max(distance, _PACE), carrying != (distance < _NEAR))

    def disturbed(self, action: Points, rng: np.random.Generator) -> Points:
        return np.append(action[:2] + rng.normal(0, _WOBBLE, 2), action[2])

    def is_over(self, step: int) -> bool:
        return self.outcome() is not None


@dataclass
class Playing(Tabletop):
    """Aimless moving, grasping and dropping, which only the actions explain."""

    plan: Points = field(default_factory=lambda: np.zeros((0, 3)))

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        scene = super().random(rng)
        position, plan = scene.state[:2], list[list[float]]()
        for _ in range(4):
            to_block = rng.random() < 0.5
            goal = rng.permutation(scene.blocks)[0] if to_block else rng.uniform(0.1, 0.9, 2)
            count = int(np.hypot(*(goal - position)) / (_PACE * rng.uniform(0.6, 1))) + 1
            grip = plan[-1][2] if plan else 0.0
            plan += [[*point, grip] for point in np.linspace(position, goal, count + 1)[1:]]
            plan.append([*goal, 1 - grip if to_block or grip else 0.0])
            position = goal
        scene.plan = np.array(plan)
        return scene

    @property
    def instruction(self) -> str:
        return "play"

    def expert_action(self, step: int) -> Points:
        action: Points = self.plan[min(step, len(self.plan) - 1)]
        return action

    def is_over(self, step: int) -> bool:
        return step >= len(self.plan)


TASKS: dict[str, type[Tabletop]] = {"reach": Tabletop, "place": Placing, "play": Playing}
