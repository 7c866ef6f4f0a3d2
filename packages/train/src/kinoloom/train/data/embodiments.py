"""The robots that a model knows, one for each dataset, and the way between their units and the model's."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io import RandomCrop
from kinoloom.norm_stats import ActionLayout, ActionTransform, NormStats, loads
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..errors import require_version
from .sources import statistics_asset
from .statistics import side_by_side

Float32 = NDArray[np.float32]

ASPECT_TOLERANCE = 0.03
"""How far the aspects of one camera's pictures may differ. With it, 832 x 480 passes for 16:9."""

_ASSET, _VERSION = "robots.json", 2
"""Version 2 has each robot's `transform`, and all that an `Embodiment` has a default for. Version 1 has
`relative`, and leaves the rest to the statistics."""


@dataclass(frozen=True)
class Embodiment:
    """The robot of one dataset. Its `name` is that of the member of the mixture, or ""."""

    name: str
    cameras: Sequence[str]
    state_columns: Sequence[str]
    action_columns: Sequence[str]
    fps: float | None
    crop: Sequence[float] | None = None
    """The range of the area of its random crops. It acts on the centre of a picture, at their mean area."""
    camera_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The [height, width] in the dataset of each camera whose pictures all have one shape."""
    way_up: Mapping[str, str] = field(default_factory=dict)
    """For each camera of which that is known, whether the model saw it "upright" or "mirrored"."""
    unused_cameras: Sequence[str] = ()
    """The dataset's other cameras."""

    @property
    def random_crop(self) -> RandomCrop | None:
        return RandomCrop((self.crop[0], self.crop[1])) if self.crop else None


def embodiments_asset(
    robots: Iterable[tuple[Embodiment, ActionTransform]],
    steps: int,
    instructions: Mapping[str, Sequence[str]],
) -> Assets:
    described = [asdict(each) | {"transform": transform.to_dict()} for each, transform in robots]
    record = {"version": _VERSION, "steps": steps, "instructions": instructions, "robots": described}
    return {_ASSET: json.dumps(record).encode()}


class EmbodimentNormalizer:
    """Takes one robot's state and actions to and from the model's units, which are padded with zeros.

    Arrays may have leading axes. A state is [..., S, state size], and actions count from its last row.
    """

    def __init__(
        self, embodiment: Embodiment, number: int, transform: ActionTransform, state_stats: NormStats | None
    ) -> None:
        self.embodiment, self.number, self.transform = embodiment, number, transform
        self.state_stats = state_stats
        self.layout = transform.layout
        self.state_size, self.action_size = len(transform.state_scale), len(self.layout.partners)

    def normalize_state(self, state: Float32 | None, shape: tuple[int, ...]) -> Float32:
        padded = np.zeros(shape, np.float32)
        if self.state_size and state is not None:
            padded[..., : self.state_size] = self.transform.normalize_state(state)
        return padded

    def normalize_actions(
        self, actions: Float32 | None, state: Float32 | None, shape: tuple[int, ...]
    ) -> Float32:
        """Fewer actions than the `shape` has fill its first rows."""
        padded = np.zeros(shape, np.float32)
        if self.action_size and actions is not None:
            normalized = self.transform.normalize(actions, _newest(state))
            padded[..., : actions.shape[-2], : self.action_size] = normalized
        return padded

    def unnormalize_actions(self, actions: Float32, state: Float32 | None) -> Float32:
        return self.transform.unnormalize(actions[..., : self.action_size], _newest(state))


class Embodiments:
    """All robots of a run. A model's sizes are the largest of theirs."""

    def __init__(self, assets: Assets, mode: str) -> None:
        record = json.loads(assets[_ASSET])
        require_version(_ASSET, record["version"], _VERSION)
        self.steps = int(record["steps"])
        """The number of actions in a sample."""
        self.instructions: dict[str, list[str]] = record.get("instructions", {})
        """For each robot, the one instruction that it was trained with, or two of several."""
        self.named: dict[str, EmbodimentNormalizer] = {}
        for number, robot in enumerate(record["robots"]):
            stored = assets.get(statistics_asset(robot["name"]))
            stats = {} if stored is None else loads(stored.decode())
            state = side_by_side(stats, robot["state_columns"]) if stats else None
            if record["version"] == 1:
                actions = side_by_side(stats, robot["action_columns"])
                transform = _transform_of_version_1(state, actions, robot.pop("relative"), mode)
            else:
                transform = ActionTransform.from_dict(robot.pop("transform"))
            self.named[robot["name"]] = EmbodimentNormalizer(Embodiment(**robot), number, transform, state)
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

    def state_slopes(self) -> tuple[Float32, Float32]:
        """`ActionTransform.state_slopes` of each robot, padded with zeros to the model's sizes."""
        free = np.zeros((len(self.named), self.state_size), np.float32)
        slopes = np.zeros((*free.shape, self.steps, self.action_size), np.float32)
        for each in self.named.values():
            own = each.number, slice(each.state_size)
            free[own], slopes[*own, :, : each.action_size] = each.transform.state_slopes(self.steps)
        return free, slopes


def _newest(state: Float32 | None) -> Float32 | None:
    return None if state is None else state[..., -1, :]


def _transform_of_version_1(
    state: NormStats | None, actions: NormStats | None, relative: Sequence[int], mode: Any
) -> ActionTransform:
    state_size, action_size = (0 if each is None else len(each.mean) for each in (state, actions))
    partners = tuple(number if number < state_size else None for number in range(action_size))
    return ActionTransform.fit(ActionLayout(partners, tuple(relative)), state, actions, mode, bound=None)
