"""What `decode_images` does around the formats: arguments, mixed batches, resizing, threads and fork."""

import io
import mmap
import multiprocessing

import numpy as np
import pytest
from PIL import Image

from fastdecode import DecodeError, decode_images, resize_images


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("size", [(1, 1), (7, 11), (24, 24), (37, 20), (36, 54), (90, 200), (111, 53)])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((37, 53), np.uint16), ((1, 2), np.uint8), *(((37, 53, n), np.uint8) for n in (2, 3, 4))],
)
def test_resize_is_pillows_bilinear_in_floats_then_rounded(shape, dtype, size):
    pixels = noise(*shape, dtype=dtype)
    planes = np.moveaxis(np.atleast_3d(pixels), -1, 0).astype(np.float32)
    exact = np.dstack([Image.fromarray(p).resize(size[::-1], Image.Resampling.BILINEAR) for p in planes])
    ours = decode_images([encoded(pixels)], size)[0]
    assert (ours.shape, ours.dtype) == (exact.shape, dtype)
    assert np.abs(ours - exact).max() <= 0.5 + 5e-7 * np.iinfo(dtype).max


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_stays_white_however_far_it_shrinks(dtype):
    white = np.iinfo(dtype).max
    file = encoded(np.full((3, 60001), white, dtype))
    for width in [1, 7, 100, 1234]:
        assert (decode_images([file], (2, width)) == white).all()


def test_size_lets_sizes_and_formats_mix():
    files = [encoded(noise(20, 30, 3)), encoded(noise(41, 9, 3), "JPEG"), encoded(noise(16, 12, 3))]
    alone = np.concatenate([decode_images([file], (16, 12)) for file in files])
    np.testing.assert_array_equal(decode_images(files, (16, 12), threads=1), alone)
    with pytest.raises(DecodeError, match=r"image 1 is 41 high and 9 wide, but image 0 is 20 high.*size="):
        decode_images(files)


def test_rgb_lets_channels_and_depths_mix():
    files = [encoded(noise(9, 8, *channels)) for channels in [(3,), (), (2,), (4,)]]
    expected = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    deep = noise(9, 8, dtype=np.uint16)
    files, expected = [*files, encoded(deep)], np.stack([*expected, np.dstack([deep >> 8] * 3)])
    np.testing.assert_array_equal(decode_images(files, rgb=True), expected.astype(np.uint8), strict=True)

    resized_first = decode_images([files[3]], (4, 5))[..., :3]
    np.testing.assert_array_equal(decode_images(files, (4, 5), rgb=True)[3:4], resized_first)
    with pytest.raises(DecodeError, match=r"image 1 is 8-bit grey, but image 0 is 8-bit RGB.*rgb=True"):
        decode_images(files)
    with pytest.raises(DecodeError, match="image 1 is 16-bit grey, but image 0 is 8-bit grey"):
        decode_images([files[1], files[4]])


@pytest.mark.parametrize("size", [None, (5, 7), (37, 53), (60, 90)])
@pytest.mark.parametrize("crop", [(0, 0, 37, 53), (3, 8, 30, 41), (36, 52, 1, 1), (7, 0, 30, 7)])
@pytest.mark.parametrize(("channels", "dtype"), [((), np.uint16), ((3,), np.uint8), ((4,), np.uint8)])
def test_a_crop_equals_slicing_first_whether_encoded_or_raw(channels, dtype, crop, size):
    pixels = noise(37, 53, *channels, dtype=dtype)
    top, left, height, width = crop
    file, part = encoded(pixels), pixels[top : top + height, left : left + width]
    for rgb in [True, False]:
        expected = decode_images([encoded(part)] * 2, size, rgb=rgb)
        np.testing.assert_array_equal(
            decode_images([file] * 2, size, crop=crop, rgb=rgb), expected, strict=True
        )
    raw = np.stack([np.atleast_3d(pixels)] * 2)
    np.testing.assert_array_equal(resize_images(raw, size, crop=crop), expected, strict=True)


def test_a_crop_lets_sizes_mix_and_names_the_image_that_it_leaves():
    files = [encoded(noise(20, 30, 3), "JPEG"), encoded(noise(41, 9, 3))]
    expected = [np.asarray(Image.open(io.BytesIO(file)))[2:12, 1:9] for file in files]
    np.testing.assert_array_equal(decode_images(files, crop=(2, 1, 10, 8)), expected)
    with pytest.raises(ValueError, match=r"^image 1: crop \(2, 1, 10, 9\) .* 41 high and 9 wide"):
        decode_images(files, crop=(2, 1, 10, 9))


def test_raw_images_may_have_any_strides():
    pixels = noise(30, 3, 64, 48)
    for view in [pixels.transpose(0, 2, 3, 1), np.broadcast_to(pixels[0, 0, ..., None], (2, 64, 48, 3))]:
        expected = decode_images([encoded(image) for image in view], (9, 11))
        np.testing.assert_array_equal(resize_images(view, (9, 11), threads=3), expected)
    assert resize_images(np.zeros((0, 8, 8, 3), np.uint8), crop=(1, 1, 4, 5)).shape == (0, 4, 5, 3)


@pytest.mark.parametrize(
    ("images", "crop", "error", "message"),
    [
        (np.zeros((1, 4, 4, 3), np.float32), None, TypeError, r"not \(1, 4, 4, 3\) of float32"),
        (noise(4, 4, 3), None, TypeError, r"not \(4, 4, 3\) of uint8"),
        (noise(1, 3, 8, 8), None, ValueError, "1 to 4 channels"),
        (noise(1, 0, 8, 3), None, ValueError, "at least one pixel"),
        (noise(1, 1, 70000, 1), None, ValueError, "65535 a side"),
        (noise(1, 4, 4, 3), (0, 0, 0, 4), ValueError, "inside the frame"),
        (noise(1, 4, 4, 3), (-1, 0, 2, 2), ValueError, "must not be negative"),
    ],
)
def test_bad_raw_images(images, crop, error, message):
    with pytest.raises(error, match=message):
        resize_images(images, (2, 2), crop=crop)


def test_any_buffer_will_do():
    pixels = noise(6, 5, 3)
    file = encoded(pixels)
    row = np.frombuffer(file, np.uint8)
    with mmap.mmap(-1, len(file)) as mapped:
        mapped.write(file)
        buffers = [bytearray(file), memoryview(b"xx" + file)[2:], row, np.repeat(row, 2)[::2], mapped]
        np.testing.assert_array_equal(decode_images(buffers), [pixels] * 5)
    np.testing.assert_array_equal(decode_images(np.pad([row, row], [(0, 0), (0, 9)])), [pixels] * 2)


def test_no_images_give_an_empty_array():
    assert decode_images([]).shape == (0, 0, 0, 3)
    assert decode_images([], size=(4, 5)).shape == (0, 4, 5, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"buffers": b"\xff\xd8"}, TypeError, r"write \[data\]"),
        ({"buffers": ["frame.png"]}, TypeError, "image 0 must be bytes .* not str"),
        ({"buffers": [b""]}, DecodeError, "image 0 is empty"),
        ({"buffers": [b"GIF89a"]}, DecodeError, 'neither JPEG nor PNG: it starts with "GIF89a"'),
        ({"buffers": [], "size": (0, 4)}, ValueError, r"size \(0, 4\)"),
        ({"buffers": [], "size": (4, -1)}, ValueError, r"size \(4, -1\)"),
        ({"buffers": [], "size": (60000, 60000)}, ValueError, "at most 134217728 pixels"),
        ({"buffers": [], "threads": 0}, ValueError, "threads must be at least 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        decode_images(**arguments)


@pytest.fixture(scope="module")
def many():
    return [encoded(noise(96, 96, 3, seed=seed), ["PNG", "JPEG"][seed % 2]) for seed in range(24)]


def test_threads_keep_the_order_and_name_the_first_bad_image(many):
    expected = np.stack([Image.open(io.BytesIO(file)) for file in many])
    np.testing.assert_array_equal(decode_images(many, threads=5), expected)
    with pytest.raises(DecodeError, match=r"^image 11 is cut off"):
        decode_images([*many[:11], *(file[:-900] for file in many[11:])], threads=5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_decodes_on_threads(many):
    before = decode_images(many, threads=3)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        in_child = pool.apply_async(decode_images, (many,), {"threads": 3}).get(timeout=60)
    np.testing.assert_array_equal(in_child, before)
