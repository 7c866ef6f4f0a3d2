"""Named datasets: those of `datasets.toml`, and those in the entry point group `kinoloom.datasets`."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from kinoloom.runtime.errors import suggest
from kinoloom.runtime.plugins import Plugin, plugins

from ..errors import DatasetError
from .entry import Entry, from_fields

__all__ = ["Entry", "entries", "lookup"]

_GROUP = "kinoloom.datasets"


def lookup(name: str) -> Entry:
    """The entry of that name, or of the RLDS dataset that calls itself so."""
    wanted = name.strip().lower().replace("-", "_")
    for entry in entries():
        if entry.name == name or wanted in (entry.name, *entry.tfds):
            return entry
    for plugin in plugins(_GROUP):
        if plugin.name in (name, wanted):
            return _load(plugin)
    raise DatasetError(f"the catalogue has no dataset {name!r}; {suggest(name, [e.name for e in entries()])}")


def entries() -> Iterator[Entry]:
    """The built-in entries, then those of other packages. A broken one is left out, and `lookup` says why."""
    yield from _built_in().values()
    for plugin in plugins(_GROUP):
        if plugin.name not in _built_in():
            with suppress(DatasetError):
                yield _load(plugin)


def _load(plugin: Plugin) -> Entry:
    try:
        fields = plugin.load()
    except Exception as error:
        raise DatasetError(plugin.fault(error)) from error
    if not isinstance(fields, Entry | Mapping):
        raise DatasetError(plugin.fault("is neither an Entry nor a dict of its fields"))
    return from_fields(plugin.name, vars(fields) if isinstance(fields, Entry) else fields)


@cache
def _built_in() -> dict[str, Entry]:
    tables = tomllib.loads(Path(__file__).with_name("datasets.toml").read_text(encoding="utf-8"))
    return {name: from_fields(name, fields) for name, fields in tables.items()}
