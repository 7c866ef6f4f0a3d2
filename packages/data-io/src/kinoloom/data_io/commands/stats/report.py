"""The table and the warnings of `episodes stats`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ...stats.passes import ColumnStats

FAR_RANGES = 5
"""A value is a far outlier if it lies this many times the range q01..q99 outside that range."""

_SHOWN = ("mean", "std", "min", "q01", "q99", "max")


def table(measured: Mapping[str, ColumnStats]) -> str:
    """A row per dimension. Of statistics per step, the first and the last step are shown."""
    sections = []
    for name, column in measured.items():
        stats, arrays = column.stats, by_step(column)
        last = len(arrays["mean"]) - 1
        rows = [["step", "dim", *_SHOWN]] + [
            [str(step), str(dimension), *(f"{arrays[key][step, dimension]:.6g}" for key in _SHOWN)]
            for step in sorted({0, last})
            for dimension in range(arrays["mean"].shape[1])
        ]
        episodes = "1 episode" if stats.episodes == 1 else f"{stats.episodes:,} episodes"
        title = f"{name}: {stats.count:,} rows from {episodes}"
        if column.skipped:
            title += f", {column.skipped:,} skipped"
        sections.append(f"{title}\n{align(rows if column.per_step else [row[1:] for row in rows])}")
    return "\n\n".join(sections)


def warnings(measured: Mapping[str, ColumnStats]) -> Iterator[str]:
    for name, column in measured.items():
        arrays = by_step(column)
        least, q01, q99, greatest = (arrays[key] for key in ("min", "q01", "q99", "max"))
        if column.skipped:
            yield f"{name}: frames skipped for NaN or infinity: {column.skipped:,}"
        if (constant := least == greatest).any():
            yield f"{name}: constant in {_dimensions(constant)}"
        if (flat := (q01 == q99) & ~constant).any():
            yield (
                f"{name}: almost constant in {_dimensions(flat)}, where q01 equals q99; "
                "normalize by min and max there, or not at all"
            )
        beyond = np.maximum(q01 - least, greatest - q99)
        ranges = np.divide(beyond, q99 - q01, out=np.zeros_like(beyond), where=q99 > q01)
        if (far := ranges > FAR_RANGES).any():
            worst = np.unravel_index(ranges.argmax(), ranges.shape)
            value = greatest[worst] if beyond[worst] == greatest[worst] - q99[worst] else least[worst]
            yield (
                f"{name}: far outliers in {_dimensions(far)}; the farthest is {value:.6g} in dimension "
                f"{worst[1]}, where q01..q99 is {q01[worst]:.6g}..{q99[worst]:.6g}"
            )


def by_step(column: ColumnStats) -> dict[str, NDArray[np.float64]]:
    """Every statistic as (H, D), with H = 1 where the steps are pooled."""
    steps = len(column.stats.mean) if column.per_step else 1
    return {key: values.reshape(steps, -1) for key, values in column.stats.arrays().items()}


def align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("".join(f"  {cell:>{n}}" for cell, n in zip(row, widths, strict=True)) for row in rows)


def as_ranges(flags: NDArray[np.bool_]) -> str:
    """The true positions, as in "0-5,7"."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return ",".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in edges)


def _dimensions(flags: NDArray[np.bool_]) -> str:
    anywhere = np.asarray(flags.any(axis=0))
    text = f"dimension{'s' if anywhere.sum() > 1 else ''} {as_ranges(anywhere)}"
    return text if (flags == anywhere).all() else f"{text} at some steps"
