"""Statistics of a stream of batches."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .batches import as_rows
from .moments import Moments
from .sketch import weighted_quantiles
from .stats import Array, NormStats
from .stream import RowStream

# Every level that one of the file layouts stores.
DEFAULT_QUANTILES = (0.01, 0.02, 0.1, 0.5, 0.9, 0.98, 0.99)
_WIDEST_LONE_ROW = 128
"""A first batch of one axis that is longer than this is likelier to be many values of one dimension."""
_ONE_AXIS = "give batch[:, None] for many values of one dimension, or batch[None] for one row"


class RunningStats:
    """Accumulates count, mean, std, min, max and quantiles in at most 1 MB per dimension.

    Quantiles equal `numpy.quantile` up to 32,768 rows, and are within 0.02% in rank beyond. Threads may
    share one.

    Args:
        per_step: Batches are (..., H, D), and statistics (H, D), one row for each step of a chunk.
        skip_nonfinite: Leave out, and count in `skipped`, the rows that hold NaN or infinity.
        quantiles: The levels that `statistics` reports. With none, nothing is sorted, which is faster.
    """

    def __init__(
        self,
        *,
        per_step: bool = False,
        skip_nonfinite: bool = False,
        quantiles: Sequence[float] = DEFAULT_QUANTILES,
    ) -> None:
        self._per_step = per_step
        self._skip_nonfinite = skip_nonfinite
        self._levels = _as_levels(quantiles)
        self._shape: tuple[int, ...] | None = None
        self._streams: list[RowStream] = []
        self._skipped = 0
        self._began_with_one_axis = False
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_began_with_one_axis": False, "_lock": threading.RLock()} | state)

    @property
    def count(self) -> int:
        """Rows counted so far. Per step, the rows of the fullest step."""
        return max((stream.count for stream in self._streams), default=0)

    @property
    def skipped(self) -> int:
        """Rows left out because they held NaN or infinity."""
        return self._skipped

    def update(self, batch: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Count a (..., D) batch of any real dtype. A batch that is refused changes nothing.

        `mask` has the batch's shape without D, and is false for padding, whose values are never looked at.
        The masked rows of a masked array are padding too.
        """
        values, keep = as_rows(batch, mask)
        with self._lock:
            self._add(values, keep)

    def _add(self, values: NDArray[Any], keep: NDArray[np.bool_] | None) -> None:
        shape = self._shape_of(values)
        skipped = 0
        if not (finite := np.isfinite(values)).all():
            bad = ~finite.all(axis=-1) if keep is None else ~finite.all(axis=-1) & keep
            skipped = int(np.count_nonzero(bad))
            if skipped and not self._skip_nonfinite:
                raise ValueError(_describe_nonfinite(values, ~finite & bad[..., None]))
            keep = ~bad if keep is None else keep & ~bad

        if self._shape is None:
            self._began_with_one_axis = values.ndim == 1 < len(values)
        self._start(shape)
        self._skipped += skipped
        steps = len(self._streams)
        rows = values.reshape(-1, steps, shape[-1])
        for step, stream in enumerate(self._streams):
            stream.add(rows[:, step] if keep is None else rows[keep.reshape(-1, steps)[:, step], step])

    def merge(self, other: RunningStats) -> None:
        """Add everything that `other` has counted, leaving `other` as it is."""
        first, second = sorted((self, other), key=id)  # In one order, so that crossing merges cannot stall.
        with first._lock, second._lock:
            self._merge(other)

    def _merge(self, other: RunningStats) -> None:
        if other._shape is None:
            return
        if other._per_step != self._per_step:
            raise ValueError("cannot merge statistics per step with pooled ones; give both the same per_step")
        if self._shape not in (None, other._shape):
            raise ValueError(f"cannot merge statistics of shape {other._shape} into shape {self._shape}")
        if self._levels.size and not other._levels.size:
            raise ValueError("cannot merge statistics made with quantiles=() into ones that need quantiles")
        if other is self:
            other = copy.deepcopy(self)
        self._start(other._shape or ())
        for mine, theirs in zip(self._streams, other._streams, strict=True):
            mine.merge(theirs)
        self._skipped += other._skipped

    def quantile(self, q: ArrayLike) -> Array:
        """The quantiles at level `q` in 0..1. Several levels add a leading axis, as in `numpy.quantile`."""
        levels = _as_levels(q)
        with self._lock:
            moments = self._moments()
            if not self._levels.size:
                raise ValueError("these statistics were made with quantiles=(), so they hold no quantiles")
            steps = [weighted_quantiles(stream.runs(), levels) for stream in self._streams]
        values = np.stack(steps, axis=1).reshape(len(levels), *moments.min.shape)
        values[levels == 0], values[levels == 1] = moments.min, moments.max
        return values.reshape(np.shape(q) + moments.min.shape)

    def statistics(self) -> NormStats:
        """The statistics so far. Accumulation may go on afterwards."""
        with self._lock:
            moments = self._moments()
            quantiles = self.quantile(self._levels) if self._levels.size else np.empty(0)
        return NormStats(
            count=int(moments.mass),
            mean=moments.mean,
            std=moments.std,
            min=moments.min,
            max=moments.max,
            quantiles=dict(zip(self._levels.tolist(), quantiles, strict=True)),
        )

    def _moments(self) -> Moments:
        if self._shape is None or not self.count:
            reason = f"all {self._skipped} held NaN or infinity" if self._skipped else "call update first"
            raise ValueError(f"no rows have been counted: {reason}")
        if self._began_with_one_axis and self.count == 1:
            raise ValueError(f"all that was counted is one batch of shape {self._shape}; {_ONE_AXIS}")
        for step, stream in enumerate(self._streams):
            if not stream.count:
                raise ValueError(f"no rows have been counted at step {step}; use shorter chunks")
        steps = [stream.moments() for stream in self._streams]
        arrays = {
            name: np.stack([getattr(step, name) for step in steps]).reshape(self._shape)
            for name in ("pivot", "residual", "variance", "min", "max")
        }
        return Moments(mass=self.count, **arrays)

    def _shape_of(self, values: NDArray[Any]) -> tuple[int, ...]:
        axes = 2 if self._per_step else 1
        shape = values.shape[-axes:]
        if len(shape) < axes or 0 in shape:
            expected = "(..., H, D)" if self._per_step else "(..., D)"
            raise ValueError(f"a batch must have shape {expected} with D > 0, not {values.shape}")
        if self._shape is None and values.ndim == 1 and len(values) > _WIDEST_LONE_ROW:
            raise ValueError(f"a batch of shape {shape} can be read in two ways; {_ONE_AXIS}")
        if self._shape not in (None, shape):
            raise ValueError(f"a batch of shape {values.shape} does not end in {self._shape} as earlier ones")
        return shape

    def _start(self, shape: tuple[int, ...]) -> None:
        if self._shape is None:
            self._shape = shape
            steps = shape[0] if self._per_step else 1
            self._streams = [RowStream(shape[-1], sketched=bool(self._levels.size)) for _ in range(steps)]


def _as_levels(q: ArrayLike) -> Array:
    levels = np.array(q, dtype=np.float64).ravel()
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantile levels must lie between 0 and 1, not {q!r}")
    return levels


def _describe_nonfinite(values: NDArray[Any], bad: NDArray[np.bool_]) -> str:
    index = tuple(np.argwhere(bad)[0].tolist())
    kind = "NaN" if np.isnan(values[index]) else "infinity"
    return (
        f"dimension {index[-1]} holds {kind} at batch{list(index)}; "
        "mask that row, or pass skip_nonfinite=True to leave such rows out and count them"
    )
