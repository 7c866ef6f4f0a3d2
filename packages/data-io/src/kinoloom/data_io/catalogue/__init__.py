"""Named datasets: those of `datasets.toml`, and those in the entry point group `kinoloom.datasets`."""

import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from ..errors import DatasetError
from .entry import Entry, from_fields, suggest

__all__ = ["Entry", "entries", "lookup"]


def lookup(name: str) -> Entry:
    """The entry of that name, or of the RLDS dataset that calls itself so."""
    wanted = name.strip().lower().replace("-", "_")
    for entry in entries():
        if entry.name == name or wanted in (entry.name, *entry.tfds):
            return entry
    raise DatasetError(f"the catalogue has no dataset {name!r}; {suggest(name, [e.name for e in entries()])}")


def entries() -> Iterator[Entry]:
    yield from _built_in().values()
    from importlib.metadata import entry_points  # Slow to import and to scan, so it comes last.

    for point in entry_points(group="kinoloom.datasets"):
        if point.name not in _built_in():
            fields = point.load()
            if not isinstance(fields, Entry | Mapping):
                raise DatasetError(
                    f"the entry point {point.name} = {point.value} is neither an Entry nor a dict of its "
                    "fields; correct or uninstall the package that declares it"
                )
            yield from_fields(point.name, vars(fields) if isinstance(fields, Entry) else fields)


@cache
def _built_in() -> dict[str, Entry]:
    tables = tomllib.loads(Path(__file__).with_name("datasets.toml").read_text(encoding="utf-8"))
    return {name: from_fields(name, fields) for name, fields in tables.items()}
