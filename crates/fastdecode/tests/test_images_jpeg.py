"""JPEG against Pillow's libjpeg-turbo, to the last bit, and what happens to damaged files."""

import io
import itertools
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastdecode import DecodeError, decode_images

BRIDGE = Path(__file__).parents[4] / "shared/samples/rlds-bridge"
END = b"\xff\xd9"
SIZES = [(1, 1), (2, 3), (5, 4), (9, 5), (16, 16), (17, 33), (40, 31), (67, 130)]


def saved(height=48, width=72, mode="RGB", **options):
    """Smooth areas, hard edges and noise, saved by Pillow."""
    rng = np.random.default_rng(height * width)
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([3 * x + y, 255 * ((x // 7 + y // 5) % 2), 5 * y, x * y], axis=-1) % 256
    pixels[height // 2 :, width // 2 :] = rng.integers(0, 256, 4, np.uint8)
    pixels[: height // 2, : width // 2] = rng.integers(0, 256, (height // 2, width // 2, 4))
    bands = np.ascontiguousarray(pixels[..., : len(mode)], np.uint8)
    file = io.BytesIO()
    Image.frombytes(mode, (width, height), bands.tobytes()).save(file, "JPEG", **options)
    return file.getvalue()


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + bytes(content)


def written(height, width, sampling, interleaved=True):
    """Random blocks with any sampling factors, which Pillow reads but cannot write. Codes are 8 bits long."""
    rng = np.random.default_rng(0)
    max_h, max_v = np.max(sampling, axis=0)

    def block():
        steps = [f"{4:08b}{rng.choice([7, 8]):04b}"]
        steps += [f"{16 * rng.integers(4) + 3:08b}{rng.integers(8):03b}" for _ in range(rng.integers(8))]
        return "".join(steps) + "0" * 8

    def scan(ids, blocks):
        bits = "".join(block() for _ in range(blocks))
        bits += "1" * (-len(bits) % 8)
        data = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00")
        return segment(0xDA, [len(ids), *itertools.chain(*((i, 0) for i in ids)), 0, 63, 0]) + data

    def table(slot, symbols):
        return segment(0xC4, [slot, *(symbols * (length == 8) for length in range(1, 17)), *range(symbols)])

    def units(h, v):
        return -(-width * h // (8 * max_h)) * -(-height * v // (8 * max_v))

    components = b"".join(bytes([i, 16 * h + v, 0]) for i, (h, v) in enumerate(sampling))
    file = b"\xff\xd8" + segment(0xDB, b"\x10" + b"\x00\x09" * 64) + table(0x00, 12) + table(0x10, 64)
    file += segment(0xC1, struct.pack(">BHHB", 8, height, width, len(sampling)) + components)
    if interleaved and len(sampling) > 1:
        return file + scan(range(len(sampling)), units(1, 1) * sum(h * v for h, v in sampling)) + END
    return file + b"".join(scan([i], units(h, v)) for i, (h, v) in enumerate(sampling)) + END


def assert_equals_pillow(files):
    for file, ours in zip(files, decode_images(files, threads=1), strict=True):
        theirs = Image.open(io.BytesIO(file))
        theirs = np.atleast_3d(theirs.convert("RGB") if theirs.mode == "CMYK" else theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_pixels_equal_pillows(mode, subsampling, progressive):
    variants = [
        {"quality": 1},
        {"quality": 75, "restart_marker_blocks": 1},
        {"quality": 90, "optimize": True, "restart_marker_blocks": 7},
        {"quality": 100},
    ]
    for size in SIZES:
        options = {"subsampling": subsampling, "progressive": progressive}
        assert_equals_pillow([saved(*size, mode, **options, **variant) for variant in variants])


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    "sampling",
    [
        [(1, 2), (1, 1), (1, 1)],
        [(4, 1), (1, 1), (1, 1)],
        [(4, 2), (1, 1), (1, 1)],
        [(1, 4), (1, 2), (1, 1)],
        [(3, 2), (1, 1), (3, 1)],
        [(2, 2), (1, 2), (2, 1)],
        [(1, 2), (1, 2), (1, 2)],
        [(1, 1), (2, 2), (2, 2)],
        [(2, 2), (1, 1), (1, 1), (2, 2)],
        [(2, 3)],
    ],
    ids=str,
)
def test_any_subsampling(sampling, interleaved):
    for size in SIZES:
        assert_equals_pillow([written(*size, sampling, interleaved)])


def test_fractional_subsampling_repeats_samples():
    # libjpeg refuses 3:2, but reads the same blocks as a grey picture of the component's own size.
    adobe_rgb = segment(0xEE, b"Adobe\0\x64\0\0\0\0\0")
    file = written(20, 45, [(2, 1), (3, 1), (3, 1)], interleaved=False)
    red = decode_images([file[:2] + adobe_rgb + file[2:]])[0, ..., 0]
    alone = np.asarray(Image.open(io.BytesIO(written(20, 30, [(1, 1)]))))
    np.testing.assert_array_equal(red, alone[:, np.arange(45) * 2 // 3])


def test_rgb_and_ycck_colour_spaces():
    cmyk = saved(mode="CMYK")
    transform = cmyk.index(b"Adobe") + 11
    assert_equals_pillow([saved(keep_rgb=True), cmyk[:transform] + b"\x02" + cmyk[transform + 1 :]])


def test_motion_jpeg_without_huffman_tables_after_a_file_with_its_own():
    file = saved()
    bare = file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xda") :]
    frames = decode_images([saved(optimize=True), bare], threads=1)
    np.testing.assert_array_equal(frames[1], Image.open(io.BytesIO(file)))


def test_what_holds_no_pixels_is_passed_over():
    file = saved(restart_marker_rows=1)
    scan = file.index(b"\xff\xda")
    variants = [
        file + bytes(5000),
        file + saved(8, 8),
        file[:2] + segment(0xE1, b"Exif\0\0" + saved(8, 8)) + file[2:],
        file[:scan] + b"\0\0\xff\xff" + file[scan:],
        re.sub(rb"(\xff[\xd0-\xd7\xd9])", b"\0\0\0\xff\\1", file),
    ]
    for frame in decode_images(variants):
        np.testing.assert_array_equal(frame, Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}], ids=str)
@pytest.mark.parametrize("ending", [b"", bytes(3000), END], ids=["bare", "padded", "closed"])
def test_every_cut_is_refused(options, ending):
    file = saved(24, 40, **options)
    for length in range(1, len(file) - 2):
        with pytest.raises(DecodeError, match=r"^image 1 is (cut off|corrupt|neither)"):
            decode_images([file, file[:length] + ending])


def test_a_lost_scan_or_restart_interval_is_refused():
    for file, marker in [
        (saved(progressive=True), rb"\xff\xda"),
        (saved(restart_marker_blocks=1), rb"\xff[\xd0-\xd7]"),
    ]:
        starts = [match.start() for match in re.finditer(marker, file)]
        assert len(starts) > 8
        for start, stop in itertools.pairwise(starts):
            with pytest.raises(DecodeError, match="corrupt"):
                decode_images([file[:start] + file[stop:]])


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_a_blank_sector_is_refused(filler):
    file = saved(128, 128, quality=90)
    for start in range(700, len(file) - 600, 97):
        with pytest.raises(DecodeError, match="corrupt"):
            decode_images([file[:start] + 512 * filler + file[start + 512 :]])


def test_a_lost_sector_is_nearly_always_refused():
    """With no checksum, what is left is now and then a well-formed file of another picture."""
    file, refusals = saved(128, 128, quality=90), 0
    starts = range(700, len(file) - 600, 97)
    for start in starts:
        try:
            decode_images([file[:start] + file[start + 512 :]])
        except DecodeError:
            refusals += 1
    assert refusals > 0.95 * len(starts)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_the_zeros_of_a_flat_picture_are_no_damage(mode):
    image, file = Image.new(mode, (512, 512), "white"), io.BytesIO()
    image.paste(Image.open(io.BytesIO(saved(16, 16, mode))))
    image.save(file, "JPEG", optimize=True)
    assert bytes(512) in file.getvalue()
    assert_equals_pillow([file.getvalue()])


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (5, b"\xff\xff\xff\xff", "claims to be 65535 high and 65535 wide"),
        (5, b"\x00\x00", "claims to be 0 high"),
        (5, b"\x20\x00\x20\x00", "cannot hold a picture 8192 high"),
        (4, b"\x0c", "other than 8 bits"),
        (1, b"\xc9", "arithmetic-coded"),
        (1, b"\xc3", "lossless"),
        (11, b"\x50", "frame header is malformed"),
    ],
)
def test_bad_frame_headers(offset, patch, message):
    file = bytearray(saved())
    start = file.index(b"\xff\xc0") + offset
    file[start : start + len(patch)] = patch
    with pytest.raises(DecodeError, match=message):
        decode_images([file])


@pytest.mark.skipif(not BRIDGE.exists(), reason="needs the shared samples")
def test_bridge_frames_equal_pillows():
    records = next(BRIDGE.rglob("*train.tfrecord*")).read_bytes()
    files = re.findall(rb"\xff\xd8\xff\xe0.*?\xff\xd9", records, re.DOTALL)
    assert len(files) == 1000
    assert_equals_pillow(files)
