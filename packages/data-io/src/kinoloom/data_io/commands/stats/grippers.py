"""The mask by which Octo and OpenVLA leave a gripper's command as it is, while they normalize the rest."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.errors import UsageError

from ...episode import Dataset
from ...stats.passes import ColumnStats
from .report import by_step

MASKED_LAYOUTS = ("octo", "openvla")

_GRIPPER = re.compile(r"grip(?!\w*(?:pose|pos_?[xyz]|quat|rot))", re.IGNORECASE)
_POSE_AND_GRIPPER = 7
_SLACK = 0.05
"""How far from 0, 1 or -1 a command may lie, and count as that."""
_AT_THE_ENDS = 0.8


def gripper_dimensions(
    dataset: Dataset,
    columns: Sequence[str],
    measured: Mapping[str, ColumnStats],
    action: ColumnStats,
    given: Sequence[int] | None,
) -> NDArray[np.bool_]:
    """Which dimensions of the `action`, made of `columns`, are `given`, or else look like a gripper's.

    Unasked, only one within -1..1 is, since OpenVLA clips there. It must be named so, or mostly be at the two
    ends of 0..1 or -1..1, or be the last of seven and lie within 0..1.
    """
    arrays = by_step(action)
    least, greatest = arrays["min"].min(axis=0), arrays["max"].max(axis=0)
    width = len(least)
    if given is not None:
        if max(given, default=0) >= width:
            raise UsageError(f"--grippers lists {max(given)}, but the actions' dimensions are 0-{width - 1}")
        return np.isin(np.arange(width), given)
    named: list[bool] = []
    for column in (name for name in columns if name in measured):
        count, labels = len(measured[column].distribution), dataset.labels.get(column, ())
        names = labels if len(labels) == count > 1 else [" ".join([column, *labels]) * (count <= 2)] * count
        named += [bool(_GRIPPER.search(name)) for name in names]
    low = np.where(least < -_SLACK, -1, 0)[:, None]
    at_low, at_high = (np.abs(action.distribution - end) <= _SLACK for end in (low, 1))
    switches = (at_low | at_high).mean(axis=1) >= _AT_THE_ENDS
    switches &= (least <= low[:, 0] + _SLACK) & (greatest >= 1 - _SLACK)
    last = (np.arange(width) == width - 1) & (width == _POSE_AND_GRIPPER) & (least >= -_SLACK)
    return np.asarray((named | switches | last) & (least >= -1 - _SLACK) & (greatest <= 1 + _SLACK))
