"""Finds the reader for a path. A format is a module with `detect(path)` and `read(path)`."""

import importlib
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from .catalogue import lookup
from .catalogue.fitting import fit
from .episode import Dataset
from .errors import DatasetError, StorageError
from .formats.outside import outside_formats
from .storage import dataset_path, is_remote

FORMATS = {
    "lerobot": "kinoloom.data_io.formats.lerobot",
    "something_something": "kinoloom.data_io.formats.videos.publishers.something_something",
    "epic_kitchens": "kinoloom.data_io.formats.videos.publishers.epic_kitchens",
    "panda": "kinoloom.data_io.formats.videos.publishers.panda",
    "ego4d": "kinoloom.data_io.formats.videos.publishers.ego4d",
    "droid": "kinoloom.data_io.formats.videos.publishers.droid",
    "agibot": "kinoloom.data_io.formats.videos.publishers.agibot",
    "rlds": "kinoloom.data_io.formats.rlds",
    "rlbench": "kinoloom.data_io.formats.rlbench",
    "rlbench-packages": "kinoloom.data_io.formats.rlbench.packages",
    "libero": "kinoloom.data_io.formats.dynamo_libero",
    "zarr": "kinoloom.data_io.formats.zarr",
    "hdf5": "kinoloom.data_io.formats.hdf5",
}
_LAST_RESORT = "kinoloom.data_io.formats.videos"
"""Many formats hold videos, so a plain folder of them is tried after all others, even other packages'."""


class Format(Protocol):
    LOOKS_LIKE: str
    """How a person would recognize such a dataset, for the message that none was found."""

    def detect(self, path: Path) -> bool: ...

    def read(self, path: Path) -> Dataset:
        """A format whose metadata names files also takes `allow_outside`, and hands it to `files.inside`."""


def open_dataset(
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    allow_outside: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a dataset of any known format. Only its metadata is read until an episode is used.

    `name` is an entry of the catalogue, which adds the rate, the order of the cameras, and the columns that
    make actions and state. A dataset whose files say which it is needs none.

    A path in the metadata that leads out of the dataset's folder is refused unless `allow_outside` is set.

    `path` may be a URL, such as s3://bucket/prefix. `storage_options` go to its fsspec driver, and hold for
    that bucket or host in this process until others are given.
    """
    entry = None if name is None else lookup(name)
    dataset = _read(dataset_path(path, storage_options), allow_outside)
    fit(dataset, entry)
    return dataset


def looks_like_dataset(path: Path) -> bool:
    """Whether a format claims the path, even if it then fails to open."""
    path = path.expanduser()
    with suppress(DatasetError, StorageError):
        readable = is_remote(path) or os.access(path, os.R_OK)
        return readable and any(candidate.detect(path) for candidate in _formats({}))
    return False


def _read(root: Path, allow_outside: bool) -> Dataset:
    try:
        if not is_remote(root) and not root.exists():
            raise DatasetError(f"{root} does not exist; give the path of a dataset on this machine")
        faults: dict[str, str] = {}
        for candidate in _formats(faults):
            if candidate.detect(root):
                dataset = _read_claimed(candidate, root, allow_outside)
                dataset.notes = (*dataset.notes, *faults.values())  # A broken format may have been meant.
                return dataset
        if not root.exists():  # Only now, since a web server may have files in a folder that it denies.
            raise DatasetError(f"{root} does not exist, or cannot be listed; check the bucket and the path")
        raise DatasetError(". Also, ".join([f"{root} is not a dataset; {_advice(root)}", *faults.values()]))
    except OSError as error:
        raise DatasetError(
            f"{error.filename or root} cannot be read ({error.strerror or error}); check its permissions"
        ) from error


def _read_claimed(candidate: Format, root: Path, allow_outside: bool) -> Dataset:
    def read(reader: Format) -> Dataset:
        takes_it = allow_outside and "allow_outside" in inspect.signature(reader.read).parameters
        # A file keeps its name and folder, since in the Hub's cache it is a link to a bare blob.
        place = root.resolve() if root.is_dir() else root.parent.resolve() / root.name
        return reader.read(place, **({"allow_outside": True} if takes_it else {}))

    try:
        return read(candidate)
    except DatasetError:
        # Our readers claim any HDF5 file, say, and another package may know the layout within it.
        ours = inspect.ismodule(candidate)
        if ours and (other := next((each for each in outside_formats({}) if each.detect(root)), None)):
            return read(other)
        raise


def _formats(faults: dict[str, str]) -> Iterator[Format]:
    for module in FORMATS.values():
        yield importlib.import_module(module)
    yield from outside_formats(faults)
    yield importlib.import_module(_LAST_RESORT)


def _advice(root: Path) -> str:
    formats = list(_formats({}))
    # Almost any parent has a video somewhere below it, so the last resort is asked only about children.
    nearby = [(parent, formats[:-1]) for parent in list(root.absolute().parents)[:4]]
    nearby = [] if is_remote(root) else nearby  # A bucket's other folders may be forbidden, or huge.
    nearby += [(child, formats) for child in (sorted(root.iterdir())[:100] if root.is_dir() else [])]
    for other, candidates in nearby:
        with suppress(OSError):
            if any(each.detect(other) for each in candidates):
                return f"did you mean {other}?"
    if root.is_dir() and not any(root.iterdir()):
        return "the folder is empty, so check the path, or that its disk is mounted"
    return "expected " + ", or ".join(each.LOOKS_LIKE for each in formats)
