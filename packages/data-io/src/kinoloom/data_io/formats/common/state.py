"""Which of a step's arrays are the robot's own readings, going by their names."""

import math
import re
from collections.abc import Mapping, Sequence

from ...episode import Dataset

_BODY = re.compile(
    r"robot|agent|proprio(ception|ceptive)?|states?|arms?|joints?|d?q|q(pos|vel)|eef?|tcp|tool|(end)?effector"
    r"|gripper|hands?|finger(tip)?s?|wrist|head|torso|waist|base|cartesian|efforts?|torques?|forces?|wrench|ft"
)
_MEASURE = re.compile(
    r"pos(e|es|itions?)?|quat(ernion)?|rot(ation|vec)?|ori(entation)?|orn|euler|rpy|mat(rix)?|axis|angles?"
    r"|xyz|translation|sensed|reached"
    r"|vel(ocity|ocities)?|speed|lin(ear)?|ang(ular)?|width|open(ing|ness)?|closed(ness)?|sin|cos|rel|d|end"
    r"|left|right|root|links?|site|obs|observations?|actual|current|measured|present|franka|panda|ur|puppet"
)
_SURELY_NOT = re.compile(
    r"object|cube|goal|target|action|command|reward|embed|language|instruction|time|demo_(start|end)"
    r"|intrinsic|extrinsic|datagen",
    re.IGNORECASE,
)
_FIRST_NOT = re.compile(
    r"embed|language|instruction|time|demo_(start|end)|intrinsic|extrinsic", re.IGNORECASE
)
"""Release 0.2 took every other short vector for the state."""
_WIDEST = 64


def own_readings(shapes: Mapping[str, Sequence[int]], *usual: Sequence[str]) -> tuple[str, ...]:
    """The first of the usual choices that is there in full, or else the short vectors named after the robot.

    Each word of such a name is a part of a robot or a quantity, so "cabinet_joint_pos" is none.
    """
    for names in usual:
        if all(name in shapes for name in names):
            return tuple(names)
    return tuple(name for name in _short(shapes) if _is_own(name))


def choose_state(dataset: Dataset, shapes: Mapping[str, Sequence[int]], *usual: Sequence[str]) -> None:
    """Set a dataset's state from the shapes of its observed columns, and name those that leave doubt."""
    dataset.state_columns = state = own_readings(shapes, *usual)
    doubtful = tuple(name for name in _short(shapes) if name not in state and not _SURELY_NOT.search(name))
    guess = tuple(name for name in _short(shapes) if not _FIRST_NOT.search(name))
    if state not in (guess, *map(tuple, usual)):
        dataset.first_reading = {**dataset.first_reading, "state": guess}
    if not state:
        dataset.state_candidates = doubtful
    if doubtful and state not in map(tuple, usual):
        dataset.notes += (
            f"the state leaves out {', '.join(doubtful)}, as nothing says that the robot measures them; "
            "`state` in an edit list chooses otherwise",
        )


def _short(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [name for name, shape in shapes.items() if len(shape) < 2 and 0 < math.prod(shape) <= _WIDEST]


def _is_own(name: str) -> bool:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    parts = [word for word in words if not _MEASURE.fullmatch(word)]
    return bool(parts) and all(map(_BODY.fullmatch, parts))
