"""The rows of an episode in the parquet files under `data/`."""

from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage import as_path, is_file
from ...storage.fingerprints import file_fingerprint
from ...storage.lru import LruCache
from ...storage.reading import RESTORE
from .info import PathTemplate
from .parquet import ColumnArrays, parquet_file, read_column, runs_in, stream, to_array

_GROUPS = LruCache[pa.ChunkedArray](256 << 20)
"""Decoded columns of row groups."""

_FOOTERS = LruCache["_Footer"](512 << 20)
"""The footers of shared files that are read at random. One that is scanned once is not kept here."""
_PARSED_FOOTER_FACTOR = 10
"""About how many times larger a footer is in memory than in its file."""


@dataclass(frozen=True)
class EpisodeRows:
    """Where the metadata says that an episode's rows are."""

    path: str
    episode_id: int
    length: int


@dataclass(frozen=True)
class _Layout:
    group_starts: NDArray[np.int64]
    runs: dict[int, list[tuple[int, int]]]
    """The row ranges of each episode."""


@dataclass(frozen=True)
class _Footer:
    metadata: pq.FileMetaData

    @property
    def nbytes(self) -> int:
        return _PARSED_FOOTER_FACTOR * int(self.metadata.serialized_size)


def _fingerprint(path: str) -> str:
    try:
        return file_fingerprint(path)
    except OSError as error:
        raise DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}") from None


@lru_cache(maxsize=4)
def _footer(path: str, fingerprint: str) -> pq.FileMetaData:
    """A file's metadata. With LeRobot's row group per episode, it is slower to parse than many episodes."""
    with parquet_file(path) as file:
        return file.metadata


@lru_cache(maxsize=1024)
def _layout(path: str, fingerprint: str, shared: bool) -> _Layout:
    with parquet_file(path, metadata=_footer(path, fingerprint)) as file:
        counts = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        runs: dict[int, list[tuple[int, int]]] = {}
        if shared and sum(counts):
            column = to_array(read_column(file, path, None, "episode_index"), f"{path}: episode_index")
            starts, ids = runs_in(column)
            for number, run in zip(ids.tolist(), pairwise([*starts.tolist(), len(column)]), strict=True):
                runs.setdefault(int(number), []).append(run)
    return _Layout(np.cumsum([0, *counts]), runs)


def whole_column(
    path: str, fingerprint: str, name: str
) -> tuple[NDArray[Any], dict[int, list[tuple[int, int]]]]:
    """One column of a shared file, and the row ranges of each episode."""
    with parquet_file(path, metadata=_footer(path, fingerprint)) as file:
        return to_array(read_column(file, path, None, name), path), _layout(path, fingerprint, True).runs


class Tables:
    """Reads an episode's rows, found by their `episode_index`, since converted metadata is often wrong."""

    def __init__(self, template: PathTemplate, shared: bool) -> None:
        self._template = template
        self._shared = shared
        self._actual_paths: dict[int, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self._template, self._shared)

    def read(self, place: EpisodeRows, name: str) -> NDArray[Any]:
        if not place.length:
            return np.empty(0)
        path, column = self.read_arrow(place, name)
        return to_array(column, f"{path}: column {name!r} of episode {place.episode_id}")

    def read_arrow(self, place: EpisodeRows, name: str) -> tuple[str, pa.ChunkedArray]:
        """The file that holds an episode, and one column of its rows as stored."""
        path, fingerprint, layout, runs = self._locate(place)
        starts, chunks = layout.group_starts, []
        for start, stop in runs:
            for group in range(int(starts.searchsorted(start, "right")) - 1, int(starts.searchsorted(stop))):
                first, last = max(start, starts[group]), min(stop, starts[group + 1])
                column = self._group(path, fingerprint, group, name)
                chunks += column.slice(first - starts[group], last - first).chunks
        return path, pa.chunked_array(chunks, None if chunks else pa.null())

    def shared_start(self, place: EpisodeRows) -> tuple[str, str, int] | None:
        """The file, its fingerprint and the first row, for an episode in one piece of a shared file."""
        if not self._shared:
            return None
        path, fingerprint, _, runs = self._locate(place)
        return (path, fingerprint, runs[0][0]) if len(runs) == 1 else None

    def actual_path(self, place: EpisodeRows) -> str:
        """The file that really holds an episode."""
        return self._locate(place)[0]

    def episodes_in(self, path: str) -> Collection[int]:
        """The `episode_index` values in a shared file."""
        return self._open(path)[1].runs

    def names_in(self, path: str) -> list[str]:
        names: list[str] = _footer(path, _fingerprint(path)).schema.to_arrow_schema().names
        return names

    def read_many(self, places: Sequence[EpisodeRows], names: Sequence[str]) -> Iterator[ColumnArrays]:
        """Streams each file once, past the cache. What is irregular is left to `read`, to explain."""

        @cache
        def episodes_in(path: str) -> Container[int]:
            return self.episodes_in(path) if as_path(path).exists() else ()

        def actual_path(place: EpisodeRows) -> str:
            as_listed = not self._shared or place.episode_id in episodes_in(place.path)
            return place.path if as_listed else self._search(place)

        for path, group in groupby(places, actual_path):
            run, done = list(group), 0
            with suppress(DatasetError):
                for columns in self._scan(path, run, names):
                    done += 1
                    yield columns
            for place in run[done:]:
                yield {name: self.read(place, name) for name in names}

    def _scan(self, path: str, places: list[EpisodeRows], names: Sequence[str]) -> Iterator[ColumnArrays]:
        if not self._shared:
            with parquet_file(path) as file:
                table = file.read(names, use_threads=False)
            if len(table) == places[0].length > 0 and set(names) <= set(table.column_names):
                yield {name: to_array(table[name], path) for name in names}
            return
        fingerprint, layout = self._open(path)
        spans: list[tuple[int, int]] = []
        for place in places:
            start, stop = layout.runs[place.episode_id][0]
            is_whole = len(layout.runs[place.episode_id]) == 1 and stop - start == place.length
            if not is_whole or (spans and start < spans[-1][1]):
                break
            spans.append((start, stop))
        if spans and names:
            # Without a buffer, Arrow would read each column of a row group whole, however large it is.
            with parquet_file(
                path, metadata=_footer(path, fingerprint), buffer_size=1 << 20, pre_buffer=False
            ) as file:
                yield from stream(file, path, layout.group_starts, spans, names)

    def _locate(self, place: EpisodeRows) -> tuple[str, str, _Layout, list[tuple[int, int]]]:
        path = place.path
        if self._shared and not (is_file(path) and place.episode_id in self._open(path)[1].runs):
            path = self._search(place)
        fingerprint, layout = self._open(path)
        runs = layout.runs[place.episode_id] if self._shared else [(0, int(layout.group_starts[-1]))]
        if (rows := sum(stop - start for start, stop in runs)) != place.length:
            raise DatasetError(
                f"{path} has {rows} rows for episode {place.episode_id}, but the list of episodes "
                f"under meta/ says {place.length}; correct its length, or {RESTORE}"
            )
        return path, fingerprint, layout, runs

    def _open(self, path: str) -> tuple[str, _Layout]:
        fingerprint = _fingerprint(path)
        return fingerprint, _layout(path, fingerprint, self._shared)

    def _search(self, place: EpisodeRows) -> str:
        if self._actual_paths is None:
            self._actual_paths = {}
            for path in map(str, self._template.existing()):
                with suppress(DatasetError):  # An interrupted recording leaves a file with no footer.
                    self._actual_paths |= dict.fromkeys(self._open(path)[1].runs, path)
        if place.episode_id not in self._actual_paths:
            exists = as_path(place.path).exists()
            fault = "has no rows" if exists else "is missing, and no other file has rows"
            raise DatasetError(f"{place.path} {fault} for episode {place.episode_id}; {RESTORE}")
        return self._actual_paths[place.episode_id]

    def _group(self, path: str, fingerprint: str, group: int, name: str) -> pa.ChunkedArray:
        def read() -> pa.ChunkedArray:
            with parquet_file(path, metadata=metadata()) as file:
                return read_column(file, path, group, name)

        def metadata() -> pq.FileMetaData:
            if not self._shared:
                return _footer(path, fingerprint)
            return _FOOTERS.get(fingerprint, lambda: _Footer(_footer(path, fingerprint))).metadata

        return _GROUPS.get((fingerprint, group, name), read)
