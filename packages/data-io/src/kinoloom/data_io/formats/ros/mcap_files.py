"""Goes through an MCAP file once, and later fetches single messages from where they were found.

The library's readers give no positions, and nothing of a chunk that is cut off, so only its records are used.
"""

import struct
import zlib
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import lz4.frame
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.records import Channel, Chunk, Schema

from ...errors import DatasetError
from ...storage import ReadAt, open_ranges
from ...storage.fingerprints import file_fingerprint
from ...storage.lfs import refuse_lfs_pointer
from ...storage.lru import LruCache
from .topics import MOST_BYTES, Receive, Subscribe, Topic, unpack_zstd

_MAGIC = b"\x89MCAP0\r\n"
_RECORD = struct.Struct("<BQ")
"""The opcode, and the length of what follows."""
_MESSAGE = struct.Struct("<H4xq8x")
"""The channel and the time of logging."""
_PLAIN_CHUNK_HEAD = 40
"""The bytes before the records of a chunk that is not compressed."""
_FAULTS = (ValueError, RuntimeError, OverflowError, struct.error, McapError)
_REMEDY = "copy it again, or save the rest with `mcap recover`"

_CHUNKS = LruCache[memoryview](64 << 20)


def scan(path: Path, subscribe: Subscribe) -> list[str]:
    """Deliver every message, and return notes. A file that was never closed is read as far as it is sound."""
    size, (read_at, close) = path.stat().st_size, open_ranges(str(path))
    position, records = len(_MAGIC), _Records(subscribe)
    try:
        if read_at(len(_MAGIC), 0) != _MAGIC:
            refuse_lfs_pointer(path)
            raise DatasetError(f"{path} is empty, or no MCAP file; copy it again")
        is_closed = size > len(_MAGIC) and read_at(len(_MAGIC), size - len(_MAGIC)) == _MAGIC
        try:
            while True:
                opcode, length = _RECORD.unpack(read_at(_RECORD.size, position))
                start, left = position + _RECORD.size, size - position - _RECORD.size
                if opcode in (Opcode.DATA_END, Opcode.FOOTER):
                    return []
                if opcode == Opcode.CHUNK and (length <= left or not is_closed):
                    records.add_chunk(_body(read_at, start, min(length, left)), position, length > left)
                if not opcode or length > left:
                    raise ValueError("a record is cut short")
                if opcode in (Opcode.SCHEMA, Opcode.CHANNEL, Opcode.MESSAGE):
                    records.add(opcode, memoryview(_body(read_at, start, length)), 0, position)
                position = start + length
        except _FAULTS as error:
            if is_closed:
                raise DatasetError(f"{path} is damaged at byte {position} ({error}); {_REMEDY}") from None
            return [f"{path.name} is cut off, and is read as far as it goes"]
    finally:
        close()


def fetch(path: Path, places: list[tuple[int, int]]) -> Iterator[memoryview]:
    """The messages at each (chunk, offset). With chunk 0, the offset is one in the file."""
    fingerprint, (read_at, close) = file_fingerprint(path), open_ranges(str(path))

    def record_at(position: int) -> tuple[bytes, bool]:
        _, length = _RECORD.unpack(read_at(_RECORD.size, position))
        body = _body(read_at, position + _RECORD.size, length)
        return body, len(body) < length

    def unpacked(position: int) -> memoryview:
        body, is_cut = record_at(position)
        return _CHUNKS.get((fingerprint, position), lambda: _unpack(Chunk.read(_stream(body)), is_cut))

    try:
        for chunk, offset in places:
            if not chunk:
                yield memoryview(record_at(offset)[0])[_MESSAGE.size :]
                continue
            records = _CHUNKS.find((fingerprint, chunk)) or unpacked(chunk)
            _, length = _RECORD.unpack_from(records, offset)
            yield records[offset + _RECORD.size :][_MESSAGE.size : length]
    except _FAULTS as error:
        raise DatasetError(f"{path} is damaged ({error}); {_REMEDY}") from None
    finally:
        close()


class _Records:
    def __init__(self, subscribe: Subscribe) -> None:
        self._subscribe = subscribe
        self._schemas: dict[int, Schema] = {}
        self._channels: dict[int, Receive] = {}

    def add_chunk(self, body: bytes, position: int, is_cut: bool) -> None:
        chunk = Chunk.read(_stream(body))
        records, offset = _unpack(chunk, is_cut), 0
        # With nothing to unpack or verify, a message can later be read without its chunk.
        is_plain = not chunk.compression and not chunk.uncompressed_crc
        place, base = (0, position + _RECORD.size + _PLAIN_CHUNK_HEAD) if is_plain else (position, 0)
        while offset < len(records):
            opcode, length = _RECORD.unpack_from(records, offset)
            if not opcode or (end := offset + _RECORD.size + length) > len(records):
                raise ValueError("a record of a chunk is cut short")
            self.add(opcode, records[offset + _RECORD.size : end], place, base + offset)
            offset = end

    def add(self, opcode: int, body: memoryview, chunk: int, offset: int) -> None:
        if opcode == Opcode.MESSAGE:
            channel_id, time_ns = _MESSAGE.unpack_from(body)
            if (receive := self._channels.get(channel_id)) is None:
                raise ValueError("a message belongs to no channel")
            receive(time_ns, body[_MESSAGE.size :], chunk, offset)
        elif opcode == Opcode.SCHEMA:
            schema = Schema.read(_stream(body))
            self._schemas[schema.id] = schema
        elif opcode == Opcode.CHANNEL:
            channel = Channel.read(_stream(body))
            known = self._schemas.get(channel.schema_id) or Schema(0, b"", "", "")
            topic = Topic(
                channel.topic, known.name, channel.message_encoding, known.data.decode(errors="replace")
            )
            self._channels[channel.id] = self._subscribe(topic)


def _body(read_at: ReadAt, start: int, length: int) -> bytes:
    if length > MOST_BYTES:
        raise ValueError(f"a record has more than {MOST_BYTES >> 30} GB")
    return read_at(length, start)


def _stream(body: bytes | memoryview) -> ReadDataStream:
    return ReadDataStream(BytesIO(body))


def _unpack(chunk: Chunk, is_cut: bool) -> memoryview:
    if (size := chunk.uncompressed_size) > MOST_BYTES:
        raise ValueError(f"a chunk has more than {MOST_BYTES >> 30} GB")
    if chunk.compression == "zstd":
        records = unpack_zstd(chunk.data, size)
    elif chunk.compression == "lz4":
        records = lz4.frame.LZ4FrameDecompressor().decompress(chunk.data, size)
    elif chunk.compression:
        raise ValueError(f"the compression {chunk.compression!r:.40} is unknown")
    else:
        records = chunk.data
    crc = chunk.uncompressed_crc
    if not is_cut and (len(records) != size or (crc and crc != zlib.crc32(records))):
        raise ValueError("a chunk fails its checksum")
    return memoryview(records)
