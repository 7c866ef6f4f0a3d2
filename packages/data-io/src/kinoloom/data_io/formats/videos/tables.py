"""The rows of a CSV, JSON Lines or JSON file, as people and spreadsheets save them, read as a stream."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeVar

from kinoloom.runtime.text import open_text, preview_text

from ...errors import DatasetError
from .walking import is_video

CSV_SUFFIXES = (".csv", ".tsv")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (*CSV_SUFFIXES, *JSON_LINES_SUFFIXES, ".json")

ColumnAliases = Mapping[str, Sequence[str]]
"""The names that each wanted column may have, the preferred one first."""

Value = TypeVar("Value")

_HEAD_BYTES = 1 << 16
_MAX_TITLE_LINES = 50
_LONGEST_CELL = 1 << 26


@lru_cache(maxsize=1024)
def key(name: str) -> str:
    """A column's name without its letter case, its punctuation, and a unit that says seconds."""
    return re.sub(r"[(\[](s|secs?|seconds|h+:mm:ss[.\w]*)[)\]]|[\W_]", "", name.lower())


class TableRow:
    """A row of a table. As text it is the file and the line, for messages."""

    def __init__(
        self, where: tuple[Path, str, int], cells: Any, positions: Mapping[str, Sequence[Any]]
    ) -> None:
        self._where, self._cells, self._positions = where, cells, positions

    def get(self, column: str, parse: Callable[[Any], Value]) -> Value | None:
        """The value under the first of the column's names whose cell is not empty."""
        for position in self._positions.get(column, ()):
            try:
                value = parse(self._cells[position])
            except ValueError as error:
                raise self.error(f"its {column}, {str(self._cells[position])[:80]!r}, {error}") from None
            if value is not None and value != "" and value != []:
                return value
        return None

    def need(self, column: str, parse: Callable[[Any], Value | None]) -> Value:
        """The value that `get` finds, or an error that names the row."""
        if (value := self.get(column, parse)) is None:
            raise self.error(f"it has no {column}")
        return value

    def error(self, cause: str) -> DatasetError:
        return DatasetError(f"{self}: {cause}; correct or remove that row")

    def __str__(self) -> str:
        return "{}, {} {}".format(*self._where)


def columns_in(path: Path, columns: ColumnAliases) -> set[str]:
    """Which of the wanted columns a file has, judging by its start."""
    try:
        with path.open("rb") as file:
            start = file.read(_HEAD_BYTES)
    except OSError:
        return set()
    head = preview_text(start)
    if not _is_json(path, head):
        return set(_positions(_header(head, columns)[2], columns))
    with suppress(ValueError, RecursionError):
        first, end = json.JSONDecoder().raw_decode(head, head.index("{"))
        # A .json file that is one object holds settings, not rows.
        has_several = head.lstrip().startswith("[") or head[end:].lstrip().startswith("{")
        if has_several or path.suffix.lower() != ".json":
            return set(_positions(list(first), columns))
    return set()


def read_rows(path: Path, columns: ColumnAliases) -> Iterator[TableRow]:
    """The rows of a table, without blank ones, comments, titles and repeated headers."""
    with open_text(path, DatasetError) as file:
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        if _is_json(path, head):
            yield from _json_rows(path, file, head, columns)
        else:
            yield from _csv_rows(path, file, head, columns)


def _is_json(path: Path, head: str) -> bool:
    return path.suffix.lower() in (*JSON_LINES_SUFFIXES, ".json") or head.lstrip().startswith('{"')


def _positions(names: Sequence[str], columns: ColumnAliases) -> dict[str, list[int]]:
    """For each wanted column that is among `names`, its positions there, the preferred one first."""
    keys = [key(name) for name in names]
    found = {
        column: [position for alias in aliases for position, each in enumerate(keys) if each == key(alias)]
        for column, aliases in columns.items()
    }
    return {column: positions for column, positions in found.items() if positions}


def _header(head: str, columns: ColumnAliases) -> tuple[int, str, list[str]]:
    """The line, separator and cells that name the most of the wanted columns."""
    best_score, best = (0, 0), (0, ",", list[str]())
    for number, line in enumerate(islice(io.StringIO(head, newline=""), _MAX_TITLE_LINES)):
        for separator in ",;\t|":
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                known = len(_positions(names, columns))
                if known and (known, len(names)) > best_score:
                    best_score, best = (known, len(names)), (number, separator, names)
    return best


def _csv_rows(path: Path, file: TextIO, head: str, columns: ColumnAliases) -> Iterator[TableRow]:
    titles, separator, names = _header(head, columns)
    if not names:
        raise DatasetError(f"{path} has no header; add a line that names its columns: {', '.join(columns)}")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    positions, width = _positions(names, columns), len(names)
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
            row = TableRow((path, "line", titles + 2 + ended), cells, positions)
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


def _json_rows(path: Path, file: TextIO, head: str, columns: ColumnAliases) -> Iterator[TableRow]:
    names: list[str] = []
    positions: dict[str, list[int]] = {}
    for unit, number, record in _records(path, file, head):
        if not isinstance(record, dict):
            raise DatasetError(f"{path}, {unit} {number}, is not a JSON object; correct or remove it")
        if list(record) != names:
            positions = _positions(names := list(record), columns)
        yield TableRow((path, unit, number), list(record.values()), positions)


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
