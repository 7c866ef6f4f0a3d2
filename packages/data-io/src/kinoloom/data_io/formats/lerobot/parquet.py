"""From parquet files to numpy arrays, with errors that name the file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage import is_remote, open_for_library
from ...storage.lfs import refuse_lfs_pointer
from ...storage.reading import RESTORE

_SCANNED_ROWS = 1 << 14

ColumnArrays = dict[str, NDArray[Any]]


@contextmanager
def parquet_file(path: str | Path, **options: Any) -> Iterator[pq.ParquetFile]:
    if is_remote(path):
        options["pre_buffer"] = False  # Arrow's own threads would call into Python, even while it exits.
    try:
        with open_for_library(path) as source, pq.ParquetFile(source, **options) as file:
            yield file
    except FileNotFoundError:
        raise DatasetError(f"{path} is missing; {RESTORE}") from None
    except (pa.ArrowException, OSError) as error:
        refuse_lfs_pointer(path)
        if isinstance(error, PermissionError):
            raise DatasetError(f"{path} cannot be read (Permission denied); check its permissions") from None
        cause = str(error).strip().partition("\n")[0]
        raise DatasetError(f"{path} is cut off, damaged or not parquet ({cause}); {RESTORE}") from None


def runs_in(column: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """The rows at which a column of single numbers takes a new value, and those values."""
    values = column.reshape(len(column), -1)[:, 0]
    rows = np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)
    return rows, values[rows]


def stream(
    file: pq.ParquetFile,
    path: str,
    group_starts: NDArray[np.int64],
    spans: list[tuple[int, int]],
    names: Sequence[str],
) -> Iterator[ColumnArrays]:
    """The rows of ascending spans, decoding only the row groups that they touch, a batch at a time."""
    starts, stops = np.array(spans).T
    firsts, ends = group_starts.searchsorted(starts, "right") - 1, group_starts.searchsorted(stops)
    groups = sorted(
        {group for pair in zip(firsts.tolist(), ends.tolist(), strict=True) for group in range(*pair)}
    )
    passed_over = np.diff(group_starts)
    passed_over[groups] = 0
    shifts = passed_over.cumsum()[firsts]
    batches = file.iter_batches(_SCANNED_ROWS, groups, names, use_threads=False)
    held: ColumnArrays = {}
    first = end = 0
    for start, stop in zip((starts - shifts).tolist(), (stops - shifts).tolist(), strict=True):
        pieces = []
        while start < stop:
            if start >= end:
                batch = next(batches, None)
                if batch is None or not set(names) <= set(batch.schema.names):
                    return
                first, end = end, end + len(batch)
                if start >= end:
                    continue
                held = {name: to_array(pa.chunked_array([batch[name]]), path) for name in names}
            pieces.append({name: values[start - first : stop - first] for name, values in held.items()})
            start = min(stop, end)
        if len(pieces) == 1:
            yield pieces[0]
        elif len({tuple(values.shape[1:] for values in piece.values()) for piece in pieces}) == 1:
            yield {name: np.concatenate([piece[name] for piece in pieces]) for name in names}
        else:
            return


def read_column(file: pq.ParquetFile, path: str, group: int | None, name: str) -> pa.ChunkedArray:
    # No threads: Arrow's pool is not worth starting for one column, least of all in a loader's workers.
    groups = range(file.num_row_groups) if group is None else [group]
    table = file.read_row_groups(groups, [name], use_threads=False)
    if name not in table.column_names:
        raise DatasetError(f"{path} has no column {name!r}, which the dataset needs; {RESTORE}")
    return table[name]


def to_array(column: pa.ChunkedArray, where: str) -> NDArray[Any]:
    """Nested lists of equal lengths become the trailing axes of a new array."""
    values = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    shape = [len(values)]
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if values.null_count and not pa.types.is_floating(values.type):  # pandas writes NaN as null.
            raise DatasetError(f"{where} has empty values; fill them in, or {RESTORE}")
        if isinstance(values, pa.FixedSizeListArray):
            width, first = values.type.list_size, values.offset * values.type.list_size
        elif isinstance(values, pa.ListArray | pa.LargeListArray):
            offsets = values.offsets.to_numpy()
            widths = np.diff(offsets)
            width, first = int(widths[0]) if widths.size else 0, int(offsets[0])
            if (widths != width).any():
                raise DatasetError(f"{where} has rows of different lengths; pad them, or {RESTORE}")
        else:
            break
        shape.append(width)
        values = values.values.slice(first, len(values) * width)
    array: NDArray[Any] = values.to_numpy(zero_copy_only=False, writable=True)
    if array.dtype.kind not in "biuf":
        raise DatasetError(f"{where} holds {values.type}, not numbers; correct its dtype in meta/info.json")
    return array.reshape(shape)
