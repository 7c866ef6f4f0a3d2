"""What the dimensions of a robot's actions and state mean to each other."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .rotations import Angle, Quaternion, Rotation

Values = NDArray[Any]


@dataclass(frozen=True)
class ActionLayout:
    """Which actions are learned as differences from the state, and which dimensions are rotations.

    `infer_layout` makes one from data. Arrays are floats in the robot's units, with any leading axes, and a
    state is None for a robot that has none.
    """

    partners: tuple[int | None, ...]
    """For each dimension of the actions, the dimension of the state that measures the same, if any."""
    relative: tuple[int, ...] = ()
    """The dimensions of the actions that count from their partners."""
    rotations: tuple[Rotation, ...] = ()
    state_rotations: tuple[Rotation, ...] = ()
    action_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for dimension in self.relative:
            if not 0 <= dimension < len(self.partners) or self.partners[dimension] is None:
                raise ValueError(f"dimension {dimension} cannot be relative, as the state has no partner")
        for each in self.rotations:
            if len({dimension in self.relative for dimension in each.dimensions}) > 1:
                raise ValueError(
                    f"the dimensions {list(each.dimensions)} are a quaternion; make all or none relative"
                )

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, which `from_dict` takes."""
        return asdict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """The layout that `to_dict` described."""

        def rotation(stored: Mapping[str, Any]) -> Rotation:
            fields: Any = {key: tuple(it) if isinstance(it, list) else it for key, it in stored.items()}
            return Angle(**fields) if "turn" in fields else Quaternion(**fields)

        return cls(
            tuple(record["partners"]),
            tuple(record["relative"]),
            tuple(map(rotation, record["rotations"])),
            tuple(map(rotation, record["state_rotations"])),
            tuple(record["action_names"]),
        )

    def held(self, state: Values | None) -> Values:
        """The action that holds still, [..., D]: each dimension's partner in the state, or else 0."""
        return self._partners_in(state, [i for i, each in enumerate(self.partners) if each is not None])

    def origin(self, state: Values | None) -> Values:
        """What actions count from, [..., D]: the partners of the relative dimensions, and 0 for the rest."""
        return self._partners_in(state, list(self.relative))

    def targets(self, actions: Values, origin: Values) -> Values:
        """Actions as a network learns them: counted from an `origin`, with no jumps in their rotations."""
        targets: Values = actions - origin
        for each, at, is_relative in self._rotations:
            own = actions[..., at]
            targets[..., at] = each.between(origin[..., at], own) if is_relative else each.nearest(own)
        return targets

    def actions(self, targets: Values, origin: Values) -> Values:
        """The inverse of `targets`. Rotations come back in the robot's own convention."""
        actions: Values = targets + origin
        for each, at, is_relative in self._rotations:
            own = targets[..., at]
            actions[..., at] = each.native(each.after(origin[..., at], own) if is_relative else own)
        return actions

    def continuous_state(self, state: Values) -> Values:
        """The state with no jumps in its rotations."""
        state = state.copy(order="K") if self.state_rotations else state
        for each in self.state_rotations:
            state[..., list(each.dimensions)] = each.nearest(state[..., list(each.dimensions)])
        return state

    def errors(self, actions: Values, true: Values) -> Values:
        """The absolute differences of two actions, which for rotations go the short way round."""
        errors: Values = np.abs(actions - true)
        for each, at, _ in self._rotations:
            errors[..., at] = np.abs(each.nearest(actions[..., at], true[..., at]) - true[..., at])
        return errors

    @cached_property
    def _rotations(self) -> list[tuple[Rotation, list[int], bool]]:
        return [(each, list(each.dimensions), each.dimensions[0] in self.relative) for each in self.rotations]

    def _partners_in(self, state: Values | None, dimensions: list[int]) -> Values:
        if state is None:
            return np.zeros(len(self.partners), np.float32)
        taken = np.zeros_like(state, shape=(*state.shape[:-1], len(self.partners)))
        taken[..., dimensions] = state[..., np.array([self.partners[each] for each in dimensions], int)]
        return taken
