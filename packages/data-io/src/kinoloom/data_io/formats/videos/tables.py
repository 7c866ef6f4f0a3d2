"""The rows of a CSV, JSON or parquet file, as people and spreadsheets save them, read as a stream."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from kinoloom.runtime.text import open_text, preview_text

from ...errors import DatasetError
from ...storage.lfs import refuse_lfs_pointer
from .table_row import ColumnAliases, Header, TableRow, key, positions_of
from .walking import is_video

CSV_SUFFIXES = (".csv", ".tsv")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")
SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES)

_HEAD_BYTES = 1 << 16
_MAX_TITLE_LINES = 50
_LONGEST_CELL = _LONGEST_FIRST_ROW = 1 << 26
_LONGEST_FIRST_OBJECT = 1 << 20
"""A .json file that begins with a longer object is taken to be that one object, and no rows."""


def head_of(path: Path) -> str:
    """What is legible in the start of a file."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        return preview_text(file.read(_HEAD_BYTES))


def columns_in(path: Path, columns: ColumnAliases) -> set[str]:
    """Which of the wanted columns a file has, judging by its header or its first row."""
    with suppress(OSError, DatasetError, ValueError, RecursionError):
        return set(positions_of(_first_names(path, columns), columns))
    return set()


def read_rows(path: Path, columns: ColumnAliases, encoding: str | None = None) -> Iterator[TableRow]:
    """The rows of a table, without blank ones, comments, titles and repeated headers."""
    refuse_lfs_pointer(path)
    if path.suffix.lower() == ".parquet":
        yield from object_rows(path, _parquet_records(path), columns)
        return
    with path.open(encoding=encoding, newline="") if encoding else open_text(path, DatasetError) as file:
        head = file.read(_HEAD_BYTES)
        head += "" if _is_json(path, head) else file.readline(_LONGEST_FIRST_ROW)
        file.seek(0)
        if _is_json(path, head):
            yield from object_rows(path, _records(path, file, head), columns)
        else:
            yield from _csv_rows(path, file, head, columns)


def _first_names(path: Path, columns: ColumnAliases) -> Sequence[str]:
    if path.suffix.lower() == ".parquet":
        return next((list(record) for *_, record in _parquet_records(path)), [])
    with path.open("rb") as file:
        head = preview_text(start := file.read(_HEAD_BYTES))
        if not _is_json(path, head):
            return _header(head, columns)[2]
        # A .json file that is one object holds settings, not rows.
        may_be_one = path.suffix.lower() == ".json" and not head.lstrip().startswith("[")
        while True:
            with suppress(json.JSONDecodeError):
                first, end = json.JSONDecoder().raw_decode(head, head.index("{"))
                return [] if may_be_one and not head[end:].lstrip().startswith("{") else list(first)
            longest = _LONGEST_FIRST_OBJECT if may_be_one else _LONGEST_FIRST_ROW
            if len(start) >= longest or not (more := file.read(3 * len(start))):
                return []
            head = preview_text(start := start + more)


def _is_json(path: Path, head: str) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES or head.lstrip().startswith('{"')


def _header(head: str, columns: ColumnAliases) -> tuple[int, str, list[str]]:
    """The line, separator and cells that name the most of the wanted columns."""
    best_score, best = (0, 0), (0, ",", list[str]())
    for number, line in enumerate(islice(io.StringIO(head, newline=""), _MAX_TITLE_LINES)):
        for separator in ",;\t|":
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                known = len(positions_of(names, columns))
                if known and (known, len(names)) > best_score:
                    best_score, best = (known, len(names)), (number, separator, names)
    return best


def _csv_rows(path: Path, file: TextIO, head: str, columns: ColumnAliases) -> Iterator[TableRow]:
    titles, separator, names = _header(head, columns)
    if not names:
        raise DatasetError(f"{path} has no header; add a line that names its columns: {', '.join(columns)}")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    header, width = Header(names, columns), len(names)
    quotes = 0

    def lines() -> Iterator[str]:
        nonlocal quotes
        for line in islice(file, titles + 1, None):
            quotes += line.count('"')
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    ended = 0
    try:
        for cells in reader:
            row = TableRow((path, "line", titles + 2 + ended), cells, header)
            if quotes % 2 and any("\n" in cell or "\r" in cell for cell in cells):
                raise row.error("a quotation mark is never closed")
            ended, quotes = reader.line_num, 0
            if not "".join(cells).strip(" \t\x1a\u00a0\ufeff"):
                continue
            if cells[0].startswith(("# ", "```")) and not any(map(is_video, cells)):
                continue
            if cells[-1:] == names[-1:] and [key(cell) for cell in cells] == [key(name) for name in names]:
                continue
            if "".join(cells[width:]).strip():
                raise row.error(
                    f"it has {len(cells)} cells under {width} columns, as when text with {separator!r} "
                    "is not in quotation marks"
                )
            cells += [""] * (width - len(cells))
            yield row
    except csv.Error as error:
        raise DatasetError(f"{path}, line {titles + 2 + ended}: {error}; correct that row") from None


def object_rows(
    path: Path, records: Iterator[tuple[str, int, Any]], columns: ColumnAliases
) -> Iterator[TableRow]:
    """The rows of `records`, each of which is a word such as "line", its number, and its cells by name."""
    header = Header([], columns)
    for unit, number, record in records:
        if not isinstance(record, dict):
            raise DatasetError(f"{path}, {unit} {number}, is not a JSON object; correct or remove it")
        if list(record) != header.names:
            header = Header(list(record), columns)
        yield TableRow((path, unit, number), list(record.values()), header)


def _parquet_records(path: Path) -> Iterator[tuple[str, int, Any]]:
    from ..lerobot.parquet import parquet_file  # It imports Arrow, which is slow to load.

    with parquet_file(path) as file:
        rows = (row for batch in file.iter_batches(256, use_threads=False) for row in batch.to_pylist())
        yield from (("row", number, row) for number, row in enumerate(rows, 1))


def _records(path: Path, file: TextIO, head: str) -> Iterator[tuple[str, int, Any]]:
    number = 1
    try:
        if head.lstrip().startswith("["):
            number = 0
            for item, record in enumerate(json.load(file), 1):
                yield "item", item, record
        else:
            for number, line in enumerate(file, 1):
                if (line := line.strip(" \t\r\n\x1a\ufeff")) and not line.startswith(("#", "//")):
                    yield "line", number, json.loads(line.removesuffix(","))
    except (json.JSONDecodeError, RecursionError) as error:
        line_number = number or getattr(error, "lineno", 1)
        cause = getattr(error, "msg", "nested too deeply")
        raise DatasetError(f"{path}, line {line_number}, is not valid JSON ({cause}); correct it") from None
