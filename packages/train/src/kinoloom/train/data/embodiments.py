"""The robots that a model knows, one for each dataset, and the way between their units and the model's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import Normalizer, NormStats, loads
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..errors import require_version
from .sources import statistics_asset

Float32 = NDArray[np.float32]

_ASSET, _VERSION = "robots.json", 1


@dataclass(frozen=True)
class Embodiment:
    """The robot of one dataset. Its `name` is that of the member of the mixture, or ""."""

    name: str
    cameras: Sequence[str]
    state_columns: Sequence[str]
    action_columns: Sequence[str]
    relative: Sequence[int]
    fps: float | None


def embodiments_asset(
    embodiments: Sequence[Embodiment], steps: int, instructions: Mapping[str, Sequence[str]]
) -> Assets:
    record = {"version": _VERSION, "steps": steps, "robots": [asdict(each) for each in embodiments]}
    return {_ASSET: json.dumps(record | {"instructions": instructions}, indent=1).encode()}


class EmbodimentNormalizer:
    """Takes one robot's state and actions to and from the model's units, which are padded with zeros."""

    def __init__(self, embodiment: Embodiment, number: int, assets: Assets, mode: Any) -> None:
        self.embodiment, self.number = embodiment, number
        stored = assets.get(statistics_asset(embodiment.name))
        stats = {} if stored is None else loads(stored.decode())
        self._state = _joined([stats[name] for name in embodiment.state_columns], mode)
        self._actions = _joined([stats[name] for name in embodiment.action_columns], mode)
        self.state_size = len(self._state.stats.mean) if self._state else 0
        self.action_size = len(self._actions.stats.mean) if self._actions else 0

    def normalize_state(self, state: Float32 | None, shape: tuple[int, int]) -> Float32:
        padded = np.zeros(shape, np.float32)
        if self._state is not None:
            padded[:, : self.state_size] = self._state.normalize(state)
        return padded

    def normalize_actions(
        self, actions: Float32 | None, state: Float32 | None, shape: tuple[int, int]
    ) -> Float32:
        """Relative dimensions count from the last row of `state`. Fewer actions fill the first rows."""
        padded = np.zeros(shape, np.float32)
        if self._actions is not None and actions is not None:
            relative = actions - self._origin(state)
            padded[: len(actions), : self.action_size] = self._actions.normalize(relative)
        return padded

    def unnormalize_actions(self, actions: Float32, state: Float32 | None) -> Float32:
        assert self._actions is not None
        return self._actions.unnormalize(actions[:, : self.action_size]) + self._origin(state)

    def _origin(self, state: Float32 | None) -> Float32:
        origin, relative = np.zeros(self.action_size, np.float32), list(self.embodiment.relative)
        if state is not None:
            origin[relative] = state[-1, relative]
        return origin


class Embodiments:
    """All robots of a run. A model's sizes are the largest of theirs."""

    def __init__(self, assets: Assets, mode: str) -> None:
        record = json.loads(assets[_ASSET])
        require_version(_ASSET, record["version"], _VERSION)
        self.steps = int(record["steps"])
        """The number of actions in a sample."""
        self.instructions: dict[str, list[str]] = record.get("instructions", {})
        """For each robot, the one instruction that it was trained with, or two of several."""
        self.named = {
            each["name"]: EmbodimentNormalizer(Embodiment(**each), number, assets, mode)
            for number, each in enumerate(record["robots"])
        }
        self.cameras = max(len(each.embodiment.cameras) for each in self.named.values())
        self.state_size = max(each.state_size for each in self.named.values())
        self.action_size = max(each.action_size for each in self.named.values())

    def acting(self, name: str | None, setting: str) -> EmbodimentNormalizer:
        """The robot of that name, or else the only one that has actions. `setting` is how a user names it."""
        able = {key: each for key, each in self.named.items() if each.action_size}
        if name is None and len(able) == 1:
            return next(iter(able.values()))
        if name not in able:
            if "" in able:
                raise UsageError(f"this run has no data.mix, and so no robot {name!r}; leave out {setting}")
            raise UsageError(f"say which robot acts; set {setting} to one of: {', '.join(able)}")
        return able[name]


def _joined(columns: list[NormStats], mode: Any) -> Normalizer | None:
    if not columns:
        return None
    names = ("mean", "std", "min", "max", "q01", "q99")
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(each, name).ravel() for each in columns]) for name in names
    }
    return Normalizer(NormStats(**joined), mode)
