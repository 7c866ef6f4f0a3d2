"""Writes one Blosc 1 frame a piece at a time.

Compressing a package in one call takes three more copies of it, and filling that much fresh memory costs
more than the compression. A frame's blocks are independent, so those of small frames can be joined.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import fastdecode

from ...common.unpickling.sources import BLOSC_HEADER

_PIECE_BYTES = 4 << 20


def write_frame(file: BinaryIO, parts: Sequence[bytes | memoryview]) -> None:
    """The frame of all the parts, one after the other."""
    size = sum(map(len, parts))
    if size <= _PIECE_BYTES:
        file.write(_compress(b"".join(parts)))
        return
    kind, _, block, _ = BLOSC_HEADER.unpack_from(_compress(bytes(_PIECE_BYTES)))
    # Each piece follows a block of zeros, which is dropped. It keeps a short piece from getting another
    # block size, and noise from being stored with no blocks at all.
    zeros, starts = bytes(block), list[int]()
    file.seek(BLOSC_HEADER.size + 4 * -(-size // block))
    for piece in _pieces(parts, _PIECE_BYTES // block * block):
        frame = _compress(b"".join([zeros, *piece]))
        own_kind, own_size, own_block, _ = BLOSC_HEADER.unpack_from(frame)
        _, *own = struct.unpack_from(f"<{-(-own_size // block)}I", frame, BLOSC_HEADER.size)
        assert (own_kind, own_block, own) == (kind, block, sorted(own))
        starts += [file.tell() + start - own[0] for start in own]
        file.write(memoryview(frame)[own[0] :])
    header = BLOSC_HEADER.pack(kind, size, block, file.tell())
    file.seek(0)
    file.write(header + struct.pack(f"<{len(starts)}I", *starts))


def _compress(data: bytes) -> bytes:
    """With the shuffle at the width of a float32, LZ4 gives smaller packages than python-blosc's defaults."""
    return fastdecode.blosc_compress(data, typesize=4, codec="lz4", level=5, threads=1)


def _pieces(parts: Sequence[bytes | memoryview], size: int) -> Iterator[list[memoryview]]:
    piece, room = list[memoryview](), size
    for part in parts:
        rest = memoryview(part)
        while len(rest):
            piece.append(rest[:room])
            rest, room = rest[room:], room - len(piece[-1])
            if not room:
                yield piece
                piece, room = [], size
    if piece:
        yield piece
