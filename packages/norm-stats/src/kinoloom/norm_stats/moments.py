"""Mean, variance and range, in a form that merges without losing digits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .stats import Array

_CACHED_VALUES = 1 << 15


@dataclass(frozen=True)
class Moments:
    """Moments of some mass of rows, per dimension.

    The mean is the unrounded sum `pivot + residual`. One float64 near 1e6 is good to 1e-10 only, and with a
    spread of 1e-3 the difference between two such means would spoil the seventh digit of the variance.
    """

    mass: float
    pivot: Array
    residual: Array
    variance: Array
    min: Array
    max: Array

    @classmethod
    def of(cls, columns: NDArray[Any]) -> Moments:
        """Moments of a (D, N) block with N > 0."""
        width, count = columns.shape
        if columns.strides[1] != columns.itemsize:
            columns = np.ascontiguousarray(columns)
        pivot, residual, squares, low, high = np.empty((5, width))
        group = max(1, _CACHED_VALUES // count)
        for start in range(0, width, group):
            part = slice(start, start + group)
            low[part], high[part] = columns[part].min(axis=1), columns[part].max(axis=1)
            centred = columns[part].astype(np.float64)
            pivot[part] = centred.sum(axis=1) / count
            centred -= pivot[part, None]
            residual[part] = centred.sum(axis=1) / count
            squares[part] = np.einsum("dn,dn->d", centred, centred) / count
        constant = low == high
        variance = np.maximum(squares - residual**2, 0)
        pivot[constant], residual[constant], variance[constant] = low[constant], 0, 0
        return cls(count, pivot, residual, variance, low, high)

    @property
    def mean(self) -> Array:
        return self.pivot + self.residual

    @property
    def std(self) -> Array:
        return np.sqrt(self.variance)

    def __add__(self, other: Moments) -> Moments:
        """The moments of both together (Chan, Golub and LeVeque, 1979)."""
        heavy, light = (self, other) if self.mass >= other.mass else (other, self)
        mass = heavy.mass + light.mass
        share = light.mass / mass
        gap = (light.pivot - heavy.pivot) + (light.residual - heavy.residual)
        step = heavy.residual + share * gap
        pivot = heavy.pivot + step
        return Moments(
            mass=mass,
            pivot=pivot,
            residual=step - (pivot - heavy.pivot),
            variance=(1 - share) * (heavy.variance + share * gap**2) + share * light.variance,
            min=np.minimum(heavy.min, light.min),
            max=np.maximum(heavy.max, light.max),
        )
