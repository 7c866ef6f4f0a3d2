"""The state and actions of episodes, as training takes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..errors import DatasetError
from .samples import stacked

_KEPT_BYTES = 256 << 20

Numbers = dict[str, NDArray[np.float32]]


class Rows:
    """Each episode's state and actions, kept while there is room, as they cost more than a cached frame.

    They lie one episode after another in a table, in the order of their first use.
    """

    def __init__(self, dataset: Dataset, finite: bool) -> None:
        self._dataset, self._finite = dataset, finite
        self._tables: Numbers | None = None
        self._first = np.full(len(dataset), -1)
        self._used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._dataset, self._finite)

    def of(self, index: int) -> Numbers:
        """The "state" and "actions" that the dataset has, each [T, D]."""
        if self._tables is not None and (first := self._first[index]) >= 0:
            stop = first + self._dataset.lengths[index]
            return {name: table[first:stop] for name, table in self._tables.items()}
        episode = self._dataset[index]
        columns = {"state": episode.state, "actions": episode.actions}
        numbers = {name: rows.astype(np.float32) for name, rows in columns.items() if rows is not None}
        for name, rows in numbers.items():
            if self._finite and not np.isfinite(rows).all():
                step, dimension = np.argwhere(~np.isfinite(rows))[0]
                raise DatasetError(
                    f"{episode} has {rows[step, dimension]} in its {name}, at step {step}, dimension "
                    f"{dimension}; correct it, or leave the episode out"
                )
        self._keep(index, numbers)
        return numbers

    def take(self, episodes: NDArray[np.int64], steps: Mapping[str, NDArray[np.int64]]) -> Numbers:
        """[B, N, D] of each, from [B] episodes at the [B, N] `steps` of that name."""
        first = self._first[episodes]
        if self._tables is not None and first.min() >= 0:
            return {name: rows.take(first[:, None] + steps[name], 0) for name, rows in self._tables.items()}
        read = {index: self.of(index) for index in dict.fromkeys(episodes.tolist())}
        numbers = [read[index] for index in episodes.tolist()]
        return {
            name: stacked([each[name][at] for each, at in zip(numbers, steps[name], strict=True)], name)
            for name in numbers[0]
        }

    def _keep(self, index: int, numbers: Numbers) -> None:
        length = int(self._dataset.lengths[index])
        if self._tables is None:
            row_bytes = 4 * sum(rows.shape[1] for rows in numbers.values())
            room = min(int(self._dataset.lengths.sum()), _KEPT_BYTES // max(row_bytes, 1))
            self._tables = {name: np.empty((room, it.shape[1]), np.float32) for name, it in numbers.items()}
        tables, first = self._tables, self._used
        self._used = stop = first + length
        if {n: it[first:stop].shape for n, it in tables.items()} == {
            n: it.shape for n, it in numbers.items()
        }:
            for name, table in tables.items():
                table[first:stop] = numbers[name]
            self._first[index] = first
        elif self._used == stop:
            self._used = first
