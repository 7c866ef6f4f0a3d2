"""The edit list of `episodes view --edit`, which a text editor or another viewer may change at any time."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.runtime.files import atomic_write, require_writable
from kinoloom.runtime.text import decode_text
from kinoloom.runtime.toml import parse_toml, read_toml

from ..editing.lists import as_chosen, checked_tables, is_edit_list, located, require_same_episodes
from ..editing.rewriting import count_source_tables
from ..episode import Dataset
from ..errors import DatasetError
from ..meaning import SETTINGS, as_toml
from ..opening import open_dataset
from ..storage import is_remote


@dataclass
class Source:
    """A source of the list, with all of its episodes and steps."""

    place: tuple[Path, int]
    """Its path, and how many sources before it have that path too."""
    dataset: Dataset
    opened_with: tuple[str | None, dict[str, Any]]


class ListFile:
    """Where the file is absent or empty, the first save makes it a list of the dataset at `wanted`."""

    def __init__(self, path: Path, wanted: Path | None, name: str | None, *, allow_outside: bool) -> None:
        if not is_edit_list(path):
            raise DatasetError(f"--edit {path} names no edit list; give a file that ends in .toml")
        self.path, self._allow_outside = path.parent.resolve() / path.name, allow_outside
        require_writable(self.path)
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise DatasetError(f"{path} is read-only; make it writable, or edit a copy")
        wanted = None if wanted is None or _real(wanted) == _real(self.path) else wanted
        self._first_table = ""
        if not (self.path.exists() and read_toml(self.path, DatasetError)):
            if wanted is None:
                raise DatasetError(f"{path} names no dataset yet; give the dataset's path before --edit")
            place = str(wanted) if is_remote(wanted) else os.path.relpath(_absolute(wanted), self.path.parent)
            self._first_table = f"version = 1\n\n[[source]]\npath = {as_toml(place)}\n"
            self._first_table += f"name = {as_toml(name)}\n" if name else ""
        self._name = name
        self.sources: list[Source] = []
        self._stored: bytes | None = None
        self.text = ""
        """What the file held when it was last read or saved, with lines that end in LF."""
        self._tables: dict[tuple[Path, int], dict[str, Any]] = {}
        self.refresh()
        paths = [source.place[0] for source in self.sources]
        if wanted is not None and _real(wanted) not in paths:
            raise DatasetError(
                f"{path} has no source {wanted}; add a [[source]] for it, or edit another file"
            )
        self.first = paths.index(_real(wanted)) if wanted else 0

    def refresh(self) -> None:
        """Take in what others have saved. Raises while the file does not fit the sources that are shown."""
        if (stored := self._read()) == self._stored:
            return
        text = decode_text(stored, self.path, DatasetError).replace("\r\n", "\n").replace("\r", "\n")
        if self._first_table and not self._parse(text):
            text += "\n" * (text[-1:] not in ("", "\n")) + self._first_table
        top, tables = self.tables_in(text)
        if count_source_tables(text) != len(tables):
            raise DatasetError(f"{self.path} has its sources inline; give each a line [[source]] of its own")
        if not self.sources:
            for place, table in tables.items():
                dataset = as_chosen(self._open(table), table, top)
                self.sources.append(Source(place, dataset, self._options(table)))
        for source in self.sources:
            if (own := tables.get(source.place)) is None or not self._has_same_steps(source, own):
                raise DatasetError(f"{self.path} now has other episodes of {source.place[0]}; start again")
            try:
                require_same_episodes(source.dataset, own, self.path)
            except DatasetError as error:
                raise DatasetError(f"{self.path}: {error}") from error
        self._stored, self.text, self._tables = stored, text, tables

    def table_of(self, source: Source) -> tuple[int, dict[str, Any]]:
        """The source's present position in the file, and its table."""
        return list(self._tables).index(source.place), self._tables[source.place]

    def tables_in(self, text: str) -> tuple[dict[str, Any], dict[tuple[Path, int], dict[str, Any]]]:
        """The settings above the sources, and each source's table by its `place`."""
        top, tables = checked_tables(self._parse(text), self.path)
        paths = [_real(located(table["path"], self.path, self._allow_outside)) for table in tables.values()]
        places = [(path, paths[:number].count(path)) for number, path in enumerate(paths)]
        return top, dict(zip(places, tables.values(), strict=True))

    def save(self, text: str) -> None:
        """Replace the file, unless it has changed since `refresh`. It keeps its kind of line ending."""
        tables = self.tables_in(text)[1]
        stored = (text.replace("\n", "\r\n") if b"\r" in (self._stored or b"") else text).encode()
        with atomic_write(self.path) as partial:
            with partial.open("wb") as file:
                file.write(stored)
                file.flush()
                os.fsync(file.fileno())
            if self._read() != self._stored:
                raise DatasetError(f"{self.path} was saved by another program just now; make the edit again")
        self._stored, self.text, self._tables, self._first_table = stored, text, tables, ""

    def _read(self) -> bytes:
        return b"" if self._first_table and not self.path.exists() else self.path.read_bytes()

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            return parse_toml(text)
        except ValueError as error:
            raise DatasetError(f"{self.path} is not valid TOML: {error!s:.300}; correct it") from None

    def _options(self, table: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """The failures are left as the files have them, since the page changes those of the list."""
        return table.get("name", self._name), {
            key: table[key] for key in SETTINGS if key in table and key != "failed"
        }

    def _open(self, table: dict[str, Any]) -> Dataset:
        name, facts = self._options(table)
        path = located(table["path"], self.path, self._allow_outside)
        return open_dataset(path, name=name, allow_outside=self._allow_outside, stated=facts)

    def _has_same_steps(self, source: Source, table: dict[str, Any]) -> bool:
        if self._options(table) == source.opened_with:
            return True
        return np.array_equal(self._open(table).lengths, source.dataset.lengths)


def _absolute(path: Path) -> Path:
    """A file keeps its name, since it may be a link to a bare blob."""
    path = path.expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _real(path: Path) -> Path:
    return path if is_remote(path) else path.expanduser().resolve()
