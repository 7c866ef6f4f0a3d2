"""Colour against the picture that was encoded, and crop and resize against Pillow."""

import av
import numpy as np
import pytest
from PIL import Image

import fastdecode

PATCHES = np.array(
    [
        [(0, 0, 0), (255, 255, 255), (128, 128, 128), (20, 20, 20)],
        [(220, 30, 30), (30, 220, 30), (30, 30, 220), (230, 200, 40)],
    ],
    np.uint8,
)
CHART = PATCHES.repeat(32, axis=0).repeat(32, axis=1)
FORMATS = [
    ("libx264", "video.mp4", "yuv420p"),
    ("libx264", "video.mkv", "yuv422p"),
    ("libx264", "video.mp4", "yuv444p"),
    ("libx264", "video.mp4", "yuv444p10le"),
    ("libx265", "video.mp4", "yuv420p10le"),
    ("libsvtav1", "video.mp4", "yuv420p"),
    ("libvpx-vp9", "video.webm", "yuv420p"),
    ("mpeg4", "video.mp4", "yuv420p"),  # Only the container tells its colours.
    ("mpeg4", "video.mkv", "yuv420p"),
]


def assert_shows(path, patches):
    video = fastdecode.VideoReader(path)
    # libswscale rounds down at several steps; a wrong matrix or range is 15 levels off, or more.
    assert np.abs(video.frames([0])[0, 16::32, 16::32] - patches.astype(int)).max() <= 4
    assert np.abs(video.frames([0], size=(16, 32))[0, 4::8, 4::8] - patches.astype(int)).max() <= 2


@pytest.mark.parametrize(("codec", "name", "pixels"), FORMATS)
@pytest.mark.parametrize("matrix", ["ITU601", "ITU709"])
@pytest.mark.parametrize("full_range", [False, True])
def test_colours_come_back(videos, codec, name, pixels, matrix, full_range):
    path = videos.write(
        name,
        codec,
        ticks=[0],
        pictures=[CHART],
        size=(64, 128),
        pixels=pixels,
        matrix=matrix,
        full_range=full_range,
        options={"qmax": "1", "qmin": "1"} if codec == "mpeg4" else {"crf": "1"},
        muxer={"movflags": "write_colr"} if name.endswith("mp4") else None,
    )
    assert_shows(path, PATCHES)
    assert np.array_equal(fastdecode.VideoReader(path).frames([0]), videos.reference(path)[0])


@pytest.mark.parametrize("matrix", [None, "ITU601", "ITU709"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("siting", [0, 1, 2])
def test_any_yuv_value_converts_as_in_pyav(videos, matrix, full_range, siting):
    planes = np.random.default_rng(0).integers(0, 256, (249, 202), np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
    path = videos.write(
        ticks=[0],
        pictures=[frame],
        size=(166, 202),
        matrix=matrix,
        full_range=full_range,
        options={"qp": "0"},
        params=f"chromaloc={siting}",
    )
    assert np.array_equal(fastdecode.VideoReader(path).frames([0]), videos.reference(path)[0])


def test_rgb_planes(videos):
    path = videos.write(
        "video.mp4",
        "libx264rgb",
        ticks=[0],
        pictures=[CHART],
        size=(64, 128),
        pixels="rgb24",
        options={"qp": "0"},
    )
    assert_shows(path, PATCHES)


@pytest.mark.parametrize("pixels", ["gray", "gray10le"])
@pytest.mark.parametrize("full_range", [False, True])
def test_grey(videos, pixels, full_range):
    chart = CHART[:32].repeat(2, axis=0)
    path = videos.write(
        codec="libx265",
        ticks=[0],
        pictures=[chart],
        size=(64, 128),
        pixels=pixels,
        matrix="ITU601",
        full_range=full_range,
    )
    assert_shows(path, videos.reference(path)[0][0, 16::32, 16::32])


@pytest.mark.parametrize("size", [(1, 1), (17, 33), (64, 64), (120, 1), (224, 224), (300, 500)])
@pytest.mark.parametrize("crop", [None, (0, 0, 1, 1), (7, 13, 101, 150), (60, 101, 90, 149)])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p"])
def test_crop_and_resize_match_pillow(videos, size, crop, pixels):
    # Noise shows any aliasing or shift. It is kept mild, so that no channel clips.
    noise = np.random.default_rng(0).integers(80, 176, (150, 250, 3), np.uint8)
    path = videos.write(ticks=[0], pictures=[noise], size=(150, 250), pixels=pixels, options={"qp": "0"})
    top, left, height, width = crop or (0, 0, 150, 250)
    cropped = videos.reference(path)[0][0, top : top + height, left : left + width]
    video = fastdecode.VideoReader(path)
    assert np.array_equal(video.frames([0], crop=crop)[0], cropped)

    expected = np.asarray(Image.fromarray(cropped).resize(size[::-1], Image.Resampling.BILINEAR))
    difference = video.frames([0], size, crop=crop)[0] - expected.astype(int)
    # For 4:2:0 the reference is up to 3 levels dark, from libswscale's rounding.
    assert difference.min() >= -1
    assert difference.max() <= (4 if pixels == "yuv420p" else 1)
