"""The summary of one stream of rows: a buffer in front of the moments and the sketch."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .moments import Moments
from .sketch import Sketch, WeightedValues

EXACT_ROWS = 32_768
# Rows are transposed a slice at a time, so that each slice is read from memory once.
_TRANSPOSED_VALUES = 1 << 15
# With no sketch to fill, the buffer has only to gather enough rows to repay the cost of a call.
_UNSKETCHED_ROWS = 1024


class RowStream:
    """Accumulates rows. A small batch costs one copy; all arithmetic waits until the buffer is full."""

    def __init__(self, width: int, *, sketched: bool) -> None:
        self.count = 0
        # Stays float32 while the input is, which loses nothing and sorts twice as fast.
        self._buffer: NDArray[Any] = np.empty((width, 0), np.float32)
        self._filled = 0
        self._moments: Moments | None = None
        self._sketch = Sketch() if sketched else None
        self._capacity = EXACT_ROWS if sketched else _UNSKETCHED_ROWS

    def add(self, rows: NDArray[Any]) -> None:
        """Count (N, D) finite rows of float32 or float64."""
        self.count += len(rows)
        if self._sketch is None and len(rows) > self._capacity:
            self._absorb(Moments.of(rows.T))
            return
        if rows.itemsize > self._buffer.itemsize:
            self._reallocate(self._buffer.shape[1], rows.dtype)
        most = max(64, _TRANSPOSED_VALUES // rows.shape[1])
        start = 0
        while start < len(rows):
            if self._filled == self._capacity:
                self._flush()
            part = rows[start : start + min(most, self._capacity - self._filled)]
            end = self._filled + len(part)
            if end > self._buffer.shape[1]:
                self._reallocate(min(2 * end, self._capacity), self._buffer.dtype)
            self._buffer[:, self._filled : end] = part.T
            self._filled = end
            start += len(part)

    def merge(self, other: RowStream) -> None:
        if other._moments is not None:
            self._absorb(other._moments)
        if self._sketch is not None and other._sketch is not None:
            self._sketch.merge(other._sketch)
        self.count += other.count - other._filled
        self.add(other._pending.T)

    def moments(self) -> Moments:
        if self._moments is not None and not self._filled:
            return self._moments
        pending = Moments.of(self._pending)
        return pending if self._moments is None else self._moments + pending

    def runs(self) -> list[WeightedValues]:
        assert self._sketch is not None
        return [(self._pending, 1.0), *self._sketch.runs()]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_buffer": self._pending.copy()}

    @property
    def _pending(self) -> NDArray[Any]:
        return self._buffer[:, : self._filled]

    def _reallocate(self, capacity: int, dtype: np.dtype[Any]) -> None:
        buffer = np.empty((len(self._buffer), capacity), dtype)
        buffer[:, : self._filled] = self._pending
        self._buffer = buffer

    def _absorb(self, moments: Moments) -> None:
        self._moments = moments if self._moments is None else self._moments + moments

    def _flush(self) -> None:
        self._absorb(Moments.of(self._buffer))
        if self._sketch is not None:
            self._buffer.sort(axis=1)
            self._sketch.add(self._buffer)
        self._filled = 0
