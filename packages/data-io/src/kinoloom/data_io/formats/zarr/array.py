"""One array of a store: its metadata in either version of zarr, and its rows."""

import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

import fastdecode

from ...errors import DatasetError, StorageError
from ...storage.lru import LruCache
from ...storage.reading import RESTORE
from ..common.chunks import blosc_rows, read_rows
from . import codecs
from .stores import METADATA, ZarrStore

_CHUNKS = LruCache[NDArray[Any]](256 << 20)
_LARGE_BYTES = 1 << 20
"""A blosc chunk of pictures beyond this is decoded in part, and not cached."""
_NARROW_ROW_BYTES, _LARGE_NARROW_BYTES = 4096, 32 << 20
"""A chunk of narrow rows serves many episodes, and so is cached up to a larger size."""
_PROBED_BYTES = 64 << 20
_ABSENT = 2**64 - 1
_NUMERIC = re.compile(r"[<>|]?[biuf][1248]|bool|u?int(8|16|32|64)|float(16|32|64)")


class UnsupportedArray(DatasetError):
    """An array that is sound, but does not hold numbers for each step."""


def open_array(store: ZarrStore, key: str) -> "ZarrArray | None":
    """The array at `key`, or None for a group."""
    for name in METADATA:
        if store.fingerprint(f"{key}/{name}"):
            try:
                metadata = json.loads(store.read(f"{key}/{name}"))
                return None if metadata.get("node_type") == "group" else ZarrArray(store, key, metadata)
            except DatasetError:
                raise
            except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, zlib.error) as error:
                store.refuse_lfs_pointer(f"{key}/{name}")
                raise DatasetError(f"{store.path}/{key}/{name} is damaged ({error!r}); {RESTORE}") from None
    raise DatasetError(f"{store.path}/{key}/.zarray is missing; {RESTORE}, with its hidden files")


class ZarrArray:
    def __init__(self, store: ZarrStore, key: str, metadata: dict[str, Any]) -> None:
        self._store, self.key = store, key
        self.version = int(metadata["zarr_format"])
        self.shape = tuple(map(int, metadata["shape"]))
        self._axes = list(range(len(self.shape)))
        """The order in which a chunk stores its axes."""
        self._codecs: list[dict[str, Any]] = []
        self._shard: dict[str, Any] | None = None
        self._prefix = ""
        if self.version == 2:
            self._describe_v2(metadata)
        else:
            self._describe_v3(metadata)
        if unknown := [codec["id"] for codec in self._codecs if codec["id"] not in codecs.KNOWN]:
            raise DatasetError(f"{self} has the codec {unknown[0]!r}, which is not read; save it with blosc")
        if not self.shape:
            raise UnsupportedArray(f"{self} is a single number")
        if len(self.chunk) != len(self.shape) or min(self.chunk) < 1 or min(self.shape) < 0:
            raise ValueError(f"chunks of {self.chunk} in an array of {self.shape}")
        fill = metadata.get("fill_value") or 0
        if isinstance(fill, str) and fill.startswith("0x"):
            fill = np.frombuffer(bytes.fromhex(fill[2:]), self.dtype.newbyteorder(">"))[0]
        self.fill = np.array(float(fill) if isinstance(fill, str) else fill, self.dtype)
        self._described = json.dumps(metadata)
        self._left_out: dict[tuple[int, ...], bool] = {}
        row_bytes = math.prod(self.chunk[1:]) * self.dtype.itemsize
        self._decodes_in_part = (
            row_bytes * self.chunk[0]
            > (_LARGE_BYTES if row_bytes > _NARROW_ROW_BYTES else _LARGE_NARROW_BYTES)
            and [codec["id"] for codec in self._codecs] == ["blosc"]
            and self._axes == sorted(self._axes)
        )

    def _describe_v2(self, metadata: dict[str, Any]) -> None:
        self.dtype = self._numeric(metadata["dtype"])
        self.chunk = self.file_shape = tuple(map(int, metadata["chunks"]))
        self._separator = _separator(metadata.get("dimension_separator") or ".")
        self._codecs = [
            codec for codec in (*(metadata.get("filters") or ()), metadata["compressor"]) if codec
        ]
        if metadata.get("order") == "F":
            self._axes.reverse()

    def _describe_v3(self, metadata: dict[str, Any]) -> None:
        self.dtype = self._numeric(metadata["data_type"])
        grid = metadata["chunk_grid"]["configuration"]
        self.chunk = self.file_shape = tuple(map(int, grid["chunk_shape"]))
        keys = metadata["chunk_key_encoding"]
        is_default = keys["name"] == "default"
        self._separator = _separator(
            keys.get("configuration", {}).get("separator", "/" if is_default else ".")
        )
        self._prefix = f"c{self._separator}" if is_default else ""
        chain = metadata["codecs"]
        if [codec["name"] for codec in chain] == ["sharding_indexed"]:
            shard = self._shard = chain[0]["configuration"]
            self.chunk, chain = tuple(map(int, shard["chunk_shape"])), shard["codecs"]
        for codec in chain:
            name, settings = codec["name"], codec.get("configuration", {})
            if name == "transpose":
                self._axes = [self._axes[axis] for axis in settings["order"]]
            elif name == "bytes":
                self.dtype = self.dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
            else:
                self._codecs.append(settings | {"id": name.removeprefix("numcodecs.")})

    def _numeric(self, name: Any) -> np.dtype[Any]:
        if not isinstance(name, str) or not _NUMERIC.fullmatch(name):
            raise UnsupportedArray(f"{self} holds {name}, not numbers")
        return np.dtype(name)

    def rows(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """Rows in any order. A chunk that was lost raises `DatasetError`."""
        return read_rows(self.shape, self.chunk, self.dtype, rows, partial(self._load, self._refuse_lost))

    def rows_or_fill(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        return read_rows(self.shape, self.chunk, self.dtype, rows, partial(self._load, lambda place: None))

    def is_absent(self, place: tuple[int, ...]) -> bool:
        return self._store.fingerprint(self._key(place)) is None

    def require_chunks(self, start: int, stop: int) -> None:
        """Raise if a chunk of these rows was lost, without decoding the others."""
        for place in filter(self.is_absent, self._places(start, stop)):
            self._refuse_lost(place)

    def _may_be_left_out(self, across: tuple[int, ...]) -> bool:
        """Tells a chunk that zarr left out, because it was all fill value, from one that was lost.

        It may be if all chunks at its place across the rows are absent, or a stored row there is all fill.
        """
        height, probed = self.file_shape[0], 0
        part = [slice(n * side, (n + 1) * side) for n, side in zip(across, self.file_shape[1:], strict=True)]
        for band in range(math.ceil(self.shape[0] / height)):
            if self.is_absent((band, *across)):
                continue
            for start in range(band * height, min((band + 1) * height, self.shape[0]), self.chunk[0]):
                rows = np.arange(start, min(start + self.chunk[0], self.shape[0]))
                probed += len(rows) * math.prod(self.shape[1:]) * self.dtype.itemsize or 1
                try:
                    values = self.rows_or_fill(rows)[:, *part].reshape(len(rows), -1)
                except DatasetError:
                    continue
                if (np.isnan(values) if np.isnan(self.fill) else values == self.fill).all(axis=1).any():
                    return True
                if height == 1 or probed > _PROBED_BYTES:  # A chunk of one such row would not be stored.
                    return False
        return not probed

    def _refuse_lost(self, absent: tuple[int, ...]) -> None:
        if (across := absent[1:]) not in self._left_out:
            self._left_out[across] = self._may_be_left_out(across)
        if not self._left_out[across]:
            raise DatasetError(
                f"{self._store.path}/{self._key(absent)} is missing, and no stored row is all {self.fill} "
                f"as its rows would be; {RESTORE}"
            )

    def _places(self, start: int, stop: int) -> Iterator[tuple[int, ...]]:
        """The place in the grid of each file that holds a part of these rows."""
        bands = range(start // self.file_shape[0], math.ceil(stop / self.file_shape[0]))
        others = [range(math.ceil(a / b)) for a, b in zip(self.shape[1:], self.file_shape[1:], strict=True)]
        return itertools.product(bands if start < stop else (), *others)

    def absent_files(self, start: int, stop: int) -> Iterator[str]:
        return map(self._key, filter(self.is_absent, self._places(start, stop)))

    def fingerprint(self, start: int, stop: int) -> str:
        keys = map(self._key, self._places(start, stop))
        fingerprints = "".join(str(self._store.fingerprint(key)) for key in keys)
        return xxhash.xxh3_128_hexdigest(
            f"{self}{self._described}{start}:{stop}{fingerprints}".encode(errors="replace")
        )

    def _key(self, place: Iterable[int]) -> str:
        return f"{self.key}/{self._prefix}{self._separator.join(map(str, place))}"

    def _load(
        self, if_absent: Callable[[tuple[int, ...]], None], place: tuple[int, ...], rows: NDArray[np.int64]
    ) -> NDArray[Any]:
        counts = [outer // inner for outer, inner in zip(self.file_shape, self.chunk, strict=True)]
        key = self._key(outer := tuple(n // count for n, count in zip(place, counts, strict=True)))
        try:
            fingerprint = self._store.fingerprint(key)
            span = None if fingerprint is None else self._span(key, place, counts)
            if span is not None and self._decodes_in_part:
                return blosc_rows(self._blosc_reader(key, *span), self.chunk, self.dtype, rows)
            if span is not None:
                return _CHUNKS.get((fingerprint, span, self._described), partial(self._decode, key, span))[
                    rows
                ]
        except DatasetError as error:
            raise DatasetError(f"{self}: {error}") from None
        except StorageError:
            raise
        except Exception as error:  # Each codec has its own kinds of error.
            self._store.refuse_lfs_pointer(key)
            raise DatasetError(
                f"{self._store.path}/{key} is cut off or damaged ({error}); {RESTORE}"
            ) from None
        if fingerprint is None:
            if_absent(outer)
        return np.broadcast_to(self.fill, (len(rows), *self.chunk[1:]))

    def _blosc_reader(self, key: str, start: int, size: int) -> fastdecode.BloscReader:
        """Of a large file, only the blocks that are asked for are read."""
        size = self._store.seekable_bytes(key) if size < 0 else size
        if size <= _LARGE_BYTES or self._store.seekable_bytes(key) < 0:
            return fastdecode.BloscReader(self._store.read(key, start, size))
        return fastdecode.BloscReader(lambda at, count: self._store.read(key, start + at, count), size)

    def _span(self, key: str, place: tuple[int, ...], counts: list[int]) -> tuple[int, int] | None:
        """Where a chunk lies in its file. A shard has a table of that at one of its ends."""
        if self._shard is None:
            return 0, -1
        has_checksum = any(codec["name"] == "crc32c" for codec in self._shard["index_codecs"])
        size = 16 * math.prod(counts) + 4 * has_checksum
        data = self._store.read(key, 0 if self._shard.get("index_location") == "start" else -size, size)
        table = np.frombuffer(codecs.decode({"id": "crc32c"}, data) if has_checksum else data, "<u8")
        start, size = table.reshape(*counts, 2)[*np.mod(place, counts)].tolist()
        return None if start == _ABSENT else (start, size)

    def _decode(self, key: str, span: tuple[int, int]) -> NDArray[Any]:
        data: Any = self._store.read(key, *span)
        for codec in reversed(self._codecs):
            data = codecs.decode(codec, data)
        flat = np.frombuffer(np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data, self.dtype)
        return flat.reshape([self.chunk[axis] for axis in self._axes]).transpose(np.argsort(self._axes))

    def __str__(self) -> str:
        return f"{self._store.path}/{self.key}"


def _separator(text: str) -> str:
    if text not in (".", "/"):
        raise ValueError(f"the separator {text!r}")
    return text
