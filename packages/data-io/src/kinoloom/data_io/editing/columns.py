"""Names of columns that end in a slice, such as "state[0:2]"."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..errors import DatasetError

_BOUNDS = re.compile(r"(-?\d{1,9})\s*\]|(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*\]")
_PROBED_EPISODES, _AGREEING_EPISODES = 15, 2


def split_slice(text: str) -> tuple[str, slice]:
    """The column and the slice that a name holds: "state[0:2]" gives ("state", slice(0, 2)).

    A name that ends in no slice comes back whole, with `slice(None)`. A column's own name may end in
    brackets, so look for the whole name first.
    """
    column, _, bounds = text.rpartition("[")
    if not column.strip() or not (match := _BOUNDS.fullmatch(bounds.strip())):
        return text, slice(None)
    index, start, stop = (None if each is None else int(each) for each in match.groups())
    return column.rstrip(), slice(start, stop) if index is None else slice(index, index + 1 or None)


@dataclass(frozen=True)
class ColumnSlice:
    """The numbers from `start` to before `stop` in each row of a column. Rows are flattened first."""

    column: str
    start: int
    stop: int
    width: int
    """How many numbers a whole row has."""

    def __str__(self) -> str:
        return f"{self.column}[{self.start}:{self.stop}]"

    def of(self, values: NDArray[Any], dataset: Dataset, index: int) -> NDArray[Any]:
        """This part of the column's `values` in one episode, [T, stop - start]."""
        if values.size != len(values) * self.width:
            raise DatasetError(
                f"{dataset[index]} has {math.prod(values.shape[1:])} numbers in the column {self.column!r}, "
                f"where others have {self.width}; repair that episode, or leave it out"
            )
        return values.reshape(len(values), self.width)[:, self.start : self.stop]


def find_slice(dataset: Dataset, text: str, role: str) -> ColumnSlice:
    """The slice that `text` names, for the `role` of "state" or "action". It must lie within its column."""
    begun = [name for name in dataset.columns if re.match(rf"{re.escape(name)}\s*\[", text)]
    if not begun:
        choice = f"use one of: {', '.join(dataset.columns)}" if dataset.columns else "it has no columns"
        raise DatasetError(f"{dataset.path} has no column {text!r} for the {role}; {choice}")
    column = max(begun, key=len)
    width = width_of(dataset, column)
    named, bounds = split_slice(text)
    start, stop, _ = bounds.indices(width)
    # Python would quietly shorten a slice that reaches past the end.
    fits = all(abs(bound or 0) <= width for bound in (bounds.start, bounds.stop))
    if named != column or not fits or start >= stop:
        raise DatasetError(
            f"{dataset.path}: the {role} cannot hold {text!r}, as the column {column!r} has {width} "
            f"number{'s' * (width != 1)}; give one index, or a rising range within {column}[0:{width}]"
        )
    return ColumnSlice(column, start, stop, width)


def width_of(dataset: Dataset, column: str) -> int:
    """How many numbers a row usually has, so that one odd or damaged episode does not decide."""
    filled = np.flatnonzero(dataset.lengths)
    widths: Counter[int] = Counter()
    faults = []
    for position in np.linspace(0, len(filled) - 1, min(len(filled), _PROBED_EPISODES), dtype=int):
        try:
            widths[math.prod(dataset[filled[position]].column(column).shape[1:])] += 1
        except DatasetError as error:
            faults.append(error)
        if _AGREEING_EPISODES in widths.values():
            break
    if not widths:
        raise faults[0] if faults else DatasetError(f"{dataset.path} has no steps; use a dataset that has")
    return widths.most_common(1)[0][0]
