"""Which columns of bags are the state and the action: what is certain, and else what to propose."""

import re
from typing import NamedTuple

from .numbers import Series

_JOINT_STATE, _TRAJECTORY = "sensor_msgs/msg/JointState", "trajectory_msgs/msg/JointTrajectory"
_COMMAND = {"command", "commands", "cmd", "cmds", "action", "actions"}
_PERHAPS_COMMAND = {"leader", "master", "teleop", "gello", "target", "targets", "desired", "goal", "setpoint"}
_REFERENCE = ".reference.positions"
"""What a joint trajectory controller reports that it is following."""


class Role(NamedTuple):
    candidates: list[str]
    proposed: list[str]
    is_certain: bool


def find_roles(columns: dict[str, Series]) -> dict[str, Role]:
    """A role is certain if one topic alone may have it, and its type or its name says that it does."""
    mains = {series.topic: name for name, series in reversed(columns.items())}
    commands, perhaps, joints, poses = (list[str]() for _ in range(4))
    for name, series in columns.items():
        words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", series.topic).lower()))
        if name.endswith(_REFERENCE):
            perhaps.append(name)
        elif name != mains[series.topic]:
            continue
        elif words & _COMMAND or series.type == _TRAJECTORY:
            is_whole = name == series.topic or series.type in (_JOINT_STATE, _TRAJECTORY)
            (commands if is_whole and not series.is_plan else perhaps).append(name)
        elif words & _PERHAPS_COMMAND or "commanded" in words:
            perhaps.append(name)
        elif series.type == _JOINT_STATE:
            joints.append(name)
        elif series.by_name or re.search("Pose|Odometry", series.type) or words & {"state", "states"}:
            poses.append(name)
    # A controller's report of its reference, or a leader arm, does not make a command topic less certain.
    rivals = [name for name in perhaps if columns[name].type == _TRAJECTORY]
    followed = [name for name in perhaps if name.endswith(_REFERENCE)]
    others = [name for name in perhaps if not followed or name not in rivals]
    return {
        "state": Role(joints + poses, joints or poses, len(joints) == 1),
        "action": Role(
            commands + perhaps,
            commands + (followed or rivals) * bool(rivals) if commands else others,
            len(commands) == 1 and not rivals,
        ),
    }
