"""PNG of every kind, written by PyPNG from known samples."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import png
import pytest
from PIL import Image

from fastdecode import DecodeError, decode_images

RLBENCH = Path(__file__).parents[4] / "shared/samples/rlbench"


def written(samples, **options):
    height, width, _ = samples.shape
    file = io.BytesIO()
    png.Writer(width, height, **options).write(file, samples.reshape(height, -1).tolist())
    return file.getvalue()


def random_samples(channels, bits, size=(13, 19)):
    samples = np.random.default_rng(bits).integers(0, 1 << bits, (*size, channels))
    return samples.astype(np.uint16 if bits == 16 else np.uint8)


def assembled(height, width, rows):
    """An 8-bit grey file with right checksums, whatever the rows are."""
    chunks = [(b"IHDR", struct.pack(">IIB4x", width, height, 8)), (b"IDAT", rows), (b"IEND", b"")]
    file = io.BytesIO()
    png.write_chunks(file, chunks)
    return file.getvalue()


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_samples_come_back_as_written(channels, bits, interlace):
    for size in [(1, 1), (3, 2), (13, 19)]:
        samples = random_samples(channels, bits, size)
        options = {"greyscale": channels < 3, "alpha": channels % 2 == 0}
        file = written(samples, bitdepth=bits, interlace=interlace, **options)
        np.testing.assert_array_equal(decode_images([file])[0], samples, strict=True)


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_narrow_grey_is_scaled_to_255(bits, interlace):
    samples = random_samples(1, bits)
    file = written(samples, bitdepth=bits, greyscale=True, interlace=interlace)
    np.testing.assert_array_equal(decode_images([file])[0], samples * (255 // (2**bits - 1)), strict=True)


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("channels", [3, 4])
def test_palette_is_looked_up(channels, bits, interlace):
    palette = random_samples(channels, 8, (1 << bits,))
    indices = random_samples(1, bits)
    file = written(indices, bitdepth=bits, palette=list(map(tuple, palette.tolist())), interlace=interlace)
    np.testing.assert_array_equal(decode_images([file])[0], palette[indices[..., 0]], strict=True)


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize(("channels", "bits"), [(1, 1), (1, 4), (1, 8), (1, 16), (3, 8), (3, 16)])
def test_transparent_colour_becomes_alpha(channels, bits, interlace):
    samples = random_samples(channels, bits)
    key = samples[2, 3]
    options = {"greyscale": channels == 1, "transparent": tuple(key.tolist()), "interlace": interlace}
    top = np.iinfo(samples.dtype).max
    expected = np.dstack([samples * (top // (2**bits - 1)), top * (samples != key).any(axis=-1)])
    np.testing.assert_array_equal(decode_images([written(samples, bitdepth=bits, **options)])[0], expected)


def test_an_animation_gives_its_first_frame():
    first, file = random_samples(3, 8), io.BytesIO()
    Image.fromarray(first).save(file, "PNG", save_all=True, append_images=[Image.fromarray(~first)])
    np.testing.assert_array_equal(decode_images([file.getvalue()])[0], first)


def test_zero_padding_is_passed_over():
    samples = random_samples(1, 8)
    np.testing.assert_array_equal(decode_images([written(samples, greyscale=True) + bytes(99)])[0], samples)


@pytest.mark.parametrize("interlace", [False, True])
def test_every_cut_and_every_changed_byte_is_refused(interlace):
    file = written(random_samples(3, 8, (7, 9)), greyscale=False, transparent=(1, 2, 3), interlace=interlace)
    for at in range(1, len(file)):
        with pytest.raises(DecodeError, match=r"^image 1 is cut off"):
            decode_images([file, file[:at]])
        with pytest.raises(DecodeError, match=r"^image 0 "):
            decode_images([file[:at] + bytes([file[at] ^ 4]) + file[at + 1 :]])


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (assembled(4, 4, zlib.compress(bytes(3 * 5))), "corrupt"),
        (assembled(4, 4, zlib.compress(bytes(4 * 5))[:-4] + b"oops"), "corrupt"),
        (assembled(4, 4, zlib.compress(b"\x09" * 20)), "corrupt"),
        (assembled(2**31 - 1, 2**31 - 1, zlib.compress(b"")), "claims to be 2147483647 high"),
        (assembled(20000, 20000, zlib.compress(b"")), "134217728 pixels"),
        (assembled(10000, 10000, zlib.compress(bytes(99))), "cannot hold a picture 10000 high"),
    ],
    ids=["missing row", "wrong Adler-32", "unknown filter", "long sides", "many pixels", "too little data"],
)
def test_faults_under_right_chunk_checksums(file, message):
    with pytest.raises(DecodeError, match=message):
        decode_images([file])


def test_the_most_compressible_picture_is_not_taken_for_absurd():
    frames = decode_images([assembled(3000, 3000, zlib.compress(bytes(3000 * 3001), 9))])
    assert frames.shape == (1, 3000, 3000, 1)
    assert not frames.any()


@pytest.mark.skipif(not RLBENCH.exists(), reason="needs the shared samples")
def test_rlbench_frames_equal_pillows():
    paths = sorted(RLBENCH.rglob("*.png"))
    frames = decode_images(path.read_bytes() for path in paths)
    np.testing.assert_array_equal(frames, np.stack([Image.open(path) for path in paths]), strict=True)
