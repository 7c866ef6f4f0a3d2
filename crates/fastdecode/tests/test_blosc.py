"""Blosc frames in both directions with python-blosc and numcodecs."""

import io
import pickle
import struct
from pathlib import Path

import blosc
import numcodecs
import numpy as np
import pytest

from fastdecode import BloscReader, DecodeError, blosc_compress, blosc_decompress, blosc_write

PUSHT = Path(__file__).parents[4] / "shared/samples/zarr2-pusht"
SHUFFLES = {"none": blosc.NOSHUFFLE, "byte": blosc.SHUFFLE, "bit": blosc.BITSHUFFLE}

every_codec = pytest.mark.parametrize("codec", ["blosclz", "lz4", "lz4hc", "zlib", "zstd"])
every_shuffle = pytest.mark.parametrize("shuffle", SHUFFLES)


def sample(length, seed=0):
    """Runs, short periods, noise, smooth numbers, and repeats from near and far."""
    rng, data = np.random.default_rng(seed), bytearray(b"\x01")
    while len(data) < length:
        count, back = int(2 ** rng.uniform(0, 11)), int(2 ** rng.uniform(0, 17))
        match rng.integers(4):
            case 0:
                data += rng.bytes(count // 4)
            case 1:
                data += np.cumsum(rng.integers(0, 3, count), dtype=np.int32).tobytes()
            case 2:
                data += data[-int(rng.integers(1, 40)) :] * (count // 8)
            case 3:
                data += data[-back:][:count]
    return bytes(data[:length])


DATA = sample(1_300_003)


@every_codec
@every_shuffle
def test_both_directions_with_python_blosc(codec, shuffle):
    rng = np.random.default_rng(1)
    for typesize in [1, 2, 3, 4, 7, 8, 12, 16, 17, 255]:
        for length in [0, 1, 127, 128 * typesize, 4096 + 8 * typesize, int(rng.integers(5000, 90000))]:
            data, level = DATA[length : 2 * length], int(rng.integers(1, 10))
            theirs = blosc.compress(data, typesize, level, SHUFFLES[shuffle], codec)
            assert bytes(blosc_decompress(theirs)) == data, (typesize, length, level)
            ours = blosc_compress(data, typesize, codec=codec, level=level, shuffle=shuffle)
            assert blosc.decompress(ours) == data, (typesize, length, level)
            assert bytes(blosc_decompress(ours)) == data, (typesize, length, level)


@every_codec
@every_shuffle
def test_many_blocks_in_both_directions_with_numcodecs(codec, shuffle):
    items = np.frombuffer(DATA, np.float32, count=len(DATA) // 4)
    for blocksize in [0, 1000]:
        theirs = numcodecs.Blosc(codec, 2, SHUFFLES[shuffle], blocksize).encode(items)
        assert bytes(blosc_decompress(theirs, threads=3)) == items.tobytes()

    ours = blosc_compress(DATA, 4, codec=codec, level=2, shuffle=shuffle, threads=3)
    assert numcodecs.Blosc().decode(ours) == DATA
    assert ours == blosc_compress(DATA, 4, codec=codec, level=2, shuffle=shuffle, threads=1)
    assert blosc.get_clib(ours).lower() == codec.removesuffix("hc")
    assert len(ours) < len(DATA) * 0.8


@pytest.mark.parametrize("distance", [8190, 8191, 8192, 8193, 73726, 73727, 73728])
def test_blosclz_at_the_edges_of_near_and_far_matches(distance):
    phrase = np.random.default_rng(0).bytes(600)
    data = phrase + bytes(distance - len(phrase)) + phrase + b"the end" * 9
    ours = blosc_compress(data, 1)
    assert blosc.decompress(ours) == bytes(blosc_decompress(ours)) == data
    assert bytes(blosc_decompress(blosc.compress(data, 1))) == data
    assert (len(ours) < 1200 + distance // 255) == (distance <= 73727)


@every_codec
def test_extremes_of_compressibility(codec):
    zeros = bytes(4 << 20)
    assert bytes(blosc_decompress(blosc.compress(zeros, 1, 9, cname=codec))) == zeros
    assert bytes(blosc_decompress(blosc_compress(zeros, 1, codec=codec))) == zeros
    noise = np.random.default_rng(0).bytes(70000)
    assert blosc_compress(noise, codec=codec)[16:] == noise
    assert blosc.decompress(blosc_compress(noise, codec=codec)) == noise


@pytest.mark.parametrize("level", [0, 5])
@pytest.mark.parametrize("size", [0, 9, 4 << 20, (4 << 20) + 1, 8 << 20, (8 << 20) + 300_001])
def test_a_frame_written_in_pieces_is_one_frame(size, level):
    data = (np.random.default_rng(0).bytes(4 << 20) + bytes(range(251)) * 20_000)[:size]
    parts = [data[:7], b"", memoryview(data)[7:-2], data[-2:]]
    blosc_write(file := io.BytesIO(), parts, 4, codec="lz4", level=level)
    assert blosc.decompress(file.getvalue()) == bytes(blosc_decompress(file.getvalue())) == data
    if size >= 8 << 20:
        assert file.getvalue() == blosc_compress(data, 4, codec="lz4", level=level)


def with_blocks_reversed(frame):
    """The same frame as threads might have written it."""
    size, _, block = blosc.get_cbuffer_sizes(frame)
    starts = np.frombuffer(frame, "<u4", -(-size // block), 16)
    blocks = np.split(np.frombuffer(frame, np.uint8), starts)[1:]
    moved = len(frame) - np.cumsum([len(each) for each in blocks])
    return b"".join([frame[:16], moved.astype("<u4").tobytes(), *blocks[::-1]])


@pytest.mark.parametrize("form", ["in order", "reversed", "stored"])
def test_a_reader_gives_any_range_and_fetches_only_its_blocks(form):
    frame, fetched = blosc_compress(DATA, 4, level=0 if form == "stored" else 5), []
    if form == "reversed":
        frame = with_blocks_reversed(frame)

    def read(start, count):
        fetched.append(count)
        return frame[start : start + count]

    ends = np.sort(np.random.default_rng(0).integers(len(DATA), size=(20, 2))).tolist()
    for reader in (BloscReader(frame), BloscReader(read, len(frame))):
        assert reader.size == len(DATA)
        for start, stop in [(0, len(DATA)), (len(DATA), len(DATA)), (5, 5), *ends, (600_000, 600_001)]:
            assert bytes(reader.read(start, stop - start)) == DATA[start:stop]
        with pytest.raises(IndexError, match="holds 1300003 bytes"):
            reader.read(len(DATA), 1)
    assert fetched[-1] < len(frame) / 3


def test_a_reader_of_a_damaged_frame_gives_an_error_or_data():
    frame = numcodecs.Blosc("zstd", 1, blocksize=256).encode(DATA[:1500])
    for at in range(len(frame)):
        with pytest.raises(DecodeError, match="cut off"):
            BloscReader(lambda start, count: frame[start : start + count], at)
        damaged = frame[:at] + bytes([frame[at] ^ 0x55]) + frame[at + 1 :]
        try:
            reader = BloscReader(lambda start, count, data=damaged: data[start : start + count], len(frame))
            assert len(reader.read(reader.size // 3, reader.size // 2)) == reader.size // 2
        except DecodeError as error:
            assert "bug" not in str(error)


def test_level_zero_stores():
    frame = blosc_compress(bytes(1000), level=0)
    assert len(frame) == 1016
    assert blosc.decompress(frame) == bytes(blosc_decompress(blosc.compress(bytes(1000), clevel=0)))


def test_buffers_in_and_out():
    array = np.arange(6000.0).reshape(60, 100).T
    frame = blosc_compress(array)
    for buffer in [bytearray(frame), memoryview(frame), np.frombuffer(frame, np.uint8)]:
        restored = np.frombuffer(blosc_decompress(buffer)).reshape(array.shape)
        np.testing.assert_array_equal(restored, array)
        assert restored.flags.writeable
    assert pickle.loads(blosc_decompress(blosc_compress(pickle.dumps([1, "two"])))) == [1, "two"]


@every_codec
def test_damage_is_an_error_or_data_of_the_stated_length(codec):
    frame = blosc.compress(DATA[:3000], 4, cname=codec)
    for at in range(len(frame)):
        with pytest.raises(DecodeError, match="cut off"):
            blosc_decompress(frame[:at])
        if at >= 16:
            with pytest.raises(DecodeError, match="corrupt"):
                blosc_decompress(frame[:12] + struct.pack("<I", at) + frame[16:at])
        damaged = frame[:at] + bytes([frame[at] ^ 0x55]) + frame[at + 1 :]
        try:
            assert len(blosc_decompress(damaged)) == 3000
        except DecodeError as error:
            assert "bug" not in str(error)


@pytest.mark.parametrize(
    ("at", "patch", "message"),
    [
        (0, b"\x05", "may be Blosc 2"),
        (2, b"\x41", "uses snappy"),
        (2, b"\x03", "blocks do not match"),
        (3, b"\x00", "not a Blosc 1 frame"),
        (4, struct.pack("<I", 2**31 - 99), "cannot hold the 2147483549"),
        (8, bytes(4), "blocks do not match"),
        (8, struct.pack("<I", 1), "blocks do not match"),
        (16, bytes(4), "corrupt in block 0"),
        (10**6, b"more", "Pass one frame and nothing else"),
    ],
)
def test_bad_headers(at, patch, message):
    frame = bytearray(blosc.compress(bytes(9000), 8))
    frame[at : at + len(patch)] = patch
    with pytest.raises(DecodeError, match=message):
        blosc_decompress(frame)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("typesize", 0),
        ("typesize", 256),
        ("level", 10),
        ("codec", "snappy"),
        ("shuffle", "x"),
        ("threads", 0),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* not .?{value}"):
        blosc_compress(b"data", **{name: value})


@pytest.mark.skipif(not PUSHT.exists(), reason="needs the shared samples")
def test_pusht_chunks_equal_numcodecs():
    chunks = [path.read_bytes() for path in PUSHT.rglob("[0-9]*")]
    assert len(chunks) > 55
    for chunk in chunks:
        assert bytes(blosc_decompress(chunk)) == numcodecs.Blosc().decode(chunk)
