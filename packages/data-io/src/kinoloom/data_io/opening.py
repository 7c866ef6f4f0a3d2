"""Finds the reader for a path. A format is a module with `detect(path)` and `read(path)`."""

import importlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from .catalogue import lookup
from .editing.lists import is_edit_list, read_edit_list
from .editing.stating import as_stated
from .episode import Dataset
from .errors import DatasetError, StorageError
from .formats.fitting import fit
from .formats.outside import outside_formats
from .meaning import Stated, checked
from .storage import dataset_path, is_remote

FORMATS = (
    "lerobot",
    "videos.publishers.something_something",
    "videos.publishers.epic_kitchens",
    "videos.publishers.panda",
    "videos.publishers.ego4d",
    "videos.publishers.droid",
    "videos.publishers.agibot",
    "rlds",
    "rlbench",
    "rlbench.packages",
    "dynamo_libero",
    "zarr",
    "hdf5",
    "ros",
)
"""The built-in formats, as modules of `formats`, in the order in which they are tried."""
_LAST_RESORT = "videos"
"""Many formats hold videos, so a plain folder of them is tried after all others, even other packages'."""
_MOST_LISTS = 4
"""How deep edit lists may be sources of each other."""


class Format(Protocol):
    """What the module of a format has."""

    LOOKS_LIKE: str
    """How a person would recognize such a dataset, for the message that none was found."""

    def detect(self, path: Path) -> bool:
        """Whether `path` is meant as a dataset of this format."""

    def read(self, path: Path) -> Dataset:
        """Open the dataset at `path`, or raise `DatasetError`.

        It is also given `allow_outside` and `stated`, as `open_dataset` takes them, if it names them.
        """


def open_dataset(
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    allow_outside: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    stated: Stated | None = None,
) -> Dataset:
    """Open a dataset of any known format, or an edit list. Only metadata is read until an episode is used.

    `name` is an entry of the catalogue, which adds the rate, the order of the cameras, and the columns that
    make actions and state. A dataset whose files say which it is needs none.

    A path in the metadata that leads out of the dataset's folder is refused unless `allow_outside` is set.

    `path` may be a URL, such as s3://bucket/prefix. `storage_options` go to its fsspec driver, and hold for
    that bucket or host in this process until others are given.

    `stated` holds what the files do not say, under the keys of an edit list's `[[source]]` table.
    """
    return _open(
        dataset_path(path, storage_options), name, checked(stated or {}, "stated"), allow_outside, ()
    )


def _open(
    root: Path, name: str | None, stated: Stated, allow_outside: bool, lists: Sequence[Path]
) -> Dataset:
    """`lists` are the edit lists that led here."""
    entry = None if name is None else lookup(name)
    if not is_edit_list(root):
        dataset = _read(root, {"allow_outside": allow_outside, "stated": stated})
        fit(dataset, entry)
        return as_stated(dataset, stated)
    root = root.parent.resolve() / root.name
    if root in lists or len(lists) >= _MOST_LISTS:
        raise DatasetError(f"{root} is a source of itself, or lies too deep in edit lists; name its datasets")
    if stated and lists:
        raise DatasetError(f"{root} is an edit list; state {next(iter(stated))} in its own [[source]] table")

    def open_source(path: Path, own_name: str | None, own_facts: Stated) -> Dataset:
        facts = own_facts if is_edit_list(path) else {**stated, **own_facts}
        if "manifest" in stated and "manifest" in facts:
            facts = {**facts, "manifest": {**facts["manifest"], **stated["manifest"]}}
        return _open(dataset_path(path), own_name or name, facts, allow_outside, (*lists, root))

    try:
        return read_edit_list(root, open_source, allow_outside=allow_outside)
    except OSError as error:
        raise DatasetError(f"{root} cannot be read ({error.strerror or error}); check the path") from error


def looks_like_dataset(path: Path) -> bool:
    """Whether a format claims the path, even if it then fails to open."""
    path = path.expanduser()
    with suppress(DatasetError, StorageError):
        readable = is_remote(path) or os.access(path, os.R_OK)
        return readable and (
            is_edit_list(path) or any(candidate.detect(path) for _, candidate in _formats({}))
        )
    return False


def _read(root: Path, options: Mapping[str, Any]) -> Dataset:
    try:
        if not is_remote(root) and not root.exists():
            raise DatasetError(f"{root} does not exist; give the path of a dataset on this machine")
        faults: dict[str, str] = {}
        for module, candidate in _formats(faults):
            if module in options["stated"] or candidate.detect(root):  # `hdf5` names its format.
                dataset = _read_claimed(module, candidate, root, options)
                dataset.notes = (*dataset.notes, *faults.values())  # A broken format may have been meant.
                return dataset
        if not root.exists():  # Only now, since a web server may have files in a folder that it denies.
            raise DatasetError(f"{root} does not exist, or cannot be listed; check the bucket and the path")
        raise DatasetError(". Also, ".join([f"{root} is not a dataset; {_advice(root)}", *faults.values()]))
    except OSError as error:
        raise DatasetError(
            f"{error.filename or root} cannot be read ({error.strerror or error}); check its permissions"
        ) from error


def _read_claimed(module: str | None, claimant: Format, root: Path, options: Mapping[str, Any]) -> Dataset:
    # A file keeps its name and folder, since in the Hub's cache it is a link to a bare blob.
    resolved = root.resolve() if root.is_dir() else root.parent.resolve() / root.name
    try:
        return _call(claimant, resolved, options)
    except DatasetError:
        if module is not None:
            # Our readers claim any HDF5 file, say, and another package may know the layout within it.
            for other in outside_formats({}):
                if other.detect(root):
                    return _call(other, resolved, options)
        raise


def _call(reader: Format, path: Path, options: Mapping[str, Any]) -> Dataset:
    taken = inspect.signature(reader.read).parameters
    return reader.read(path, **{key: value for key, value in options.items() if key in taken})


def _formats(faults: dict[str, str]) -> Iterator[tuple[str | None, Format]]:
    """Each format, with the name of its module if it is built in. Broken plugins go into `faults`."""
    for module in FORMATS:
        yield module, importlib.import_module(f".formats.{module}", __package__)
    for plugin in outside_formats(faults):
        yield None, plugin
    yield _LAST_RESORT, importlib.import_module(f".formats.{_LAST_RESORT}", __package__)


def _advice(root: Path) -> str:
    """What to tell a user whose path no format claims."""
    formats = [each for _, each in _formats({})]
    nearby = []
    if not is_remote(root):  # A bucket's other folders may be forbidden, or huge.
        # Almost any parent has a video somewhere below it, so the last resort is asked only about children.
        nearby += [(parent, formats[:-1]) for parent in list(root.absolute().parents)[:4]]
    if root.is_dir():
        nearby += [(child, formats) for child in sorted(root.iterdir())[:100]]
    for other, candidates in nearby:
        with suppress(OSError):
            if any(each.detect(other) for each in candidates):
                return f"did you mean {other}?"
    if root.is_dir() and not any(root.iterdir()):
        return "the folder is empty, so check the path, or that its disk is mounted"
    return "expected " + ", or ".join(each.LOOKS_LIKE for each in formats)
