"""An object as a seekable file, fetched in blocks that the process keeps for a while."""

import copy
import errno
import io
import math
import os
from functools import lru_cache
from typing import Any

import fastdecode

from ..errors import StorageError
from .lru import LruCache
from .store import ObjectStore

_BLOCK = 64 << 10
_MAX_BLOCKS_AHEAD = 16
"""Reading ahead starts at none, and doubles while each request goes on from the last."""
_MAX_BLOCKS_PER_REQUEST = 128
"""Requests are kept short, so that a dropped connection costs little."""

_BLOCKS = LruCache[memoryview](64 << 20)


class RemoteFile(io.RawIOBase):
    """An object of a store, open for reading. It holds no connection, so it pickles and survives a fork."""

    failure: StorageError | None = None
    """What a read has raised, less its traceback. That would lead through HDF5 back to this file: a cycle
    that Python cannot collect, and that HDF5 crashes on at the exit."""

    def __init__(self, store: ObjectStore, key: str) -> None:
        self._store, self._key, self.name = store, key, store.origin + key
        entry = store.entry(key)
        if entry is None or entry.is_folder:
            code = errno.ENOENT if entry is None else errno.EISDIR
            raise OSError(code, os.strerror(code), self.name)
        self._size = entry.size
        # Without a version, what was read holds only until the dataset is opened again.
        self.version = (self.name, entry.size, entry.version or store.generation)
        self._position, self._next_block, self._ahead = 0, -1, 0

    def __repr__(self) -> str:
        return self.name  # h5py takes this for the file's name.

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self._store, self._key)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if (position := base + offset) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        data = self.read_at(self._size if size is None or size < 0 else size, self._position)
        self._position += len(data)
        return data

    def peek(self, size: int = 0) -> bytes:
        return self.read_at(max(size, 256), self._position)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def read_at(self, size: int, start: int) -> bytes:
        start, stop = int(start), min(int(start) + int(size), self._size)
        if start >= stop:
            return b""
        first, end = start // _BLOCK, math.ceil(stop / _BLOCK)
        blocks: list[memoryview] = []
        while (number := first + len(blocks)) < end:
            kept = _BLOCKS.find((self.version, number))
            blocks += self._fetch(number, end) if kept is None else [kept]
        blocks[-1] = blocks[-1][: stop - (end - 1) * _BLOCK]
        blocks[0] = blocks[0][start - first * _BLOCK :]
        return b"".join(blocks)

    def _fetch(self, first: int, end: int) -> list[memoryview]:
        """One request's worth of the blocks from `first` to `end`."""
        is_sequential = first == self._next_block
        self._ahead = min(max(2 * self._ahead, 1), _MAX_BLOCKS_AHEAD) if is_sequential else 0
        limit = min(
            max(end, first + self._ahead), first + _MAX_BLOCKS_PER_REQUEST, math.ceil(self._size / _BLOCK)
        )
        kept = (n for n in range(first + 1, limit) if _BLOCKS.find((self.version, n)) is not None)
        self._next_block = last = next(kept, limit)
        try:
            data = self._store.fetch(self._key, first * _BLOCK, min(last * _BLOCK, self._size), self._size)
        except StorageError as error:
            self.failure = copy.copy(error)
            raise
        base = 0 if len(data) == self._size else first  # Some servers send the whole object.
        blocks = [memoryview(data[at : at + _BLOCK]) for at in range(0, len(data), _BLOCK)]
        for number, block in enumerate(blocks, base):
            _BLOCKS.get((self.version, number), block.toreadonly)
        return blocks[first - base : min(last, end) - base]


def remote_video(store: ObjectStore, key: str) -> fastdecode.VideoReader:
    """A reader of a remote video. It is kept here, since fastdecode's own cache knows only local paths."""
    return _video(store, key, RemoteFile(store, key).version)


@lru_cache(maxsize=256)
def _video(store: ObjectStore, key: str, version: object) -> fastdecode.VideoReader:
    return fastdecode.VideoReader(RemoteFile(store, key))
