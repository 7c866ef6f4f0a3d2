"""The one way between a robot's state and actions and a network's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from .layout import ActionLayout, Values
from .normalizer import affine_map
from .rotations import Quaternion
from .stats import Array, NormStats

Mode = Literal["quantile", "mean_std", "min_max"]

_LEAST_STEP_SHARE = 0.05
"""The least scale of a relative action at one step, as a share of its largest in the chunk."""
_LEAST_STATE_SHARE = 0.01
"""The least scale of a relative action, as a share of its partner's."""
_ARRAYS = ("state_centre", "state_scale", "action_centre", "action_scale")


@dataclass(frozen=True, eq=False)
class ActionTransform:
    """Takes a robot's state and chunks of actions to a network's units, and the actions back.

    Arrays may have any leading axes, and results keep their floating dtype. A chunk is [..., H, D], and its
    `state` is the one at its first step, [..., state size], or None for a robot that has none.
    """

    layout: ActionLayout
    state_centre: Array
    state_scale: Array
    action_centre: Array
    """[steps, D], like `action_scale`. Any later step of a chunk uses the last row."""
    action_scale: Array
    bound: float | None = None
    """The most that the state can be in the network's units. Actions are never clipped."""

    @classmethod
    def fit(
        cls,
        layout: ActionLayout,
        state: NormStats | None,
        targets: NormStats | None,
        mode: Mode = "quantile",
        *,
        bound: float | None = 5.0,
    ) -> Self:
        """A transform that scales as `Normalizer` does, but keeps all that was counted within the `bound`.

        Args:
            state: The statistics of `layout.continuous_state`.
            targets: Those of `layout.targets`: [D], or [steps, D] to scale a relative dimension for each
                step of the chunk. An absolute one is scaled as at the first step throughout.
            bound: Scales are widened until the least and greatest values lie within it, so a dimension that
                seldom moves does not blow up. None scales by the `mode` alone.
        """
        state_centre, state_scale = _scaling(state, mode, bound)
        centre, scale = (np.atleast_2d(each) for each in _scaling(targets, mode, bound))
        if centre.shape[1] != len(layout.partners):
            raise ValueError(f"the layout has {len(layout.partners)} actions, but not so the statistics")
        absolute = [each for each in range(len(layout.partners)) if each not in layout.relative]
        centre[:, absolute], scale[:, absolute] = centre[0, absolute], scale[0, absolute]
        if bound is not None and layout.relative:
            least = np.maximum(
                _LEAST_STEP_SHARE * scale.max(0), _LEAST_STATE_SHARE * layout.origin(state_scale)
            )
            scale = np.maximum(scale, least)
        state_scale[state_scale == 0], scale[scale == 0] = 1, 1
        return cls(layout, state_centre, state_scale, centre, scale, bound)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, from which `from_dict` makes the very same transform."""
        arrays = {name: getattr(self, name).tolist() for name in _ARRAYS}
        return {"layout": self.layout.to_dict(), "bound": self.bound} | arrays

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """The transform that `to_dict` described."""
        arrays = {name: np.array(record[name], np.float64) for name in _ARRAYS}
        return cls(ActionLayout.from_dict(record["layout"]), **arrays, bound=record["bound"])

    def normalize_state(self, state: Values) -> Values:
        """The state in the network's units."""
        state = _floats(state, len(self.state_scale), "state")
        scaled = (self.layout.continuous_state(state) - self.state_centre) / self.state_scale
        if self.bound is not None:
            scaled = np.minimum(np.maximum(scaled, -self.bound), self.bound)
        return np.asarray(scaled, state.dtype)

    def normalize(self, actions: Values, state: Values | None) -> Values:
        """Chunks of actions in the network's units."""
        actions = _floats(actions, len(self.layout.partners), "actions")
        centre, scale = self._of_steps(actions.shape[-2])
        return np.asarray((self.layout.targets(actions, self._origin(state)) - centre) / scale, actions.dtype)

    def unnormalize(self, chunks: Values, state: Values | None) -> Values:
        """The network's chunks as the robot's actions."""
        chunks = _floats(chunks, len(self.layout.partners), "actions")
        centre, scale = self._of_steps(chunks.shape[-2])
        return self.layout.actions(chunks * scale + centre, self._origin(state)).astype(chunks.dtype)

    def state_slopes(self, steps: int) -> tuple[Array, Array]:
        """How normalized chunks follow a change of the normalized state, if the actions are to stay.

        Returns which dimensions of the state may change, [state size] of 0 or 1, and the slopes,
        [state size, steps, D]. A quaternion that actions count from may not, as no slope describes it.
        """
        layout, free = self.layout, np.ones(len(self.state_scale))
        scale = np.broadcast_to(self._of_steps(steps)[1], (steps, len(layout.partners)))
        slopes = np.zeros((len(free), *scale.shape))
        turning = {n for each in layout.rotations if isinstance(each, Quaternion) for n in each.dimensions}
        for dimension in layout.relative:
            if dimension in turning:
                free[layout.partners[dimension]] = 0
            else:
                partner = layout.partners[dimension]
                slopes[partner, :, dimension] = -self.state_scale[partner] / scale[:, dimension]
        return free, slopes

    def _origin(self, state: Values | None) -> Values:
        if state is None and self.layout.relative:
            raise ValueError("relative actions need the state")
        given = None if state is None else _floats(state, len(self.state_scale), "state")
        return self.layout.origin(given)[..., None, :]

    def _of_steps(self, count: int) -> tuple[Array, Array]:
        rows = np.minimum(np.arange(count), len(self.action_scale) - 1)
        return self.action_centre[rows], self.action_scale[rows]


def _floats(values: Values, size: int, what: str) -> Values:
    values = np.asarray(values)
    if values.shape[-1:] != (size,):
        raise ValueError(f"the {what} must end in {size} dimensions, not have the shape {values.shape}")
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def _scaling(stats: NormStats | None, mode: Mode, bound: float | None) -> tuple[Array, Array]:
    """The centre and the scale, which with a `bound` is 0 for a constant."""
    if stats is None:
        return np.zeros(0), np.zeros(0)
    origin, scale, shift, flat = affine_map(stats, mode)
    centre = origin + shift * scale
    if bound is None:
        return centre, scale
    if stats.min is None or stats.max is None or not bound >= 1:
        raise ValueError("a bound must be at least 1, and needs statistics with min and max")
    reach = np.maximum(stats.max - centre, centre - stats.min)
    return centre, np.where(stats.min == stats.max, 0, np.maximum(np.where(flat, 0, scale), reach / bound))
