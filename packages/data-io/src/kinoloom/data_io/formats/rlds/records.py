"""TFRecord framing and the `tf.train.Example` in each record, read in place by stepping over the rest.

A record is a length, its checksum, the payload and the payload's checksum. The payload is a protobuf map
from keys to lists of bytes, floats or integers. Damage raises `ValueError`.
"""

import re
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from ...storage import ReadAt

HEADER_BYTES, FOOTER_BYTES = 12, 4
BYTES, FLOATS, INTEGERS = 1, 2, 3

_PEEK = 256
"""Enough for the header and the key of nearly every entry."""
_HEADER_END = re.compile(rb"\0\0\0\0(?=....\n)", re.DOTALL)
"""The upper half of a length, which its checksum and a payload's first byte follow."""
_SEARCHED_BYTES = 1 << 20


def read(file: ReadAt, start: int, size: int) -> bytes:
    data = file(size, start)
    if len(data) != size:
        raise ValueError("the file is cut off")
    return data


def records(file: ReadAt, end: int) -> Iterator[tuple[int, int] | str]:
    """The start and size of each payload in a file of `end` bytes, or the fault where some are lost."""
    at = 0
    while at < end:
        header = read(file, at, HEADER_BYTES)
        if (size := _size_in(header)) is None:
            if not at and header.startswith(b"\x1f\x8b\x08"):
                raise ValueError("it is compressed with gzip, and must be unpacked")
            yield f"the record at byte {at} has a damaged header"
            at = _next_header(file, at + HEADER_BYTES, end)
            continue
        start, at = at + HEADER_BYTES, at + HEADER_BYTES + size + FOOTER_BYTES
        if at > end:
            raise ValueError("the file is cut off")
        yield start, size


def _size_in(header: bytes) -> int | None:
    size, checksum = struct.unpack("<QI", header)
    return size if checksum == _masked(google_crc32c.value(header[:8])) else None


def _next_header(file: ReadAt, start: int, end: int) -> int:
    """Where the first sound header from `start` on lies, or else `end`."""
    for at in range(start, end, _SEARCHED_BYTES):
        block, position = file(_SEARCHED_BYTES + HEADER_BYTES, at), 4
        while match := _HEADER_END.search(block, position):
            if _size_in(block[match.start() - 4 : match.end() + 4]) is not None:
                return at + match.start() - 4
            position = match.start() + 1
    return end


def is_intact(file: ReadAt, start: int) -> bool:
    """Whether the payload at `start` has its checksum."""
    stop, checksum = start + int.from_bytes(read(file, start - HEADER_BYTES, 8), "little"), 0
    for at in range(start, stop, 1 << 20):
        checksum = google_crc32c.extend(checksum, read(file, at, min(1 << 20, stop - at)))
    return _masked(checksum) == int.from_bytes(read(file, stop, FOOTER_BYTES), "little")


def entries(file: ReadAt, start: int, size: int) -> Iterator[tuple[str, int, int, int]]:
    """Each key of a payload, the kind of its list, and the start and size of that list."""
    _, at, stop = _field(file(11, start), 0)
    if stop != size:
        raise ValueError("a record is no tf.train.Example")
    while at < stop:
        head = file(_PEEK, start + at)
        _, body, end = _field(head, 0)
        _, key_start, key_stop = _field(head, body)
        if not key_stop < end <= stop - at:
            raise ValueError("a record is no tf.train.Example")
        if key_stop + 22 > _PEEK:
            head = file(key_stop + 22, start + at)
        _, feature, _ = _field(head, key_stop)
        kind, first, last = _field(head, feature) if feature < end else (0, end, end)
        if last != end or kind > INTEGERS:
            raise ValueError("a record is no tf.train.Example")
        yield head[key_start:key_stop].decode(), kind, start + at + first, last - first
        at += end


def value_bounds(file: ReadAt, start: int, size: int) -> NDArray[np.int64]:
    """[N, 2]: where each value of a list of bytes starts and stops. Of long values only headers are read."""
    bounds: list[int] = []
    at, stop = start, start + size
    window, window_start = b"", start
    while at < stop:
        if at + 6 > window_start + len(window):
            is_short = bounds and bounds[-1] - bounds[-2] < 256
            window, window_start = file(4096 if is_short else 6, at), at
        _, first, last = _field(window, at - window_start)
        at = window_start + last
        bounds += (window_start + first, at)
    if at != stop:
        raise ValueError("a value runs past the end of its list")
    return np.array(bounds, np.int64).reshape(-1, 2)


def only_value(data: bytes) -> bytes:
    """The value in a list of bytes that has one."""
    _, first, last = _field(data, 0)
    return data[first:last]


def packed(file: ReadAt, start: int, size: int) -> tuple[int, int]:
    """The start and size of the numbers in a list of floats or integers."""
    _, first, last = _field(file(6, start), 0) if size else (0, 0, 0)
    if last != size:
        raise ValueError("a list of numbers is not packed")
    return start + first, last - first


def integer_ends(data: bytes) -> NDArray[np.intp]:
    """The position after each varint."""
    return np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80) + 1


def integers(data: bytes) -> NDArray[Any]:
    raw = np.frombuffer(data, np.uint8)
    if not raw.size or raw.max() < 0x80:
        return raw.astype(np.int64)
    ends = integer_ends(data)
    widths = np.diff(ends, prepend=0)
    if raw[-1] >= 0x80 or widths.max() > 10:
        raise ValueError("a list of integers is damaged")
    values = np.zeros(len(ends), np.uint64)
    for byte in range(widths.max()):
        long = np.flatnonzero(widths > byte)
        bits = raw[ends[long] - widths[long] + byte] & 0x7F
        values[long] |= bits.astype(np.uint64) << np.uint64(7 * byte)
    return values.view(np.int64)


def _field(data: bytes, at: int) -> tuple[int, int, int]:
    """The number of the length-delimited field at `at`, and where its contents start and stop."""
    size = 0
    for count, byte in enumerate(data[at + 1 : at + 6]):
        size |= (byte & 0x7F) << 7 * count
        if byte < 0x80 and data[at] & 7 == 2:
            return data[at] >> 3, at + count + 2, at + count + 2 + size
    raise ValueError("a record is no tf.train.Example")


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
