"""Pictures are turned upright as Pillow turns them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from fastdecode import decode_images

NOISE = np.random.default_rng(0).integers(0, 256, (20, 36, 4), np.uint8)


def saved(kind, mode="RGB", **options):
    image = (
        Image.fromarray(NOISE.view("<u2")[..., 0]) if mode == "I;16" else Image.fromarray(NOISE).convert(mode)
    )
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags[271], tags[274] = "a camera", orientation
    return tags.tobytes()


def upright(file):
    return np.atleast_3d(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "I;16")]
)
def test_every_orientation(kind, mode, orientation):
    for endian in "<>":
        file = saved(kind, mode, exif=exif(orientation, endian))
        expected = upright(file)
        assert (expected.shape[0] == 36) == (5 <= orientation <= 8)
        assert np.array_equal(decode_images([file])[0], expected)
        assert np.array_equal(decode_images([file], crop=(1, 3, 9, 14))[0], expected[1:10, 3:17])


def test_a_batch_may_mix_them():
    turned = saved("PNG", exif=exif(6))
    Image.fromarray(upright(turned)).save(plain := io.BytesIO(), "PNG")
    first, second = decode_images([turned, plain.getvalue()], (9, 7))
    assert np.array_equal(first, second)


def test_other_places_for_the_tag():
    png = saved("PNG", exif=exif(8))
    start, stop = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    after_the_pixels = png[:start] + png[stop:-12] + png[start:stop] + png[-12:]
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<x><tiff:Orientation>6</tiff:Orientation></x>")
    xmp = b'<x tiff:Orientation="5"/>'
    files = (
        after_the_pixels,
        saved("PNG", pnginfo=text),
        saved("JPEG", xmp=xmp),
        saved("JPEG", xmp=xmp, exif=exif(7)),
    )
    for file in files:
        assert upright(file).shape == (36, 20, 3)
        assert np.array_equal(decode_images([file])[0], upright(file))


def test_cut_metadata_leaves_the_picture_as_stored():
    tags, stored = exif(6), decode_images([saved("JPEG")])
    for length in range(1, tags.index(b"\x01\x12") + 10):
        assert np.array_equal(decode_images([saved("JPEG", exif=tags[:length])]), stored)
