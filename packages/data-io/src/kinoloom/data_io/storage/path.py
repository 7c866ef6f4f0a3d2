"""A URL that behaves like a `pathlib.Path` which can only be read."""

import errno
import io
import os
import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import total_ordering
from pathlib import Path, PurePosixPath
from stat import S_IFDIR, S_IFREG
from typing import TYPE_CHECKING, Any

from kinoloom.runtime.paths import URL, local_path

from ..errors import DatasetError
from .store import ObjectInfo, store_at

if TYPE_CHECKING:
    # Readers are written for `Path`, whose internals differ too much among Pythons to inherit them.
    _Base = Path
else:
    _Base = object

_PASSWORD = re.compile(r"[^/]*:[^/]*@|[^/\[]*:(?!\d+(/|$)).*@", re.DOTALL)
"""Matches a password after a URL's scheme. Many of AWS's secret keys have a slash before the "@"."""


def is_remote(path: object) -> bool:
    """Whether `path` is a `RemotePath`, or the text of a URL."""
    if isinstance(path, str):
        return "://" in path and URL.match(path) is not None
    return isinstance(path, RemotePath)


def as_path(path: str | os.PathLike[str]) -> Path:
    """A `Path` for a local name or a `file://` URL, and a `RemotePath` for any other URL."""
    if isinstance(path, RemotePath):
        return path
    if not isinstance(path, str) or not is_remote(path):
        return Path(path)
    return local_path(path) if path.lower().startswith("file://") else RemotePath(path)


@total_ordering
class RemotePath(_Base):
    """A URL with the methods of `pathlib.Path` that read. Pickled, it takes its store's options along.

    It is no `os.PathLike`, so that a call meant for local files fails and does not look in "s3:".
    """

    def __init__(self, url: str) -> None:
        found = URL.match(url)
        assert found is not None
        scheme, host, key = found["scheme"].lower(), found["host"], found["key"]
        # The URL ends up in messages, indexes and run folders.
        has_web_secret = scheme in ("http", "https") and ("@" in host or "?" in host + key)
        if _PASSWORD.match(host + key) or has_web_secret:
            raise DatasetError(
                f"this {scheme}:// URL has a password or a query in it; give the plain address, and the "
                "credentials through fsspec's configuration"
            )
        if ":" in scheme:
            raise DatasetError(f"{scheme}:// is a chain of file systems; give the plain URL of the dataset")
        self.store = store_at(f"{scheme}://{host}")
        self._key = PurePosixPath(posixpath.normpath("/" + key.lstrip("/")))

    def _with(self, key: PurePosixPath) -> "RemotePath":
        other = object.__new__(RemotePath)
        other.store, other._key = self.store, key
        return other

    def __str__(self) -> str:
        return self.store.origin + self.key

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __hash__(self) -> int:
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __lt__(self, other: Any) -> bool:
        return self.parts < tuple(other.parts)

    def __truediv__(self, other: str | os.PathLike[str]) -> "RemotePath":
        """An absolute path starts at the bucket, so that remote metadata cannot name a local file."""
        return self._with(PurePosixPath("/" + posixpath.normpath(self._key / other).lstrip("/")))

    @property
    def key(self) -> str:
        """The path from the bucket or host, such as "/a/b", or "" for the bucket itself."""
        return str(self._key).rstrip("/")

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.store.origin, *self._key.parts[1:])

    @property
    def name(self) -> str:
        return self._key.name or self.store.origin.partition("://")[2]

    @property
    def stem(self) -> str:
        return self._key.stem or self.name

    @property
    def suffix(self) -> str:
        return self._key.suffix

    @property
    def parent(self) -> "RemotePath":
        return self._with(self._key.parent)

    @property
    def parents(self) -> list["RemotePath"]:
        return [self._with(key) for key in self._key.parents]

    def with_name(self, name: str) -> "RemotePath":
        return self._with(self._key.with_name(name))

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self._with(self._key.with_suffix(suffix))

    def is_relative_to(self, other: Any) -> bool:  # type: ignore[override]
        return isinstance(other, RemotePath) and self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> Any:  # type: ignore[override]
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not under {other}")
        return PurePosixPath(*self.parts[len(other.parts) :])

    def as_posix(self) -> str:
        return str(self)

    def resolve(self, strict: bool = False) -> "RemotePath":
        return self

    def absolute(self) -> "RemotePath":
        return self

    def expanduser(self) -> "RemotePath":
        return self

    def entry(self) -> ObjectInfo:
        if (entry := self.store.entry(self.key)) is None:
            raise self._error(errno.ENOENT)
        return entry

    def exists(self) -> bool:
        return self.store.entry(self.key) is not None

    def is_dir(self) -> bool:
        return (entry := self.store.entry(self.key)) is not None and entry.is_folder

    def is_file(self) -> bool:
        return (entry := self.store.entry(self.key)) is not None and not entry.is_folder

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """The kind and the size. The address stands in for the inode."""
        entry = self.entry()
        mode = S_IFDIR | 0o555 if entry.is_folder else S_IFREG | 0o444
        return os.stat_result((mode, hash(self) % 2**63, 0, 1, 0, 0, entry.size, 0, 0, 0))

    def names(self) -> list[str]:
        if not self.entry().is_folder:
            raise self._error(errno.ENOTDIR)
        return list(self.store.listing(self.key))

    def iterdir(self) -> Iterator["RemotePath"]:  # type: ignore[override]
        return (self / name for name in self.names())

    def glob(self, pattern: str) -> Iterator["RemotePath"]:  # type: ignore[override]
        first, slash, rest = pattern.partition("/")
        if first == "**":
            yield from self.glob(rest)
            for folder in self.glob("*/"):
                yield from folder.glob(pattern)
        elif not first:
            if self.is_dir():
                yield self
        else:
            names = [first]
            if re.search(r"[*?\[]", first):
                names = [name for name in self.names() if fnmatchcase(name, first)] if self.is_dir() else []
            for name in names:
                if slash:
                    yield from (self / name).glob(rest)
                elif (self / name).exists():
                    yield self / name

    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> Any:
        from .file import RemoteFile

        if mode not in ("r", "rb", "rt"):
            raise self._error(errno.EROFS)
        file = RemoteFile(self.store, self.key)
        return file if mode == "rb" else io.TextIOWrapper(io.BufferedReader(file), encoding, errors, newline)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        with self.open(encoding=encoding, errors=errors) as file:
            return str(file.read())

    def _error(self, number: int) -> OSError:
        return OSError(number, os.strerror(number), str(self))
