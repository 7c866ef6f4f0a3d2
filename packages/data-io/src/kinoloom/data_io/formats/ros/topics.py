"""What the two kinds of storage have in common: topics, and messages that may be compressed."""

from collections.abc import Callable
from typing import NamedTuple

import zstandard

MOST_BYTES = 2 << 30
"""The most that a chunk or a message may hold. Recorders write chunks of about 1 MB."""

_ZSTD = b"\x28\xb5\x2f\xfd"
_BLOCK = 1 << 20


class Topic(NamedTuple):
    name: str
    type: str
    serialization: str
    definition: str
    """The text of the type and of those that it uses, or "" where the file has none."""


Receive = Callable[[int, memoryview, int, int], None]
"""Takes a message: when it arrived in nanoseconds, its bytes, and two numbers that say where it lies."""

Subscribe = Callable[[Topic], Receive]


def unpack_zstd(packed: bytes | memoryview, most: int) -> bytes:
    """At most `most` bytes. Of data that is cut off, the whole blocks."""
    parts, reader = [], zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
    try:
        while most > 0 and (part := reader.read(min(most, _BLOCK))):
            parts.append(part)
            most -= len(part)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    return b"".join(parts)


def unpacked(message: memoryview) -> memoryview:
    """A message, which rosbag2 may have compressed on its own. No CDR begins as zstd does."""
    return memoryview(unpack_zstd(message, MOST_BYTES)) if message[:4] == _ZSTD else message
