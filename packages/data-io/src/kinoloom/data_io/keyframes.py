"""The steps that a keyframe policy predicts: where a gripper moves, where the arms stop, and the last."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .episode import Episode
from .errors import DatasetError

_STEPS_BETWEEN_STOPS = 5


def find_keyframes(
    gripper_open: ArrayLike, joint_velocities: ArrayLike, *, max_speed: float = 0.1, wrap: bool = False
) -> list[int]:
    """The keyframes of one or more arms, rising. Step 0 is never one.

    `gripper_open` is [T], or [T, arms], and `joint_velocities` is [T, ...] with the joints of every arm.
    The arms stop where no joint is faster than `max_speed` and no gripper changes nearby. With `wrap`, the
    steps before the first are the episode's last, as in packages made by AnyBimanual and PerAct2.
    """
    grippers, velocities = np.asarray(gripper_open), np.asarray(joint_velocities)
    if not grippers.ndim or grippers.shape[:1] != velocities.shape[:1]:
        raise ValueError(
            "gripper_open and joint_velocities must have a row for each step, "
            f"but their shapes are {grippers.shape} and {velocities.shape}"
        )
    length = len(grippers)
    if length < 2:
        return []
    grippers = grippers.reshape(length, -1)
    steps = np.arange(length - 2)
    around = steps[:, None] + np.array([-2, -1, 1])
    nearby = grippers[around if wrap else around.clip(0)]
    steady = (nearby == grippers[steps, None]).all(axis=(1, 2))
    slow = (np.abs(velocities.reshape(length, -1)[steps]) <= max_speed).all(axis=1)

    stops: list[int] = []
    for step in steps[steady & slow].tolist():
        if not stops or step - stops[-1] >= _STEPS_BETWEEN_STOPS:
            stops.append(step)
    changes = np.flatnonzero((grippers[1:] != grippers[:-1]).any(axis=1)) + 1
    keyframes = sorted({*stops, *changes.tolist(), length - 1} - {0})
    if keyframes[-2:] == [length - 2, length - 1]:
        del keyframes[-2]
    return keyframes


def episode_keyframes(
    episode: Episode,
    *,
    gripper: str | Sequence[str] | None = None,
    velocities: str | Sequence[str] | None = None,
    open_above: float | None = None,
    max_speed: float = 0.1,
    wrap: bool = False,
) -> list[int]:
    """`find_keyframes` on the columns of an episode of any format.

    By default they are those whose names end in "gripper_open" and "joint_velocities". A gripper that is
    recorded as a width needs `open_above`, or each tremor of it is a keyframe.
    """
    grippers = _columns(episode, gripper, "gripper_open", "gripper")
    return find_keyframes(
        grippers if open_above is None else grippers > open_above,
        _columns(episode, velocities, "joint_velocities", "velocities"),
        max_speed=max_speed,
        wrap=wrap,
    )


def _columns(episode: Episode, names: str | Sequence[str] | None, ending: str, argument: str) -> NDArray[Any]:
    if names is None:
        names = [name for name in episode.columns if name.endswith(ending)]
    values = episode._side_by_side([names] if isinstance(names, str) else names)
    if values is None:
        raise DatasetError(
            f"{episode} has no column named {ending}; pass {argument}= with any of: "
            f"{', '.join(episode.columns)}"
        )
    return values
