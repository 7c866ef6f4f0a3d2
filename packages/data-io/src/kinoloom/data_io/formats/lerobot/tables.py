"""The rows of an episode in the parquet files under `data/`."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...errors import DatasetError
from ...files import stamp
from .info import RESTORE, Template

CACHE_BYTES = 256 << 20
"""How much of the decoded row groups a dataset keeps, in each process."""


@contextmanager
def parquet_file(path: str | Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except FileNotFoundError:
        raise DatasetError(f"{path} is missing; {RESTORE}") from None
    except (pa.ArrowException, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DatasetError(f"{path} is cut off, damaged or not parquet ({cause}); {RESTORE}") from None


@dataclass(frozen=True)
class Place:
    """What the metadata says of an episode."""

    path: str
    episode_id: int
    length: int


@dataclass(frozen=True)
class _Layout:
    group_starts: NDArray[np.int64]
    runs: dict[int, list[tuple[int, int]]]
    """The row ranges of each episode."""


@lru_cache(maxsize=256)
def _layout(path: str, version: str, shared: bool) -> _Layout:
    with parquet_file(path) as file:
        counts = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        runs: dict[int, list[tuple[int, int]]] = {}
        if shared and sum(counts):
            ids = to_array(_read(file, path, None, "episode_index"), f"{path}: episode_index").reshape(-1)
            edges = [0, *(np.flatnonzero(ids[1:] != ids[:-1]) + 1).tolist(), len(ids)]
            for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                runs.setdefault(int(ids[start]), []).append((start, stop))
    return _Layout(np.cumsum([0, *counts]), runs)


class Tables:
    """Finds an episode by the `episode_index` in the rows, since converted metadata is often wrong."""

    def __init__(self, template: Template, shared: bool) -> None:
        self._template = template
        self._shared = shared
        self._homes: dict[int, str] | None = None
        self._groups: OrderedDict[tuple[str, int, str], pa.ChunkedArray] = OrderedDict()
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self._template, self._shared)

    def read(self, place: Place, name: str) -> NDArray[Any]:
        path, version, layout, runs = self._locate(place)
        starts, chunks = layout.group_starts, []
        for start, stop in runs:
            for group in range(int(starts.searchsorted(start, "right")) - 1, int(starts.searchsorted(stop))):
                first, last = max(start, starts[group]), min(stop, starts[group + 1])
                chunks += (
                    self._group(path, version, group, name).slice(first - starts[group], last - first).chunks
                )
        if not chunks:
            return np.empty(0)
        return to_array(pa.chunked_array(chunks), f"{path}: column {name!r} of episode {place.episode_id}")

    def read_many(self, places: Sequence[Place], names: Sequence[str]) -> Iterator[dict[str, NDArray[Any]]]:
        for place in places:
            yield {name: self.read(place, name) for name in names}

    def _locate(self, place: Place) -> tuple[str, str, _Layout, list[tuple[int, int]]]:
        path = place.path
        if self._shared and not (Path(path).exists() and place.episode_id in self._open(path)[1].runs):
            path = self._search(place)
        version, layout = self._open(path)
        runs = layout.runs[place.episode_id] if self._shared else [(0, int(layout.group_starts[-1]))]
        if (rows := sum(stop - start for start, stop in runs)) != place.length:
            raise DatasetError(
                f"{path} has {rows} rows for episode {place.episode_id}, but the list of episodes "
                f"under meta/ says {place.length}; correct its length, or {RESTORE}"
            )
        return path, version, layout, runs

    def _open(self, path: str) -> tuple[str, _Layout]:
        try:
            version = stamp(path)
        except OSError as error:
            raise DatasetError(f"{path} cannot be read ({error.strerror}); {RESTORE}") from None
        return version, _layout(path, version, self._shared)

    def _search(self, place: Place) -> str:
        if self._homes is None:
            files = map(str, self._template.existing())
            self._homes = {episode: path for path in files for episode in self._open(path)[1].runs}
        if place.episode_id not in self._homes:
            fault = "has no rows" if Path(place.path).exists() else "is missing, and no other file has rows"
            raise DatasetError(f"{place.path} {fault} for episode {place.episode_id}; {RESTORE}")
        return self._homes[place.episode_id]

    def _group(self, path: str, version: str, group: int, name: str) -> pa.ChunkedArray:
        key = (version, group, name)
        column = self._groups.pop(key, None)
        if column is None:
            with parquet_file(path) as file:
                column = _read(file, path, group, name)
            self._bytes += column.nbytes
            while self._groups and self._bytes > CACHE_BYTES:
                self._bytes -= self._groups.popitem(last=False)[1].nbytes
        self._groups[key] = column
        return column


def _read(file: pq.ParquetFile, path: str, group: int | None, name: str) -> pa.ChunkedArray:
    # No threads: Arrow's pool is not worth starting for one column, least of all in a loader's workers.
    groups = range(file.num_row_groups) if group is None else [group]
    table = file.read_row_groups(groups, [name], use_threads=False)
    if name not in table.column_names:
        raise DatasetError(f"{path} has no column {name!r}, which the dataset needs; {RESTORE}")
    return table[name]


def to_array(column: pa.ChunkedArray, where: str) -> NDArray[Any]:
    """Nested lists of equal lengths become the trailing axes of a new array."""
    values = pa.concat_arrays(column.chunks)
    shape = [len(values)]
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if values.null_count:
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
