"""Bytes that are read a range at a time. None of these holds a file open."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import fastdecode

from ....errors import DatasetError
from ....storage.reading import RESTORE


class ByteSource(Protocol):
    """Bytes of a known size, read by range."""

    @property
    def size(self) -> int: ...

    def read(self, start: int, count: int) -> bytes | memoryview:
        """The range must lie within `size`."""


@dataclass(frozen=True)
class MemoryBytes:
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, start: int, count: int) -> bytes:
        return self.data[start : start + count]


@dataclass(frozen=True)
class ByteSpan:
    """A part of another source."""

    source: ByteSource
    start: int
    size: int

    def __post_init__(self) -> None:
        if min(self.start, self.size) < 0 or self.start + self.size > self.source.size:
            raise EOFError

    def read(self, start: int, count: int) -> bytes | memoryview:
        return self.source.read(self.start + start, count)


class FileBytes:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self.open() as file:
            self.size = file.seek(0, 2)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except FileNotFoundError:
            raise DatasetError(f"{self.path} is missing; {RESTORE}") from None
        except OSError as error:
            raise DatasetError(f"{self.path} cannot be read ({error.strerror or error}); {RESTORE}") from None

    def read(self, start: int, count: int) -> bytes:
        with self.open() as file:
            file.seek(start)
            data = file.read(count)
        if len(data) != count:
            raise DatasetError(f"{self.path} is cut off; {RESTORE}")
        return data


class BloscFile:
    """The data in a file of one Blosc 1 frame. A read decompresses only the blocks that it touches."""

    def __init__(self, path: Path) -> None:
        self._path, file = path, FileBytes(path)
        try:
            self._reader = fastdecode.BloscReader(file.read, file.size)
        except fastdecode.DecodeError as error:
            raise DatasetError(
                f"{path} is cut off, damaged or of another format ({error}); {RESTORE}"
            ) from None
        self.size = self._reader.size

    def read(self, start: int, count: int) -> memoryview:
        try:
            return self._reader.read(start, count)
        except fastdecode.DecodeError as error:
            raise DatasetError(f"{self._path}: {error}") from error
