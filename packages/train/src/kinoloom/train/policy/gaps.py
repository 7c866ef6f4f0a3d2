"""Estimates the steps that a policy was not shown, for callers that come only once for each chunk."""

import numpy as np

from ..data.embodiments import EmbodimentNormalizer, Float32


def steps_taken(
    chunk: Float32, before: Float32 | None, now: Float32 | None, robot: EmbodimentNormalizer, usual: int
) -> int:
    """How many actions of a `chunk` took the state from `before` to `now`.

    Only relative actions can tell, and only roughly, since a robot lags. So an answer near the `usual` number
    counts as that.
    """
    layout, at = robot.layout, list(robot.layout.relative)
    if not at or len(chunk) < 2:
        return usual
    expected = layout.origin(before) + chunk[1:] - chunk[0]
    errors = layout.errors(expected, np.broadcast_to(layout.origin(now), expected.shape))
    taken = 1 + int((errors[:, at] / layout.origin(robot.transform.state_scale)[at]).sum(1).argmin())
    return usual if 2 * abs(taken - usual) <= usual else taken


def state_between(before: Float32, now: Float32, share: float, robot: EmbodimentNormalizer) -> Float32:
    """The state that `share` of the way from `before` to `now`. Rotations go the short way round."""
    start, end = robot.layout.continuous_state(np.stack([before, now]))
    return np.asarray(start + share * (end - start), np.float32)
