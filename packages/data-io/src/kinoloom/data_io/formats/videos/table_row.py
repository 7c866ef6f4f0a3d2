"""A row of a table, whose cells are found under any of the names that a column may have."""

import re
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from ...errors import DatasetError

ColumnAliases = Mapping[str, Sequence[str]]
"""The names that each wanted column may have, the preferred one first."""

Value = TypeVar("Value")


@lru_cache(maxsize=1024)
def key(name: str) -> str:
    """A column's name without its letter case, its punctuation, and a unit that says seconds."""
    return re.sub(r"[(\[](s|secs?|seconds|h+:mm:ss[.\w]*)[)\]]|[\W_]", "", name.lower())


class Header:
    """The names of a row's cells, and for each wanted column its positions there, the preferred one first."""

    def __init__(self, names: Sequence[str], columns: ColumnAliases) -> None:
        self.names, self.positions = names, positions_of(names, columns)
        read = {position for positions in self.positions.values() for position in positions}
        self.unread = [position for position in range(len(names)) if position not in read]


class TableRow:
    """A row of a table. As text it is the file and the line, for messages."""

    def __init__(self, where: tuple[Path, str, int], cells: Any, header: Header) -> None:
        self._where, self._cells, self._header, self._positions = where, cells, header, header.positions

    @property
    def columns(self) -> KeysView[str]:
        """The wanted columns that the row has."""
        return self._positions.keys()

    def shares_cell(self, column: str, other: str) -> bool:
        return self._positions.get(column, 0) == self._positions.get(other, 1)

    def cells(self) -> Iterator[tuple[str, Any]]:
        """The name and the cell of every column."""
        return zip(self._header.names, self._cells, strict=False)

    def unread(self) -> list[tuple[str, Any]]:
        """The name and the cell of each other column."""
        return [(self._header.names[position], self._cells[position]) for position in self._header.unread]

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


def positions_of(names: Sequence[str], columns: ColumnAliases) -> dict[str, list[int]]:
    """For each wanted column that is among `names`, its positions there, the preferred one first."""
    keys = [key(name) for name in names]
    found = {
        column: [position for alias in aliases for position, each in enumerate(keys) if each == key(alias)]
        for column, aliases in columns.items()
    }
    return {column: positions for column, positions in found.items() if positions}
