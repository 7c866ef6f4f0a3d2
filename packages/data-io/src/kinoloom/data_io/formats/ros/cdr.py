"""Finds the fields in the bytes of a message, which ROS 2 lays out as CDR."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SINGLE, SEQUENCE = -1, -2

Field = tuple[str, str, int]
"""The name, the type, and the length of an array, `SINGLE` or `SEQUENCE`."""
Types = Mapping[str, Sequence[Field]]
"""The fields of a message's type, which comes first, and of the types within it."""

_NUMBERS = {f"{sign}int{8 * size}": f"{sign or 'i'}{size}" for sign in ("", "u") for size in (1, 2, 4, 8)}
_NUMBERS |= {"float32": "f4", "float64": "f8", "bool": "b1", "byte": "u1", "char": "u1", "octet": "u1"}
_HEAD = 4
"""The bytes that say the byte order. Alignment counts from their end."""
_MOST_FIELDS, _MOST_DEPTH = 100_000, 32


class Numbers(NamedTuple):
    """Where one number, or an array of them, lies in a message."""

    dtype: str
    offset: int
    length: int

    def of(self, message: memoryview) -> NDArray[Any]:
        return np.frombuffer(message, self.dtype, self.length, self.offset)


class Fields(dict[str, Any]):
    """A message or a part of it. Its values are `Numbers`, text, `Fields`, and lists of the last two."""

    type: str


def is_basic(kind: str) -> bool:
    return kind in _NUMBERS or kind == "string"


class Layout:
    """The `fields` of a message. Raises `ValueError` if the bytes do not fit the type."""

    def __init__(self, message: memoryview, types: Types) -> None:
        if len(message) < _HEAD or message[0] or message[1] > 1:
            raise ValueError("a message is no plain CDR")
        self._message, self._types, self._order = message, types, "<" if message[1] else ">"
        self._position, self._visits, self._deciding = _HEAD, 0, [(0, 2)]
        self.fields = self._fields(name := next(iter(types)), 0)
        if len(rest := message[self._position :]) > 3 and any(rest):
            raise ValueError(f"a message is longer than its type {name}")
        del self._message

    def signature(self) -> str:
        """A `struct` format for the lengths and texts. Messages that agree in them have this layout."""
        ends = [0, *(stop for _, stop in self._deciding)]
        return "".join(f"{a - end}x{b - a}s" for end, (a, b) in zip(ends, self._deciding, strict=False))

    def _fields(self, kind: str, depth: int) -> Fields:
        if depth > _MOST_DEPTH:
            raise ValueError(f"the type {kind} lies too deep within others")
        fields = Fields()
        fields.type = kind
        for name, inner, count in self._types[kind]:
            length = self._length() if count == SEQUENCE else 1 if count == SINGLE else count
            self._visits += 1 if inner in _NUMBERS else 1 + length
            if self._visits > _MOST_FIELDS:
                raise ValueError(f"a message has more than {_MOST_FIELDS} fields")
            if inner in _NUMBERS:
                size = int((code := _NUMBERS[inner])[1])
                fields[name] = Numbers(self._order + code, self._take(size * length, size), length)
                continue
            each = [
                self._text() if inner == "string" else self._fields(inner, depth + 1) for _ in range(length)
            ]
            fields[name] = each[0] if count == SINGLE else each
        if not fields:
            self._take(1, 1)  # A type without fields has one byte.
        return fields

    def _take(self, size: int, alignment: int) -> int:
        start = self._position + (-(self._position - _HEAD) % alignment if size else 0)
        self._position = start + size
        if self._position > len(self._message):
            raise ValueError("a message is shorter than its type")
        return start

    def _length(self) -> int:
        start = self._take(4, 4)
        self._deciding.append((start, start + 4))
        return int(struct.unpack_from(f"{self._order}I", self._message, start)[0])

    def _text(self) -> str:
        start = self._take(self._length(), 1)
        self._deciding[-1] = (start - 4, self._position)
        return str(self._message[start : self._position], "utf-8", "replace").removesuffix("\0")
