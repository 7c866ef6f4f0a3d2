"""Stand-ins for what numpy names in its pickles. No file's state ever reaches numpy's own `__setstate__`."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .sources import ByteSource, ByteSpan, MemoryBytes
from .unpickler import Allowed, Unfinished, Unpickler, UnsafePickle

_MAX_AXES = 32
_MAX_REPEATED_ITEMS = 1 << 20
"""How large a view may be where it has more items than its storage, as after `expand`."""
_LONGEST_NUMBER_BYTES = 32
_PLAIN_DTYPE = re.compile(r"[biufcSU]\d{1,6}")


@dataclass(frozen=True, eq=False, repr=False)
class StoredArray:
    """An array that is still in its file. The offset and the strides count items."""

    source: ByteSource
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __post_init__(self) -> None:
        if len(_counts(self.shape)) != len(_counts(self.strides)):
            raise ValueError("an array has not as many strides as axes")
        items, stored = math.prod(self.shape), self.source.size // self.dtype.itemsize
        if items and _counts((self.offset,))[0] + self._extent > stored:
            raise UnsafePickle(f"has a tensor of shape {list(self.shape)} that reaches outside its storage")
        if math.prod(filter(None, self.shape)) > max(stored, _MAX_REPEATED_ITEMS):
            raise UnsafePickle(f"has a tensor of shape {list(self.shape)} over a storage of {stored} items")

    @property
    def _extent(self) -> int:
        return 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> "StoredArray":
        offset = self.offset + range(len(self))[index] * self.strides[0]
        return StoredArray(self.source, self.dtype, self.shape[1:], self.strides[1:], offset)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if 0 in self.shape:
            return np.empty(self.shape, dtype or self.dtype)
        size = self.dtype.itemsize
        data = self.source.read(self.offset * size, self._extent * size)
        strides = [stride * size for stride in self.strides]
        array: NDArray[Any] = np.ndarray(self.shape, self.dtype, data, strides=strides)
        return array.astype(dtype or self.dtype, copy=bool(copy))


def as_numbers(value: object) -> NDArray[Any] | None:
    """A number, an array of numbers or a flat list of them as an array, and anything else as None.

    Use it instead of `np.asarray`, which would follow lists that hold each other without end.
    """
    scalars = (int, float, np.generic)
    if isinstance(value, (np.ndarray, StoredArray, *scalars)) or (
        isinstance(value, list | tuple) and all(isinstance(item, scalars) for item in value)
    ):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    return None


def as_source(data: object) -> ByteSource:
    if type(data) is bytes:
        return MemoryBytes(data)
    if type(data) is ByteSpan:
        return data
    raise ValueError("the data of an array are no bytes")


def _counts(values: object) -> tuple[int, ...]:
    if type(values) is not tuple or len(values) > _MAX_AXES:
        raise ValueError("the shape of an array is no short tuple")
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 48:
            raise UnsafePickle("has an array with a negative or absurd length, stride or offset")
    return values


def _dtype(unpickler: Unpickler, code: object, *flags: object) -> Unfinished:
    if type(code) is not str or not _PLAIN_DTYPE.fullmatch(code):
        kind = "object" if code in ("O8", "O4") else code[:20] if type(code) is str else "unknown"
        raise UnsafePickle(f"has a numpy array of dtype {kind}, where only numbers and text are allowed")

    def finish(state: Any) -> np.dtype[Any]:
        if type(state) is not tuple or type(state[1]) is not str or state[1] not in ("<", ">", "|", "="):
            raise ValueError("a dtype has no byte order")
        return np.dtype(f"{state[1]}{code}")

    return Unfinished(finish)


def _array(data: object, dtype: object, shape: object, *, fortran: bool = False) -> Any:
    shape = _counts(shape)
    if not isinstance(dtype, np.dtype):
        raise ValueError("an array has no dtype")
    size = len(data) if type(data) is bytes else as_source(data).size
    if size != math.prod(shape) * dtype.itemsize or not dtype.itemsize:
        raise ValueError(f"an array of shape {list(shape)} has {size} bytes")
    if type(data) is bytes:
        return np.ndarray(shape, dtype, data, order="F" if fortran else "C")
    strides = (math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape)))
    return StoredArray(as_source(data), dtype, shape, tuple(strides))


def _finish_array(state: Any) -> Any:
    if type(state) is not tuple:
        raise ValueError("the state of an array is no tuple")
    _, shape, dtype, fortran, data = state
    return _array(data, dtype, shape, fortran=fortran is True or (type(fortran) is int and fortran == 1))


def _from_buffer(
    unpickler: Unpickler, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> Any:
    array = _array(data, dtype, shape, fortran=type(order) is str and order == "F")
    if axes is None:
        return array
    if sorted(_counts(axes)) != list(range(len(shape))):
        raise ValueError("the axes of an array are not a permutation")
    if isinstance(array, np.ndarray):
        return array.transpose(axes)
    shape, strides = (tuple(values[axis] for axis in axes) for values in (shape, array.strides))
    return StoredArray(array.source, dtype, shape, strides)


def _scalar(unpickler: Unpickler, dtype: Any, data: Any) -> Any:
    if type(data) is not bytes:
        raise ValueError("the data of a numpy scalar are no short bytes")
    if len(data) > _LONGEST_NUMBER_BYTES:
        unpickler.charge_text(len(data))
    if isinstance(dtype, np.dtype) and dtype.kind == "U":
        return data.decode("utf-32-be" if dtype.byteorder == ">" else "utf-32-le").rstrip("\0")
    return _array(data, dtype, ())[()]


def _encode(unpickler: Unpickler, text: object, encoding: object) -> bytes:
    """Protocol 2 has no opcode for bytes, and writes them as text."""
    if type(text) is not str or type(encoding) is not str or encoding != "latin1":
        raise UnsafePickle("uses _codecs.encode for something other than bytes")
    unpickler.charge_text(len(text))
    return text.encode("latin1")


NUMPY = {
    "numpy.ndarray": Allowed(),
    "numpy.dtype": Allowed(_dtype),
    "_codecs.encode": Allowed(_encode),
    "__builtin__.bytes": Allowed(lambda unpickler: b""),
} | {
    f"numpy.{core}.{name}": Allowed(call)
    for core in ("core", "_core")
    for name, call in (
        ("multiarray._reconstruct", lambda unpickler, kind, shape, code: Unfinished(_finish_array)),
        ("multiarray.scalar", _scalar),
        ("numeric._frombuffer", _from_buffer),
    )
}
