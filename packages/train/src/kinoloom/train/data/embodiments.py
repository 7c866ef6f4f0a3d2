"""The robots that a model knows, one for each dataset, and the way between their units and its own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import Normalizer, NormStats, loads
from kinoloom.runtime.errors import UsageError

from ..errors import require_version
from ..policy.config import Actions
from ..recipes.base import Assets
from .sources import statistics_asset

Rows = NDArray[np.float32]

_ASSET, _VERSION = "robots.json", 1


@dataclass(frozen=True)
class Robot:
    name: str
    cameras: Sequence[str]
    state_columns: Sequence[str]
    action_columns: Sequence[str]
    relative: Sequence[int]
    fps: float | None


def robots_asset(robots: Sequence[Robot], steps: int, instructions: Mapping[str, Sequence[str]]) -> Assets:
    record = {"version": _VERSION, "steps": steps, "robots": [asdict(robot) for robot in robots]}
    return {_ASSET: json.dumps(record | {"instructions": instructions}, indent=1).encode()}


class Units:
    """One robot's state and actions, to and from the model's: normalized, and padded with zeros."""

    def __init__(self, robot: Robot, number: int, assets: Assets, settings: Actions) -> None:
        self.robot, self.number = robot, number
        stored = assets.get(statistics_asset(robot.name))
        stats = {} if stored is None else loads(stored.decode())
        self._state = _normalizer([stats[name] for name in robot.state_columns], settings)
        self._actions = _normalizer([stats[name] for name in robot.action_columns], settings)
        self.state_size, self.action_size = (
            len(each.stats.mean) if each else 0 for each in (self._state, self._actions)
        )

    def state(self, state: Rows | None, size: int) -> Rows:
        padded = np.zeros(size, np.float32)
        if self._state is not None:
            padded[: self.state_size] = self._state.normalize(state)
        return padded

    def actions(self, actions: Rows | None, state: Rows | None, shape: tuple[int, int]) -> Rows:
        padded = np.zeros(shape, np.float32)
        if self._actions is not None and actions is not None:
            padded[:, : self.action_size] = self._actions.normalize(actions - self._origin(state))
        return padded

    def restore(self, actions: Rows, state: Rows | None) -> Rows:
        assert self._actions is not None
        return self._actions.unnormalize(actions[:, : self.action_size]) + self._origin(state)

    def _origin(self, state: Rows | None) -> Rows:
        origin, relative = np.zeros(self.action_size, np.float32), list(self.robot.relative)
        if state is not None:
            origin[relative] = state[relative]
        return origin


class Robots:
    def __init__(self, assets: Assets, settings: Actions) -> None:
        record = json.loads(assets[_ASSET])
        require_version(_ASSET, record["version"], _VERSION)
        self.steps = int(record["steps"])
        """The actions in a sample."""
        self.instructions: dict[str, list[str]] = record.get("instructions", {})
        """For each robot, the one instruction that it was trained with, or two of several."""
        self.named = {
            each["name"]: Units(Robot(**each), number, assets, settings)
            for number, each in enumerate(record["robots"])
        }
        self.state_size = max(units.state_size for units in self.named.values())
        self.action_size = max(units.action_size for units in self.named.values())

    def acting(self, name: str | None, setting: str) -> Units:
        """The robot of that name, or else the only one that has actions."""
        able = {key: units for key, units in self.named.items() if units.action_size}
        if name is None and len(able) == 1:
            return next(iter(able.values()))
        if name not in able:
            if "" in able:
                raise UsageError(f"this run has no data.mix, and so no robot {name!r}; leave out {setting}")
            raise UsageError(f"say which robot acts; set {setting} to one of: {', '.join(able)}")
        return able[name]


def _normalizer(columns: list[NormStats], settings: Actions) -> Normalizer | None:
    if not columns:
        return None
    names = ("mean", "std", "min", "max", "q01", "q99")
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(each, name).ravel() for each in columns]) for name in names
    }
    return Normalizer(NormStats(**joined), settings.normalize)
