"""The record that every other module of the package produces or consumes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_ARRAY_FIELDS = ("mean", "std", "min", "max", "q01", "q99")


@dataclass(frozen=True, kw_only=True, eq=False)
class NormStats:
    """Statistics of one quantity. What a file did not hold is None.

    The arrays are float64 and share one shape: (D,), or (H, D) per chunk step, or (3, 1, 1) for images.
    """

    count: int | None = None
    """Rows counted. For statistics per step, the rows of the fullest step."""
    mean: Array
    std: Array
    """The population standard deviation, which divides by the count."""
    min: Array | None = None
    max: Array | None = None
    q01: Array | None = None
    q99: Array | None = None
    quantiles: Mapping[float, Array] = field(default_factory=dict)
    """Quantiles by level in 0..1. Those of 0.01 and 0.99 are `q01` and `q99`; either way may give them."""
    mask: NDArray[np.bool_] | None = None
    """The dimensions to normalize, as (D,) booleans, where Octo or OpenVLA stored them."""
    episodes: int | None = None
    """The number of episodes that the rows came from."""

    def __post_init__(self) -> None:
        def assign(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        quantiles = {float(level): _as_array(values) for level, values in self.quantiles.items()}
        for name in _ARRAY_FIELDS:
            if getattr(self, name) is not None:
                assign(name, _as_array(getattr(self, name)))
        for name, level in (("q01", 0.01), ("q99", 0.99)):
            if getattr(self, name) is None:
                assign(name, quantiles.get(level))
            else:
                quantiles[level] = getattr(self, name)
        assign("quantiles", dict(sorted(quantiles.items())))
        for name in ("count", "episodes"):
            if getattr(self, name) is not None:
                assign(name, int(getattr(self, name)))
        for name, values in self.arrays().items():
            if values.shape != self.mean.shape:
                raise ValueError(f"{name} has shape {values.shape}, but mean has shape {self.mean.shape}")
        if self.mask is not None:
            assign("mask", as_dimension_mask(self.mask, self.mean.shape))

    def arrays(self) -> dict[str, Array]:
        """The statistics that are present, by their names in files: mean, std, min, max, q01, q50, ..."""
        named = {"mean": self.mean, "std": self.std, "min": self.min, "max": self.max}
        named |= {quantile_name(level): values for level, values in self.quantiles.items()}
        return {name: values for name, values in named.items() if values is not None}

    def take(self, dimensions: Sequence[int]) -> NormStats:
        """The statistics of some dimensions, such as the real ones of a file padded to 32."""
        index = list(dimensions)
        taken = {
            name: getattr(self, name)[..., index]
            for name in (*_ARRAY_FIELDS, "mask")
            if getattr(self, name) is not None
        }
        quantiles = {level: values[..., index] for level, values in self.quantiles.items()}
        return replace(self, quantiles=quantiles, **taken)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NormStats):
            return NotImplemented
        return self._as_lists() == other._as_lists()

    def _as_lists(self) -> tuple[object, ...]:
        arrays = {name: values.tolist() for name, values in self.arrays().items()}
        return arrays, self.count, self.episodes, None if self.mask is None else self.mask.tolist()


def quantile_name(level: float) -> str:
    return f"q{level * 100:02.10g}"


def as_dimension_mask(mask: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    flags = np.asarray(mask)
    if flags.shape != shape[-1:] or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"mask must hold one boolean for each of the {shape[-1]} dimensions, not {mask!r}")
    return flags.astype(bool)


def require_finite(name: str, values: Array) -> None:
    bad = np.argwhere(~np.isfinite(values))
    if len(bad):
        first = tuple(bad[0].tolist())
        where = f"dimension {first[0]}" if len(first) == 1 else f"index {first}"
        raise ValueError(f"{name} is {values[first]} at {where}")


def _as_array(values: Any) -> Array:
    return np.array(values, dtype=np.float64, ndmin=1)
