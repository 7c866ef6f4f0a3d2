"""Dimensions that are rotations: an angle that wraps, and a quaternion, whose sign means nothing.

Both kinds have the same methods, for arrays that end in their own `dimensions`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .stats import Array

_SLACK = 1e-3
"""By how much rounding may take an angle past its range, as a share of a turn, or a norm from 1."""


@dataclass(frozen=True)
class Angle:
    """An angle, which the robot gives between `low` and `low + turn`."""

    dimensions: tuple[int, ...]
    turn: float = math.tau
    low: float = -math.pi
    centre: float = 0.0
    """The mean direction. A network sees the angle jump only opposite it."""

    @classmethod
    def fitted(cls, dimensions: Sequence[int], values: Array) -> Self | None:
        """The convention of [N, 1] values, or None if they lie within no one turn, in radians or degrees."""
        for turn in (math.tau, 360.0):
            for low in (-turn / 2, 0.0):
                if low - _SLACK * turn <= values.min() and values.max() <= low + (1 + _SLACK) * turn:
                    mean = np.angle(np.exp(1j * math.tau / turn * values).sum()) * turn / math.tau
                    return cls(tuple(dimensions), turn, low, float((mean - low) % turn + low))
        return None

    def is_evident(self, before: Array, after: Array) -> bool:
        """Whether steps from `before` to `after` jump by a turn, and are smooth once that is undone."""
        jumps = np.abs(after - before) > 0.75 * self.turn
        if not jumps.any() or jumps.all():
            return False
        steps = np.abs(self.between(before, after))
        smooth = np.quantile(steps, 0.95) < self.turn / 8
        return bool(smooth and np.median(steps[jumps]) <= 2 * steps[~jumps].max())

    def nearest(self, values: Array, to: Array | None = None) -> Array:
        """The same rotations, written as near as can be `to` others, or to the centre."""
        return values - self.turn * np.rint((values - (self.centre if to is None else to)) / self.turn)

    def between(self, origin: Array, values: Array) -> Array:
        return self.nearest(values, origin) - origin

    def after(self, origin: Array, change: Array) -> Array:
        return origin + change

    def native(self, values: Array) -> Array:
        """The same rotations in the robot's convention."""
        return (values - self.low) % self.turn + self.low


@dataclass(frozen=True)
class Quaternion:
    """A unit quaternion.

    Products take the scalar to be last. Where it is first, the rotation `between` two is the same one,
    inverted and in other fixed axes, which serves a network as well. So the order need not be known.
    """

    dimensions: tuple[int, ...]
    centre: tuple[float, ...] = (0.0, 0.0, 0.0, 1.0)
    """The mean rotation. Of a quaternion's two signs, a network sees the one nearer to it."""
    positive: int | None = None
    """The component that the robot never lets be negative, if any."""

    @classmethod
    def fitted(cls, dimensions: Sequence[int], values: Array) -> Self | None:
        """The convention of [N, 4] values, or None if they are no unit quaternions."""
        if np.abs(np.linalg.norm(values, axis=1) - 1).max() > 10 * _SLACK:
            return None
        centre = np.linalg.eigh(values.T @ values).eigenvectors[:, -1]
        centre *= 1 if (values @ centre).sum() >= 0 else -1
        unsigned = [k for k in (3, 0) if values[:, k].min() >= 0 < values[:, k].max()]
        # Without quaternions on both sides of the centre, a component may be positive by chance.
        positive = unsigned[0] if unsigned and (values @ centre).min() < 0 else None
        return cls(tuple(dimensions), tuple(centre.tolist()), positive)

    def is_evident(self, before: Array, after: Array) -> bool:
        """Whether all components vary, or two do and the sign flips, unlike flags or a sine and cosine."""
        varying = sum(len(np.unique(np.abs(component))) > 3 for component in after.T)
        cosines = (before * after).sum(1)
        flips = varying >= 2 and cosines.min() < -0.9
        return bool((varying == 4 or flips) and np.quantile(np.abs(cosines), 0.05) > 0.9)

    def nearest(self, values: Array, to: Array | None = None) -> Array:
        """The same rotations, written as near as can be `to` others, or to the centre."""
        cosines = (values * (self.centre if to is None else to)).sum(-1, keepdims=True)
        return np.where(cosines < 0, -values, values)

    def between(self, origin: Array, values: Array) -> Array:
        return _product(origin * (-1, -1, -1, 1), self.nearest(values, origin))

    def after(self, origin: Array, change: Array) -> Array:
        return _product(origin, change)

    def native(self, values: Array) -> Array:
        """The same rotations in the robot's convention, of length 1."""
        lengths = np.linalg.norm(values, axis=-1, keepdims=True)
        unit = np.where(lengths == 0, self.centre, values / np.where(lengths == 0, 1, lengths))
        return unit if self.positive is None else self.nearest(unit, np.eye(4)[self.positive])


Rotation = Angle | Quaternion


def _product(first: Array, second: Array) -> Array:
    (x, y, z, w), (a, b, c, d) = np.moveaxis(first, -1, 0), np.moveaxis(second, -1, 0)
    parts = (
        w * a + x * d + y * c - z * b,
        w * b + y * d + z * a - x * c,
        w * c + z * d + x * b - y * a,
        w * d - x * a - y * b - z * c,
    )
    return np.stack(parts, axis=-1)
