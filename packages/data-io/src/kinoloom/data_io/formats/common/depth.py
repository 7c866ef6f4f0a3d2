"""Depth maps in formats that do not store their unit."""

from collections.abc import Collection
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ...meaning import Stated

Kind = Literal["metres", "millimetres", "1024ths", "buffer", "unknown"]

UNITS_M = {"metres": 1.0, "millimetres": 0.001, "1024ths": 1 / 1024}
_FARTHEST_M = 50
"""Floats that are mostly beyond this are more likely a sensor's own units than a robot's view in metres."""


def kind_of_depth(maps: NDArray[Any]) -> Kind:
    """What some maps hold. Integers are millimetres, as depth cameras give them, and floats are metres.

    Floats that crowd just below 1 are a renderer's buffer, which is no distance without the clipping planes.
    """
    if maps.dtype.kind != "f":
        return "millimetres"
    if not (readings := maps[np.isfinite(maps) & (maps != 0)]).size:
        return "metres"
    middle = np.median(readings)
    if middle > 0.9 and readings.max() <= 1:
        return "buffer"
    return "metres" if readings.min() > 0 and middle < _FARTHEST_M else "unknown"


def stated_depths(stated: Stated, named_so: Collection[str]) -> Collection[str]:
    """The arrays for which the user gives a unit. One number is for all that are `named_so`."""
    given = stated.get("depth")
    return () if given is None else named_so if isinstance(given, int | float) else tuple(given)


def in_metres(maps: NDArray[Any], unit_m: float, where: str) -> NDArray[np.float32]:
    """[N, H, W] metres, from maps that may have an axis for one channel."""
    sides = [side for side in maps.shape[1:] if side != 1]
    if len(sides) != 2 or maps.dtype.kind not in "iuf":
        raise DatasetError(f"{where} has the shape {maps.shape[1:]}, which is no depth map; export it again")
    return maps.reshape(len(maps), *sides).astype(np.float32) / np.float32(1 / unit_m)
