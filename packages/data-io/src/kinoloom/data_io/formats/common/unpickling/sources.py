"""Bytes that are read a range at a time. None of these holds a file open."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

import fastdecode

from ....errors import DatasetError
from ....storage.reading import RESTORE

BLOSC_HEADER = struct.Struct("<4s3I")
"""Versions, flags and item size; then the bytes of the data, of a block and of the frame."""
_BLOSC_STORED = 0x02


class Source(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, start: int, count: int) -> bytes | memoryview:
        """The range must lie within `size`."""


@dataclass(frozen=True)
class Memory:
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, start: int, count: int) -> bytes:
        return self.data[start : start + count]


@dataclass(frozen=True)
class Span:
    """A part of another source."""

    source: Source
    start: int
    size: int

    def __post_init__(self) -> None:
        if min(self.start, self.size) < 0 or self.start + self.size > self.source.size:
            raise EOFError

    def read(self, start: int, count: int) -> bytes | memoryview:
        return self.source.read(self.start + start, count)


class File:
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
        self._file = file = File(path)
        self._kind, size, self._block, stored = BLOSC_HEADER.unpack(file.read(0, BLOSC_HEADER.size))
        self.size: int = size
        if self._kind[0] not in (1, 2) or not self._block:
            raise ValueError("it has no Blosc 1 header")
        if stored > file.size:
            raise DatasetError(f"{path} is cut off after {file.size:,} of its {stored:,} bytes; {RESTORE}")
        if self._kind[2] & _BLOSC_STORED:
            return
        count = -(-size // self._block)
        if BLOSC_HEADER.size + 4 * count > stored:
            raise ValueError("it has more blocks than bytes")
        self._starts = np.frombuffer(file.read(BLOSC_HEADER.size, 4 * count), "<u4").astype(np.int64)
        if (self._starts >= stored).any():
            raise ValueError("a block lies outside it")
        # Threads write their blocks in any order.
        edges = np.append(np.sort(self._starts), stored)
        self._stops = edges[edges.searchsorted(self._starts, "right")]

    def read(self, start: int, count: int) -> bytes | memoryview:
        if self._kind[2] & _BLOSC_STORED or not count:
            return self._file.read(BLOSC_HEADER.size + start, count)
        # A short last block cannot stand alone in a frame, so the one before it comes along.
        first = max(min(start // self._block, self.size // self._block - 1), 0)
        stop = -(-(start + count) // self._block)
        starts = self._starts[first:stop]
        low, high = int(starts.min()), int(self._stops[first:stop].max())
        head = BLOSC_HEADER.size + 4 * len(starts)
        size = min(stop * self._block, self.size) - first * self._block
        frame = (
            BLOSC_HEADER.pack(self._kind, size, self._block, head + high - low)
            + (starts - low + head).astype("<u4").tobytes()
            + self._file.read(low, high - low)
        )
        try:
            data = fastdecode.blosc_decompress(frame, threads=1)
        except fastdecode.DecodeError as error:
            raise DatasetError(f"{self._file.path}: {error}") from error
        return data[start - first * self._block :][:count]
