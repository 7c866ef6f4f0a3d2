"""Maps between a robot's units and a network's."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from .stats import Array, NormStats, as_dimension_mask, require_finite

Values = TypeVar("Values")
"""A numpy array or a torch tensor."""

_MODES = {"quantile": ("q01", "q99"), "min_max": ("min", "max"), "mean_std": ("mean", "std")}


@dataclass(frozen=True)
class _Preset:
    std_epsilon: float = 0.0
    range_epsilon: float = 0.0
    empty_range: float = 0.0
    """Stands in for a range of 0."""
    passes_zero_std: bool = False
    centres_constants: bool = False
    """In the range modes, a dimension whose min is its max maps to 0, not to -1."""


_PRESETS = {
    "openpi": _Preset(1e-6, 1e-6),
    "lingbot": _Preset(1e-6, 1e-6),
    "lerobot": _Preset(1e-8, empty_range=1e-8),
    "gr00t": _Preset(passes_zero_std=True),
    "octo": _Preset(1e-8, 1e-8),
    "openvla": _Preset(1e-8, 1e-8, centres_constants=True),
}


class Normalizer:
    """An affine map per dimension, and its inverse, for numpy arrays and torch tensors.

    Results keep the input's device and floating dtype. A dimension with no spread is only shifted to 0.

    Args:
        stats: Their shape must match the trailing axes of the values.
        mode: "quantile" maps q01..q99 to -1..1, "min_max" maps min..max to -1..1, and "mean_std" gives
            mean 0 and std 1.
        mask: (D,) booleans, false for the dimensions to leave alone. By default, the mask of `stats`.
        clip: Limit normalized values to -1..1, or to -clip..clip if a number. Clipping cannot be undone.
        preset: Use the epsilon of "openpi", "lingbot", "lerobot", "gr00t", "octo" or "openvla", to feed a
            network that the tool trained. Without a preset there is no epsilon.
    """

    def __init__(
        self,
        stats: NormStats,
        mode: Literal["quantile", "mean_std", "min_max"] = "quantile",
        *,
        mask: ArrayLike | None = None,
        clip: bool | float = False,
        preset: str | None = None,
    ) -> None:
        if preset is not None and preset not in _PRESETS:
            raise ValueError(f"unknown preset {preset!r}; use one of {', '.join(_PRESETS)}")
        if not clip >= 0:
            raise ValueError(f"clip must be a boolean or a positive limit, not {clip}")
        self.stats = stats
        self.mode = mode
        self._clips = bool(clip)
        origin, scale, shift, _ = affine_map(stats, mode, preset)
        limit = np.full_like(origin, float(clip))
        self._constants = np.stack([origin, scale, shift, limit])
        chosen = stats.mask if mask is None else as_dimension_mask(mask, stats.mean.shape)
        if chosen is not None:
            for constant, identity in zip(self._constants, (0, 1, 0, np.inf), strict=True):
                constant[..., ~chosen] = identity

    def normalize(self, x: Values) -> Values:
        """Map values in the robot's units to the network's range."""
        values, (origin, scale, shift, limit) = self._widen(x)
        y = (values - origin) / scale - shift
        return _narrow(y.clip(-limit, limit) if self._clips else y, like=x)

    def unnormalize(self, y: Values) -> Values:
        """Map normalized values back to the robot's units."""
        values, (origin, scale, shift, _) = self._widen(y)
        return _narrow((values + shift) * scale + origin, like=y)

    def _widen(self, x: Any) -> tuple[Any, Any]:
        """The values in float64, where the device has it, and the constants beside them."""
        if _is_tensor(x):
            values = x.float() if x.device.type == "mps" else x.double()
            constants = values.new_tensor(self._constants)
        else:
            values, constants = np.asarray(x).astype(np.float64, casting="same_kind"), self._constants
        shape, expected = tuple(values.shape), self.stats.mean.shape
        tail = zip(reversed(shape), reversed(expected), strict=False)
        if len(shape) < len(expected) or any(size not in (given, 1) for given, size in tail):
            raise ValueError(
                f"values of shape {shape} do not end in the shape of the statistics, {expected}; "
                "if those are padded, choose the real dimensions with stats.take(range(D))"
            )
        return values, constants


def affine_map(stats: NormStats, mode: str, tool: str | None = None) -> tuple[Array, Array, Array, Any]:
    """Origin, scale and shift, such that y = (x - origin) / scale - shift, and where there is no spread."""
    if mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}; use one of {', '.join(_MODES)}")
    arrays, preset = stats.arrays(), _PRESETS[tool] if tool else _Preset()
    for name in _MODES[mode]:
        if name not in arrays:
            raise ValueError(
                f"mode {mode!r} needs {name}, but these statistics hold only {', '.join(arrays)}; "
                "choose another mode, or compute them again from the data"
            )
        require_finite(name, arrays[name])
    origin, second = (arrays[name] for name in _MODES[mode])
    if mode == "mean_std":
        scale, shift = second + preset.std_epsilon, 0.0
    else:
        spread = second - origin
        scale, shift = np.where(spread == 0, preset.empty_range, spread) / 2 + preset.range_epsilon / 2, 1.0

    # A scale below the last digit of the origin is rounding noise, and would blow other values up.
    flat = np.abs(scale) <= np.maximum(np.spacing(np.abs(origin)), np.finfo(np.float32).tiny)
    if mode == "mean_std" and preset.passes_zero_std:
        origin = np.where(flat, 0.0, origin)
    if mode != "mean_std" and preset.centres_constants and stats.min is not None:
        flat |= stats.min == stats.max
    return origin, np.where(flat, 1.0, scale), np.where(flat, 0.0, shift), flat


def _is_tensor(x: object) -> bool:
    return hasattr(x, "new_tensor")


def _narrow(values: Any, like: Values) -> Values:
    original: Any = like
    if _is_tensor(original):
        return cast(Values, values.to(original.dtype) if original.is_floating_point() else values.float())
    dtype = np.asarray(original).dtype
    return cast(Values, values if dtype.kind in "biu" else values.astype(dtype, copy=False))
