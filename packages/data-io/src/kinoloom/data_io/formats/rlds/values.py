"""The values of chosen steps, out of the lists in which a record keeps all steps together."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...storage import ReadAt
from ...storage.lru import LruCache
from . import records
from .info import Feature

_BOUNDS = LruCache[NDArray[np.int64]](128 << 20)
"""Where each step's value lies in the lists that were read last."""

_MAX_VALUE_BYTES = 1 << 30


@dataclass
class EpisodeRecord:
    """One episode in an open file. Damage raises `ValueError`."""

    file: ReadAt
    fingerprint: str
    """The fingerprint of the file."""
    start: int
    length: int
    slots: Mapping[str, int]
    lists: NDArray[np.uint32]
    """[slots, 3]: the kind of each list, its start within the payload (0 where it is absent) and its size."""

    def buffers(self, feature: Feature, steps: NDArray[np.int64]) -> list[bytes]:
        return self._buffers(feature.key, steps, self.length)

    def text(self, feature: Feature, step: int) -> str:
        """The text of one step. Language Table keeps its UTF-8 as integers, padded with zeros."""
        if feature.encoding != "text":
            data = self.numbers(feature, np.array([step])).astype(np.uint8).tobytes()
        else:
            count = self.length if feature.key.startswith("steps/") else 1
            (data,) = self._buffers(feature.key, np.array([min(step, count - 1)]), count)
        return data.strip(b"\0").decode(errors="replace")

    def whole_text(self, feature: Feature) -> str:
        """A text that the episode has once, in one read."""
        _, start, size = self._list(feature.key)
        return records.only_value(records.read(self.file, start, size)).decode(errors="replace")

    def numbers(self, feature: Feature, steps: NDArray[np.int64] | None = None) -> NDArray[Any]:
        """The values, [N, ...], of the given steps, or for all."""
        shape, count = self._shape(feature), self.length if steps is None else len(steps)
        if not count:
            return np.empty((0, *(max(side, 0) for side in shape)), feature.dtype)
        if feature.encoding == "none":
            values = self._listed(feature.value_key, steps).astype(feature.dtype)
        else:
            chosen = np.arange(self.length) if steps is None else steps
            buffers = self._buffers(feature.value_key, chosen, self.length)
            if feature.encoding == "zlib":
                buffers = [_inflate(buffer) for buffer in buffers]
            if len(set(map(len, buffers))) > 1:
                raise ValueError("its shape changes from step to step")
            values = np.frombuffer(bytearray().join(buffers), feature.dtype)
        if -1 not in shape and values.size != count * math.prod(shape):
            raise ValueError(f"it has {values.size} values for {count} steps of shape {list(shape)}")
        return values.reshape(count, *(shape if values.size else (max(side, 0) for side in shape)))

    def count(self, feature: Feature) -> int:
        """The number of steps that a feature has values for."""
        key = feature.shape_key or feature.key
        kind, start, size = self._list(key)
        if kind == records.BYTES:
            return len(records.value_bounds(self.file, start, size))
        start, size = records.packed(self.file, start, size)
        if kind == records.INTEGERS:
            values = len(records.integer_ends(records.read(self.file, start, size)))
        else:
            values = size // 4
        if feature.shape_key:  # It holds each step's length, or each step's shape.
            width = 1 if feature.nested else len(feature.shape)
        else:
            width = math.prod(feature.shape)
        return values // width if width > 0 else self.length

    def _shape(self, feature: Feature) -> tuple[int, ...]:
        if not feature.shape_key or not self.length:
            return feature.shape
        shapes = self._listed(feature.shape_key, None).reshape(self.length, -1)
        if (shapes != shapes[0]).any():
            raise ValueError("its shape changes from step to step")
        return (*shapes[0].tolist(), *(feature.shape if feature.nested else ()))

    def _list(self, key: str) -> tuple[int, int, int]:
        kind, offset, size = self.lists[self.slots[key]].tolist()
        if not offset:
            raise ValueError("the record lacks it")
        return kind, self.start + offset, size

    def _buffers(self, key: str, steps: NDArray[np.int64], count: int) -> list[bytes]:
        kind, start, size = self._list(key)
        if kind != records.BYTES:
            raise ValueError("it holds numbers, where features.json says bytes")
        bounds = _BOUNDS.get((self.fingerprint, start), lambda: records.value_bounds(self.file, start, size))
        if len(bounds) != count:
            raise ValueError(f"it has {len(bounds)} values for {count} steps")
        return [records.read(self.file, first, last - first) for first, last in bounds[steps].tolist()]

    def _listed(self, key: str, steps: NDArray[np.int64] | None) -> NDArray[Any]:
        kind, start, size = self._list(key)
        if kind == records.BYTES:
            raise ValueError("it holds bytes, where features.json says numbers")
        start, size = records.packed(self.file, start, size)

        def edges() -> NDArray[Any]:
            ends: range | NDArray[np.intp]
            if kind == records.INTEGERS:
                ends = records.integer_ends(records.read(self.file, start, size))
            else:
                ends = range(4, size + 1, 4)
            width, extra = divmod(len(ends), self.length)
            if extra or not width:
                raise ValueError(f"it has {len(ends)} values for {self.length} steps")
            return start + np.array([0, *ends[width - 1 :: width]])

        if steps is None:
            data = records.read(self.file, start, size)
        else:
            at = _BOUNDS.get((self.fingerprint, start), edges).tolist()
            data = b"".join(records.read(self.file, at[s], at[s + 1] - at[s]) for s in steps.tolist())
        return records.integers(data) if kind == records.INTEGERS else np.frombuffer(data, "<f4")


def _inflate(buffer: bytes) -> bytes:
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(buffer, _MAX_VALUE_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not stream.eof:
        raise ValueError("a zlib stream does not end")
    return data
