"""Rows of an array that is stored as a grid of chunks, as zarr and HDF5 do it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

Load = Callable[[tuple[int, ...], NDArray[np.int64]], NDArray[Any]]
"""From a chunk's place in the grid, and rows counted from its first, to those rows, padding included."""


def read_rows(
    shape: Sequence[int], chunk: Sequence[int], dtype: np.dtype[Any], rows: NDArray[np.int64], load: Load
) -> NDArray[Any]:
    """Rows in any order, loading each chunk that they touch once."""
    values = np.empty((len(rows), *shape[1:]), dtype.newbyteorder("="))
    bands, offsets = np.divmod(rows, chunk[0])
    grid = [range(math.ceil(side / step)) for side, step in zip(shape[1:], chunk[1:], strict=True)]
    for band in np.unique(bands).tolist():
        chosen = np.flatnonzero(bands == band)
        for place in itertools.product(*grid):
            target = values[
                :, *(slice(n * step, (n + 1) * step) for n, step in zip(place, chunk[1:], strict=True))
            ]
            target[chosen] = load((band, *place), offsets[chosen])[:, *map(slice, target.shape[1:])]
    return values


def blosc_rows(
    reader: fastdecode.BloscReader, chunk: Sequence[int], dtype: np.dtype[Any], rows: NDArray[np.int64]
) -> NDArray[Any]:
    """Rows of a chunk in C order, decoding only the blocks from the first row's to the last's."""
    row_bytes = math.prod(chunk[1:]) * dtype.itemsize
    if reader.size != row_bytes * chunk[0]:
        raise ValueError(f"it holds {reader.size} bytes, where its shape needs {row_bytes * chunk[0]}")
    first, stop = int(rows.min()), int(rows.max()) + 1
    data = reader.read(first * row_bytes, (stop - first) * row_bytes)
    return np.frombuffer(data, dtype).reshape(-1, *chunk[1:])[rows - first]
