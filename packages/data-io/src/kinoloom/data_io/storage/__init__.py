"""What readers need of a file beyond `pathlib`, the same for a local path and for a URL.

`path` is the stand-in for a `Path`, `file` reads an object by range, `store` asks fsspec and keeps its
listings, and `retries` decides what is tried again. fsspec is imported only once a URL is used.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kinoloom.runtime import paths

from ..errors import DatasetError
from .path import RemotePath as RemotePath
from .path import as_path as as_path
from .path import is_remote as is_remote

if TYPE_CHECKING:
    import fastdecode

ReadAt = Callable[[int, int], bytes]
"""Takes a size and an offset, and returns the bytes there, as `os.pread` does."""

local_path = partial(paths.local_path, error_type=DatasetError)
"""The `Path` of an output or a cache. A URL raises `DatasetError`."""

_T = TypeVar("_T")
_R = TypeVar("_R")
_THREADS = 16


def dataset_path(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Path:
    """The path of a dataset that is about to be opened. What the process knew of a URL is learnt afresh."""
    if isinstance(root := as_path(path).expanduser(), RemotePath):
        root.store.refresh(root.key, options)
    return root


def scandir(folder: Path) -> AbstractContextManager[Iterable["os.DirEntry[str] | Path"]]:
    """`os.scandir` for any path. The entries have `name` and `is_dir()`."""
    return nullcontext(list(folder.iterdir())) if isinstance(folder, RemotePath) else os.scandir(folder)


def listdir(folder: Path) -> list[str]:
    return folder.names() if isinstance(folder, RemotePath) else os.listdir(folder)  # noqa: PTH208


def lexists(path: Path) -> bool:
    return path.exists() if isinstance(path, RemotePath) else os.path.lexists(path)


def is_file(path: str) -> bool:
    return as_path(path).is_file() if is_remote(path) else os.path.isfile(path)  # noqa: PTH113


def open_binary(path: str, buffering: int = -1) -> Any:
    """Open a file by its name or URL, for code in which a `Path` would cost as much as the read."""
    return as_path(path).open("rb") if is_remote(path) else open(path, "rb", buffering)  # noqa: PTH123


def open_ranges(path: str) -> tuple[ReadAt, Callable[[], None]]:
    """Open a file, and return a function that reads any range of it and one that closes it."""
    if is_remote(path):
        file = RemotePath(path).open("rb")
        return file.read_at, file.close
    descriptor = os.open(path, os.O_RDONLY)
    return partial(os.pread, descriptor), partial(os.close, descriptor)


def open_video(path: str | Path) -> "fastdecode.VideoReader":
    if is_remote(path):
        from .file import remote_video

        remote = RemotePath(str(path))
        return remote_video(remote.store, remote.key)
    import fastdecode

    return fastdecode.VideoReader(path)


@contextmanager
def open_for_library(path: str | Path) -> Iterator[Any]:
    """What to give Arrow, HDF5 or FFmpeg: a local file's name, or else a file object."""
    source = RemotePath(str(path)).open("rb") if is_remote(path) else os.fspath(path)
    with reraise_storage_error(source):
        yield source


@contextmanager
def reraise_storage_error(source: object) -> Iterator[None]:
    """Raise the `StorageError` that a read of the file `source` met within the block, if any.

    A library may turn it into an error of its own, or take it for the end of the file.
    """
    try:
        yield
    finally:
        if failure := getattr(source, "failure", None):
            raise copy.copy(failure) from None  # The error that the file keeps must gain no traceback.


def map_concurrently(work: Callable[[_T], _R], items: Iterable[_T], root: Path) -> Iterator[_R]:
    """`map`, with several requests under way at once where `root` is remote."""
    if not is_remote(root):
        yield from map(work, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_THREADS) as pool:
        yield from pool.map(work, items)
