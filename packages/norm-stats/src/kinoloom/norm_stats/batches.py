"""Turns what a caller hands to `RunningStats.update` into rows of floats, or refuses it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_EXACT_INTEGER = 2**53
"""Beyond this, float64 does not hold every whole number."""


def as_rows(batch: ArrayLike, mask: ArrayLike | None) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """The batch as float32 or float64, and which of its rows count, where not all do."""
    if mask is None and type(batch) is np.ndarray and batch.dtype in _FLOATS:
        return batch, None  # For a small batch, the checks below would cost as much as counting it.
    values = _as_numpy(batch)
    keep = None if mask is None else _as_row_mask(mask, values.shape[:-1])
    if hasattr(values, "filled"):  # A masked array. Naming its class would import numpy.ma for everyone.
        hidden, values = np.ma.getmaskarray(values), values.filled(0)
        shown = ~hidden.any(axis=-1)
        partly = ~shown & ~hidden.all(axis=-1)
        if (partly if keep is None else partly & keep).any():
            raise ValueError(
                "a row of the batch is masked in some dimensions only, and rows count whole; "
                "leave such rows out with mask=~batch.mask.any(-1)"
            )
        keep = np.asarray(shown if keep is None else shown & keep)
    return _as_floats(values, keep), keep


def _as_numpy(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # A torch tensor, which may be on a GPU or of a dtype that numpy lacks.
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
    if isinstance(values, list | tuple) and any(hasattr(row, "filled") for row in values):
        return np.ma.stack(values)
    return values if hasattr(values, "filled") else np.asarray(values)


def _as_floats(values: NDArray[Any], keep: NDArray[np.bool_] | None) -> NDArray[Any]:
    if values.dtype in _FLOATS:
        return values
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise ValueError(f"a batch must hold real numbers, not {values.dtype}")
    if values.dtype.kind in "iu" and values.itemsize == 8:
        counted = values if keep is None else values[keep]
        if counted.size and max(int(counted.max()), -int(counted.min())) > _EXACT_INTEGER:
            raise ValueError(
                "the batch holds whole numbers beyond 2**53, which float64 would round; "
                "subtract an origin first, such as the earliest time"
            )
    return values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)


def _as_row_mask(mask: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    flags = _as_numpy(mask)
    flags = flags.filled(False) if hasattr(flags, "filled") else flags
    if flags.shape != shape:
        raise ValueError(f"mask must have the shape of the batch's rows, {shape}, not {flags.shape}")
    if flags.dtype != bool and not np.isin(flags, (0, 1)).all():
        raise ValueError("mask must hold booleans: true for real rows and false for padding")
    return flags.astype(bool, copy=False)
