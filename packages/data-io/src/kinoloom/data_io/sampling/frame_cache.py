"""Decoded frames on local disk, shared by every process that names the same folder.

The cache is one sparse file of the size that the user sets:

    head      8 bytes: how many bytes were ever put into the ring
    index     buckets of 16 entries, each an 8-byte tag of a key and the 8-byte position of its record
    ring      records, each an 8-byte checksum and then the pixels, or a digest; new ones overwrite the oldest

The checksum covers the key as well as the pixels. A record that is overwritten, half written or another
frame's fails it and counts as a miss, so readers take no lock and a kill needs no repair.
"""

import fcntl
import os
import struct
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_128_digest, xxh3_128_intdigest

from fastdecode import _native

from ..episode import Episode, Size
from ..errors import DatasetError
from ..storage import local_path

FORMAT_VERSION = 1
MIN_BYTES = 1 << 20

_WORD = struct.Struct("<Q")
_BUCKET = struct.Struct("<32Q")
_ENTRY = struct.Struct("<QQ")
_HEAD_BYTES = 4096
_RING_BYTES_PER_BUCKET = 32 << 10
_RUN_FRAMES, _RUN_BYTES = 128, 32 << 20
"""The most that is decoded around a missing frame."""

_KEPT_SOURCES = 20_000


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
        self._sources: dict[str, str] = {}
        self._writable = True
        self._run_bytes_left = self._ring_bytes
        """Frames that are overwritten before their use are wasted, so runs fill the ring once at most."""
        # Another build of the decoder may round colours differently.
        self._decoder = str(xxh3_128_intdigest(Path(_native.__file__).read_bytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCache, (self._folder, self._max_bytes)

    def source_of(self, episode: Episode, camera: str) -> str | None:
        """What a camera's frames are kept under, or None if its format cannot tell when they change.

        A video goes by its digest, so a move or a copy finds its frames. That is noted under its fingerprint,
        to be read only once. Other pictures would have to be decoded for a digest, and go by fingerprint.
        """
        if not (fingerprint := episode.fingerprint(camera)):
            return None
        if known := self._sources.get(fingerprint):
            return known
        key, digest = xxh3_128_intdigest(_encoded(f"{self._decoder}:{fingerprint}")), bytearray(16)
        if not self._read(key, memoryview(digest)):
            try:
                source = episode.digest(camera) if self._writable and episode.video(camera) else fingerprint
            except (DatasetError, OSError):  # The damage may lie in other frames than the wanted ones.
                return fingerprint
            digest[:] = xxh3_128_digest(_encoded(source))
            self._store({key: memoryview(digest)})
        if len(self._sources) < _KEPT_SOURCES:
            self._sources[fingerprint] = digest.hex()
        return digest.hex()

    def frames(
        self,
        source: str,
        steps: NDArray[np.int64],
        size: Size,
        decode: Callable[[NDArray[np.int64]], NDArray[np.uint8]],
        length: int | None = None,
    ) -> NDArray[np.uint8]:
        """[N, H, W, 3] frames of `source`. `decode` gives those that are not stored yet.

        `source` must change whenever `decode` would give other pixels for the same step and size. Given its
        `length`, the run of frames around a missing one is stored too, as in a video or a chunk a run costs
        little more than one frame.
        """
        keys = self._keys(source, steps.tolist(), size)
        frames = np.empty((len(keys), *size, 3), np.uint8)
        missing = [i for i, key in enumerate(keys) if not self._read(key, frames[i].data)]
        if missing and length is not None and self._writable and self._run_bytes_left > 0:
            with suppress(DatasetError):  # The damage may lie in other frames than the wanted ones.
                frames[missing] = self._fill_runs(source, steps[missing], size, decode, length)
                return frames
        if missing:
            frames[missing] = decode(steps[missing])
            self._store({keys[i]: frames[i].data for i in missing})
        return frames

    def stored(
        self, sources: Sequence[str | None], steps: NDArray[np.int64], size: Size
    ) -> tuple[NDArray[np.uint8], list[int]]:
        """[B, N, H, W, 3] frames at the [B, N] `steps` of B sources, and the rows that are not whole."""
        frames, missing = np.empty((*steps.shape, *size, 3), np.uint8), []
        pixels, length = frames.reshape(-1).data, 3 * size[0] * size[1]
        for row, (source, wanted) in enumerate(zip(sources, steps.tolist(), strict=True)):
            if source is None:
                missing.append(row)
                continue
            start = row * len(wanted) * length
            for key in self._keys(source, wanted, size):
                if not self._read(key, pixels[start : start + length]):
                    missing.append(row)
                    break
                start += length
        return frames, missing

    def holds(self, count: int, size: Size) -> bool:
        """Whether there is room for that many frames."""
        return count * (_WORD.size + 3 * size[0] * size[1]) <= self._ring_bytes

    def _keys(self, source: str, steps: list[int], size: Size) -> list[int]:
        prefix = _encoded(f"{self._decoder}:{size[0]}x{size[1]}:{source}:")
        return [xxh3_128_intdigest(b"%b%d" % (prefix, step)) for step in steps]

    def _fill_runs(
        self,
        source: str,
        steps: NDArray[np.int64],
        size: Size,
        decode: Callable[[NDArray[np.int64]], NDArray[np.uint8]],
        length: int,
    ) -> NDArray[np.uint8]:
        run = min(_RUN_FRAMES, max(_RUN_BYTES // (3 * size[0] * size[1]), 1))
        frames = np.empty((len(steps), *size, 3), np.uint8)
        for number in np.unique(steps // run).tolist():
            whole = np.arange(number * run, min((number + 1) * run, length))
            self._run_bytes_left -= len(whole) * frames[0].nbytes
            decoded, within = np.ascontiguousarray(decode(whole)), steps // run == number
            keys = self._keys(source, whole.tolist(), size)
            self._store({key: frame.data for key, frame in zip(keys, decoded, strict=True)})
            frames[within] = decoded[steps[within] % run]
        return frames

    def _bucket(self, key: int) -> tuple[int, bytes]:
        offset = _HEAD_BYTES + (key >> 64) % self._buckets * _BUCKET.size
        return offset, os.pread(self._file, _BUCKET.size, offset).ljust(_BUCKET.size, b"\0")

    def _read(self, key: int, pixels: memoryview) -> bool:
        _, bucket = self._bucket(key)
        entry = bucket.find(_WORD.pack(_tag(key)))
        if entry % _ENTRY.size:  # Also where it is not found.
            return False
        offset = self._ring_start + _ENTRY.unpack_from(bucket, entry)[1] % self._ring_bytes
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
        offset, bucket = self._bucket(key)
        words = _BUCKET.unpack(bucket)
        tags, positions = words[0::2], words[1::2]
        if _tag(key) in tags:
            slot = tags.index(_tag(key))
        else:
            slot = tags.index(0) if 0 in tags else positions.index(min(positions))
        os.pwrite(self._file, _ENTRY.pack(_tag(key), position), offset + slot * _ENTRY.size)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _tag(key: int) -> int:
    """Never 0, which marks an empty entry."""
    return key % 2**64 | 1


def _checksum(key: int, pixels: memoryview) -> bytes:
    return xxh3_64_digest(pixels, seed=key % 2**64)
