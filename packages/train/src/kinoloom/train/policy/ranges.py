"""Tells a state that is in other units, or another robot's, from one that has merely moved on."""

import numpy as np
from numpy.typing import NDArray

from ..data.embodiments import EmbodimentNormalizer, Float32

_FAR = 10
"""By how many of its widths a dimension may miss its range. Degrees for radians are 57 times too large."""
_LEAST_OF_WIDEST, _LEAST_OF_VALUE = 0.1, 0.01
"""A joint that was still in training may move. Its width counts as this much of the widest, or its value."""


class StateRange:
    """The states that a robot's policy takes: those near the training data, or near the state before."""

    def __init__(self, robot: EmbodimentNormalizer) -> None:
        stats, self._layout = robot.state_stats, robot.layout
        unknown = np.full(robot.state_size, np.inf)
        low = self._low = -unknown if stats is None or stats.min is None else stats.min
        high = self._high = unknown if stats is None or stats.max is None else stats.max
        least = np.maximum(_LEAST_OF_WIDEST * (high - low).max(initial=0), _LEAST_OF_VALUE * np.abs(high))
        width = np.maximum(high - low, least)
        self._reach = _FAR * np.where(width > 0, width, 1)

    def require_near(self, state: Float32, before: Float32 | None) -> None:
        if not self._is_far(state).any():
            return
        far = self._is_far(state) & self._is_far(self._layout.continuous_state(state))
        if before is not None:
            far &= np.abs(state - before.astype(np.float64)) > self._reach
        if far.any():
            at = int(far.argmax())
            raise ValueError(
                f"number {at} of the state is {state[at]:.6g}, and was {self._low[at]:.6g} to "
                f"{self._high[at]:.6g} in training; give the state in the dataset's units and order"
            )

    def _is_far(self, state: Float32) -> NDArray[np.bool_]:
        far: NDArray[np.bool_] = np.maximum(self._low - state, state - self._high) > self._reach
        return far
