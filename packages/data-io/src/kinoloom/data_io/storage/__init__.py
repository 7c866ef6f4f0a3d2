"""What readers need of a file beyond `pathlib`, the same for a local path and for a URL.

`path` is the stand-in for a `Path`, `store` asks fsspec and keeps its listings, `failures` decides what is
tried again, and `file` reads by range. `store` and `file` are imported only once a URL is used.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import DatasetError
from .path import RemotePath as RemotePath
from .path import as_path as as_path
from .path import is_remote as is_remote

if TYPE_CHECKING:
    import fastdecode

ReadAt = Callable[[int, int], bytes]
"""From a size and an offset to the bytes there, as `os.pread` has it."""

_T = TypeVar("_T")
_R = TypeVar("_R")
_THREADS = 16


def dataset_path(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Path:
    """For a dataset that is about to be opened. What the process knew of a URL is learnt afresh."""
    if isinstance(root := as_path(path).expanduser(), RemotePath):
        root.store.refresh(root.key, options)
    return root


def local_path(path: str | os.PathLike[str]) -> Path:
    """For anything but a dataset that is read."""
    if is_remote(found := as_path(path)):
        raise DatasetError(
            f"{found} is a URL, which only a dataset that is read may be; use a local path, and copy it"
        )
    return found


def scandir(folder: Path) -> AbstractContextManager[Iterable["os.DirEntry[str] | Path"]]:
    """Entries that have `name` and `is_dir()`."""
    return nullcontext(list(folder.iterdir())) if isinstance(folder, RemotePath) else os.scandir(folder)


def listdir(folder: Path) -> list[str]:
    return folder.names() if isinstance(folder, RemotePath) else os.listdir(folder)  # noqa: PTH208


def lexists(path: Path) -> bool:
    return path.exists() if isinstance(path, RemotePath) else os.path.lexists(path)


def is_file(path: str) -> bool:
    return as_path(path).is_file() if is_remote(path) else os.path.isfile(path)  # noqa: PTH113


def open_binary(path: str, buffering: int = -1) -> Any:
    """For hot paths, on which a `Path` costs as much as the read."""
    return as_path(path).open("rb") if is_remote(path) else open(path, "rb", buffering)  # noqa: PTH123


def open_ranges(path: str) -> tuple[ReadAt, Callable[[], None]]:
    """A way to read without a position, and one to close the file."""
    if is_remote(path):
        from .file import RemoteFile

        file = RemoteFile(RemotePath(path))
        return file.read_at, file.close
    descriptor = os.open(path, os.O_RDONLY)
    return partial(os.pread, descriptor), partial(os.close, descriptor)


def open_video(path: str | Path) -> "fastdecode.VideoReader":
    if is_remote(path):
        from .file import remote_video

        return remote_video(RemotePath(str(path)))
    import fastdecode

    return fastdecode.VideoReader(path)


def for_library(path: str | Path) -> AbstractContextManager[Any]:
    """What to give Arrow, HDF5 or FFmpeg: a local file's name, or else a file object."""
    return _watched(RemotePath(str(path))) if is_remote(path) else nullcontext(os.fspath(path))


@contextmanager
def _watched(path: RemotePath) -> Iterator[Any]:
    with outage_raised(file := path.open("rb")):
        yield file


@contextmanager
def outage_raised(source: object) -> Iterator[None]:
    """A library may turn a failed read of `source` into an error of its own, or take it for the end."""
    try:
        yield
    finally:
        if failure := getattr(source, "failure", None):
            raise copy.copy(failure) from None  # Its own must gain no traceback.


def overlapped(work: Callable[[_T], _R], items: Iterable[_T], root: Path) -> Iterator[_R]:
    """`map`, with several requests under way at once where `root` is remote."""
    if not is_remote(root):
        yield from map(work, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_THREADS) as pool:
        yield from pool.map(work, items)
