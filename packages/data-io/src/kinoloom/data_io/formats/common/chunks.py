"""Rows of an array that is stored as a grid of chunks, as zarr and HDF5 do it."""

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

Load = Callable[[tuple[int, ...], NDArray[np.int64]], NDArray[Any]]
"""From a chunk's place in the grid, and rows counted from its first, to those rows, padding included."""

LARGE_BYTES = 1 << 20
"""A blosc chunk beyond this is worth decoding in part."""

_HEADER = struct.Struct("<4BIII")
_STORED = 2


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
    frame: bytes, chunk: Sequence[int], dtype: np.dtype[Any], rows: NDArray[np.int64]
) -> NDArray[Any]:
    """Rows of a chunk in C order, decoding only the blocks from the first row's to the last's."""
    row_bytes = math.prod(chunk[1:]) * dtype.itemsize
    if len(frame) >= _HEADER.size and (size := _HEADER.unpack_from(frame)[4]) != row_bytes * chunk[0]:
        raise ValueError(f"it holds {size} bytes, where its shape needs {row_bytes * chunk[0]}")
    first, stop = int(rows.min()), int(rows.max()) + 1
    part, skipped = _blocks(frame, first * row_bytes, stop * row_bytes)
    data = fastdecode.blosc_decompress(part, threads=1)[
        first * row_bytes - skipped : stop * row_bytes - skipped
    ]
    return np.frombuffer(data, dtype).reshape(-1, *chunk[1:])[rows - first]


def _blocks(frame: bytes, start: int, stop: int) -> tuple[bytes, int]:
    """A frame of the blocks that cover a range of bytes, and the number of bytes that come before them.

    Blocks are independent and found through a table, so a new header and table over the same bytes do it.
    What is irregular is left whole, for the decoder to explain.
    """
    if len(frame) < _HEADER.size:
        return frame, 0
    version, codec_version, flags, typesize, size, block, stored = _HEADER.unpack_from(frame)
    if flags & _STORED or stored != len(frame) or not 0 < block < size or size < LARGE_BYTES:
        return frame, 0
    count = math.ceil(size / block)
    # A short last block is only valid after a full one.
    first, last = min(start // block, size // block - 1), math.ceil(stop / block)
    if _HEADER.size + 4 * count > len(frame):
        return frame, 0
    starts = np.frombuffer(frame, "<u4", count, _HEADER.size).astype(np.int64)
    edges = np.sort(np.append(starts, len(frame)))  # Threads write blocks in any order.
    if edges[0] < _HEADER.size + 4 * count or edges[-1] != len(frame) or not np.diff(edges).all():
        return frame, 0
    starts = starts[first:last]
    stops = edges[edges.searchsorted(starts, "right")]
    table = _HEADER.size + 4 * len(starts) + np.cumsum([0, *(stops - starts)])
    kept = min(last * block, size) - first * block
    header = _HEADER.pack(version, codec_version, flags, typesize, kept, block, table[-1])
    bodies = [frame[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    return b"".join([header, table[:-1].astype("<u4").tobytes(), *bodies]), first * block
