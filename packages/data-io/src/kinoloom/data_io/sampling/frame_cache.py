"""Decoded frames on local disk, shared by every process that names the same folder.

The cache is one sparse file of the size that the user sets:

    head      8 bytes: how many bytes were ever put into the ring
    index     buckets of 16 entries, each an 8-byte tag of a key and the 8-byte position of its record
    ring      records, each an 8-byte checksum and then the pixels; new ones overwrite the oldest

The checksum covers the key as well as the pixels. A record that is overwritten, half written or another
frame's fails it and counts as a miss, so readers take no lock and a kill needs no repair.
"""

import fcntl
import os
import struct
import threading
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_128_intdigest

from fastdecode import _native

from ..episode import Size
from ..storage import local_path

FORMAT_VERSION = 1
MIN_BYTES = 1 << 20

_WORD = struct.Struct("<Q")
_BUCKET = struct.Struct("<32Q")
_ENTRY = struct.Struct("<QQ")
_HEAD_BYTES = 4096
_RING_BYTES_PER_BUCKET = 32 << 10


class FrameCache:
    """Keeps frames at training size in `folder`, in at most `max_bytes`. It pickles, and survives a fork.

    Opening a folder with another `max_bytes` than before starts it afresh.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        if max_bytes < MIN_BYTES:
            raise ValueError(f"a frame cache needs at least {MIN_BYTES} bytes, not {max_bytes}")
        self._folder, self._max_bytes = local_path(folder).expanduser().absolute(), int(max_bytes)
        self._buckets = self._max_bytes // _RING_BYTES_PER_BUCKET
        self._ring_start = _HEAD_BYTES + self._buckets * _BUCKET.size
        self._ring_bytes = self._max_bytes // 4096 * 4096 - self._ring_start
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"frames-v{FORMAT_VERSION}-{self._max_bytes}.cache"
        for other in self._folder.glob("frames-v*-*.cache"):
            if other != path:
                warnings.warn(
                    f"removing {other}, a frame cache of another size; give each size its own folder",
                    stacklevel=2,
                )
                other.unlink(missing_ok=True)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
        weakref.finalize(self, os.close, self._file)
        self._locks: dict[int, threading.Lock] = {}
        self._writable = True
        # Another build of the decoder may round colours differently.
        self._decoder = xxh3_128_intdigest(Path(_native.__file__).read_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCache, (self._folder, self._max_bytes)

    def frames(
        self,
        source: str,
        steps: NDArray[np.int64],
        size: Size,
        decode: Callable[[NDArray[np.int64]], NDArray[np.uint8]],
    ) -> NDArray[np.uint8]:
        """[N, H, W, 3] frames of `source`. `decode` gives those that are not stored yet.

        `source` must change whenever `decode` would give other pixels for the same step and size.
        """
        prefix = f"{self._decoder}:{size[0]}x{size[1]}:{source}:".encode(errors="surrogateescape")
        keys = [xxh3_128_intdigest(b"%b%d" % (prefix, step)) for step in steps.tolist()]
        frames = np.empty((len(keys), *size, 3), np.uint8)
        missing = [i for i, key in enumerate(keys) if not self._read(key, frames[i].data)]
        if missing:
            frames[missing] = decode(steps[missing])
            self._store({keys[i]: frames[i].data for i in missing})
        return frames

    def _bucket(self, key: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        offset = _HEAD_BYTES + (key >> 64) % self._buckets * _BUCKET.size
        words = _BUCKET.unpack(os.pread(self._file, _BUCKET.size, offset).ljust(_BUCKET.size, b"\0"))
        return offset, words[0::2], words[1::2]

    def _read(self, key: int, pixels: memoryview) -> bool:
        _, tags, positions = self._bucket(key)
        if _tag(key) not in tags:
            return False
        offset = self._ring_start + positions[tags.index(_tag(key))] % self._ring_bytes
        checksum = bytearray(_WORD.size)
        os.preadv(self._file, [checksum, pixels], offset)
        return checksum == _checksum(key, pixels)

    def _store(self, frames: dict[int, memoryview]) -> None:
        if not self._writable:
            return
        # The file lock keeps other processes out, but not this one's threads.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX)
                try:
                    for key, pixels in frames.items():
                        self._append(key, pixels)
                finally:
                    fcntl.lockf(self._file, fcntl.LOCK_UN)
            except OSError as error:
                self._writable = False
                warnings.warn(
                    f"the frame cache in {self._folder} takes no more frames ({error.strerror}); "
                    "put it on a local disk with room, or make it smaller",
                    stacklevel=3,
                )

    def _append(self, key: int, pixels: memoryview) -> None:
        length = _WORD.size + pixels.nbytes
        if length > self._ring_bytes:
            return
        position = int.from_bytes(os.pread(self._file, _WORD.size, 0), "little") % 2**62
        if position % self._ring_bytes + length > self._ring_bytes:
            position += -position % self._ring_bytes
        os.pwrite(self._file, _WORD.pack(position + length), 0)
        os.pwritev(
            self._file, [_checksum(key, pixels), pixels], self._ring_start + position % self._ring_bytes
        )
        offset, tags, positions = self._bucket(key)
        if _tag(key) in tags:
            slot = tags.index(_tag(key))
        else:
            slot = tags.index(0) if 0 in tags else positions.index(min(positions))
        os.pwrite(self._file, _ENTRY.pack(_tag(key), position), offset + slot * _ENTRY.size)


def _tag(key: int) -> int:
    """Never 0, which marks an empty entry."""
    return key % 2**64 | 1


def _checksum(key: int, pixels: memoryview) -> bytes:
    return xxh3_64_digest(pixels, seed=key % 2**64)
