"""Shows where a stored file of statistics disagrees with the data."""

from collections.abc import Iterator, Mapping

import numpy as np

from kinoloom.norm_stats import NormStats

from ...stats.passes import ColumnStats
from .naming import Keys, entries_of
from .report import align, as_ranges, by_step

# Most tools compute and store in float32.
_ROUNDING = 1e-6


def comparison(
    measured: Mapping[str, ColumnStats], stored: Mapping[str, NormStats], keys: Keys, tolerance: float
) -> Iterator[str]:
    """Lines of text. `keys` are those of `stored`, and `tolerance` is in standard deviations."""
    for key, column in entries_of(keys, measured, None).items():
        name = " + ".join(keys[key])
        title = name if key == name else f"{name} (stored as {key})"
        theirs, shape = stored[key], column.stats.mean.shape
        if theirs.mean.shape[:-1] == shape[:-1] and theirs.mean.shape[-1] > shape[-1]:
            title += f", first {shape[-1]} of {theirs.mean.shape[-1]} stored dimensions"
            theirs = theirs.take(range(shape[-1]))
        if theirs.mean.squeeze().shape not in (column.stats.mean.squeeze().shape, (column.stats.mean.size,)):
            yield f"{title}: disagrees in shape, {theirs.mean.shape} in the file and {shape} in the data"
        elif rows := list(_differences(column, theirs, tolerance)):
            yield f"{title}: disagrees"
            yield align([["statistic", "dimensions", "worst", "file", "data", "off by"], *rows])
        else:
            yield f"{title}: agrees"
    for name in measured:
        if not any(name in names for names in keys.values()):
            yield f"{name}: not in the file"
    if others := [key for key in stored if key not in keys]:
        yield f"not compared: {', '.join(others)}"


def _differences(column: ColumnStats, theirs: NormStats, tolerance: float) -> Iterator[list[str]]:
    is_picture = column.stats.mean.shape[1:] == (1, 1)  # Tools differ in how many frames they sample.
    if theirs.count not in (None, column.stats.count) and not is_picture:
        yield ["count", "", "", f"{theirs.count:,}", f"{column.stats.count:,}", ""]
    ours = by_step(column)
    std = ours["std"]
    for key, values in theirs.arrays().items():
        values = values.reshape(std.shape)
        gap = np.abs(values - ours[key])
        allowed = tolerance * std + _ROUNDING * np.maximum(np.abs(ours[key]), np.abs(ours["mean"])) + 1e-9
        if (wrong := gap > allowed).any():
            worst = np.unravel_index((gap / allowed).argmax(), gap.shape)
            yield [
                key,
                as_ranges(np.asarray(wrong.any(axis=0))),
                f"{worst[1]} at step {worst[0]}" if column.per_step else str(worst[1]),
                f"{values[worst]:.6g}",
                f"{ours[key][worst]:.6g}",
                f"{gap[worst] / std[worst]:.3g} std" if std[worst] else f"{gap[worst]:.3g}",
            ]
