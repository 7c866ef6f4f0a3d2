"""Never a neighbouring frame: each awkward kind of file, read in every kind of order."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import fastdecode

VARIABLE = np.cumsum([0, *np.random.default_rng(0).integers(1, 6, 39)]).tolist()
FRAGMENTS = "frag_keyframe+empty_moov"

CASES = {
    "h264": {},
    "h264 without B-frames": {"params": "bframes=0"},
    "h264 with 16 B-frames": {"params": "keyint=99:bframes=16:ref=8"},
    "h264 with a keyframe every 2": {"params": "keyint=2"},
    "h264 open GOP": {"params": "open-gop=1:ref=4"},
    "h264 intra refresh": {"params": "intra-refresh=1:bframes=0:ref=1"},
    "h264 interlaced": {"params": "interlaced=1"},
    "h264 in slices with repeated headers": {"params": "slices=3:repeat-headers=1:aud=1"},
    "h264 in mov": {"name": "video.mov"},
    "h264 in matroska": {"name": "video.mkv"},
    "h264 open GOP in matroska": {"name": "video.mkv", "params": "open-gop=1"},
    "hevc": {"codec": "libx265"},
    "hevc open GOP": {"codec": "libx265", "params": "open-gop=1:b-adapt=0:bframes=4"},
    "hevc with decodable leading frames": {"codec": "libx265", "params": "radl=2:min-keyint=12"},
    "hevc temporal layers": {"codec": "libx265", "params": "temporal-layers=3"},
    "hevc in matroska": {"codec": "libx265", "name": "video.mkv", "params": "open-gop=1"},
    "av1": {"codec": "libsvtav1"},
    "av1 with one keyframe": {"codec": "libsvtav1", "params": "keyint=99"},
    "av1 with a keyframe every 2": {"codec": "libsvtav1", "params": "keyint=2"},
    "av1 open GOP": {"codec": "libsvtav1", "params": "irefresh-type=1:keyint=16"},
    "av1 in webm": {"codec": "libsvtav1", "name": "video.webm"},
    "vp9 in webm": {"codec": "libvpx-vp9", "name": "video.webm"},
    "vp9 in mp4": {"codec": "libvpx-vp9"},
    "vp9 with alpha": {"codec": "libvpx-vp9", "name": "video.webm", "pixels": "yuva420p"},
    "live webm": {"codec": "libvpx-vp9", "name": "video.webm", "muxer": {"live": "1"}},
    "mpeg4": {"codec": "mpeg4"},
    "mpeg4 without B-frames": {"codec": "mpeg4", "options": {"bf": "0"}},
    "variable rate": {"ticks": VARIABLE},
    "variable rate in webm": {"codec": "libvpx-vp9", "name": "video.webm", "ticks": VARIABLE},
    "NTSC rate": {"rate": Fraction(30000, 1001)},
    "start after zero": {"ticks": range(45, 85)},
    "start after zero in matroska": {"name": "video.mkv", "ticks": range(46, 86)},
    "no edit list": {"muxer": {"use_editlist": "0"}},
    "negative offsets": {"muxer": {"movflags": "negative_cts_offsets"}},
    "index at the start": {"muxer": {"movflags": "faststart"}},
    "fragmented": {"muxer": {"movflags": FRAGMENTS}},
    "fragmented after a first part": {"muxer": {"movflags": "frag_keyframe"}},
    "fragmented by the frame": {"muxer": {"movflags": "frag_every_frame+delay_moov+cmaf"}},
    "fragmented with audio": {"audio": True, "muxer": {"movflags": f"{FRAGMENTS}+omit_tfhd_offset"}},
    "audio first": {"audio": True},
    "audio first in matroska": {"audio": True, "name": "video.mkv"},
    "odd size": {"codec": "libvpx-vp9", "name": "video.webm", "size": (51, 77)},
    "odd size in 4:4:4": {"pixels": "yuv444p", "size": (49, 83)},
    "size that the codec crops": {"size": (50, 70)},
    "10-bit h264": {"pixels": "yuv420p10le"},
    "10-bit hevc": {"codec": "libx265", "pixels": "yuv420p10le"},
    "10-bit av1": {"codec": "libsvtav1", "pixels": "yuv420p10le"},
    "one frame": {"ticks": [0]},
}


def assert_exact(videos, path, numbers, expected=None):
    """`numbers` are those of the frames that the file shows; `expected` defaults to PyAV's."""
    rgb, times = expected or videos.reference(path)
    assert videos.numbers(rgb) == list(numbers)
    video, count = fastdecode.VideoReader(path), len(rgb)
    assert (len(video), video.height, video.width) == rgb.shape[:3]
    np.testing.assert_allclose(video.timestamps, times, atol=1e-9)

    rng = np.random.default_rng(0)
    singles = [[index] for index in [*range(count), *reversed(range(count)), *rng.permutation(count)]]
    groups = [range(count), range(0, count, 2), range(1, count, 5), *rng.integers(-count, count, (8, 5))]
    for indices in singles + groups:
        assert np.array_equal(video.frames(indices), rgb[list(indices)]), indices
    # A reader of bytes has a position of its own, so each of these is a seek.
    for index in range(count):
        assert np.array_equal(fastdecode.VideoReader(path.read_bytes()).frames([index])[0], rgb[index])
    assert videos.numbers(video.frames(range(count), size=(20, 40))) == list(numbers)
    assert videos.numbers(video.frames_at(times, size=(20, 40))) == list(numbers)


@pytest.mark.parametrize("case", CASES)
def test_each_frame_is_its_own(videos, case):
    assert_exact(videos, videos.write(**CASES[case]), range(len(CASES[case].get("ticks", range(40)))))


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_an_edit_list_hides_the_start(videos, codec):
    assert_exact(videos, videos.write(codec=codec, ticks=range(-7, 33)), range(7, 40))


def with_edits(videos, edits):
    """A file whose edit list shows (first frame, number of frames) for each of two edits."""
    muxer = {"movie_timescale": "30", "video_track_timescale": "30"}
    path = videos.write(ticks=range(5, 45), muxer=muxer)  # The late start makes room for two.
    delay = 2  # Of the first frame, which waits for the B-frames.
    rows = [struct.pack(">III", count, first + delay, 1 << 16) for first, count in edits]
    return videos.patch(path, b"elst", 8, b"".join(rows))


def test_an_edit_list_cuts_the_middle_and_the_end(videos):
    path = with_edits(videos, [(3, 10), (26, 8)])
    # FFmpeg shows the same frames, but gives the two at the cut the same time.
    expected = videos.reference(path)[0], np.arange(18) / 30
    assert_exact(videos, path, [*range(3, 13), *range(26, 34)], expected)


def test_an_edit_list_goes_back(videos):
    video = fastdecode.VideoReader(with_edits(videos, [(20, 6), (15, 8)]))
    assert videos.numbers(video.frames(range(len(video)))) == [*range(20, 26), *range(15, 23)]
    np.testing.assert_allclose(video.timestamps, np.arange(14) / 30)


@pytest.mark.parametrize(
    ("box", "offset", "value"),
    [(b"mdhd", 16, 0), (b"mdhd", 16, 10**7), (b"mvhd", 16, 1), (b"stts", 8, 25), (b"stts", 8, 200)],
)
def test_a_wrong_count_or_duration_is_not_believed(videos, box, offset, value):
    path = videos.write()
    expected = videos.reference(path)
    assert_exact(videos, videos.patch(path, box, offset, struct.pack(">I", value)), range(40), expected)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1", "libvpx-vp9", "mpeg4"])
def test_a_file_that_calls_every_frame_a_keyframe(videos, codec):
    path = videos.write(codec=codec)
    expected = videos.reference(path)
    assert_exact(videos, videos.patch(path, b"stss", -4, b"free"), range(40), expected)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("gop", ["open-gop=0", "open-gop=1"])
def test_b_frames_whose_timestamps_are_in_decoding_order(videos, codec, gop):
    path = videos.write(codec=codec, params=gop, muxer={"use_editlist": "0"})
    expected = videos.reference(path)
    assert_exact(videos, videos.patch(path, b"ctts", -4, b"free"), range(40), expected)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_stream_cut_at_an_open_gop_starts_at_its_keyframe(videos, codec):
    whole = videos.write(codec=codec, params="open-gop=1:b-adapt=0:bframes=4")
    packets = videos.packets(whole)
    second_key = [place for place, packet in enumerate(packets) if packet.is_keyframe][1]
    assert packets[second_key + 1].pts < packets[second_key].pts
    assert_exact(videos, videos.remux(whole, packets[second_key:], "cut.mkv"), range(12, 40))


@pytest.mark.parametrize(("codec", "header"), [("libx264", b"\x06"), ("libx265", b"\x4e\x01")])
def test_a_malformed_sei_message_harms_no_frame(videos, codec, header):
    clean = videos.write(codec=codec)
    sei = header + b"\x05\x40too short\x80"  # User data that claims 64 bytes.
    packets = []
    for old in videos.packets(clean):
        packets.append(new := av.Packet(struct.pack(">I", len(sei)) + sei + bytes(old)))
        new.pts, new.dts, new.duration = old.pts, old.dts, old.duration
        new.time_base, new.is_keyframe = old.time_base, old.is_keyframe
    assert_exact(videos, videos.remux(clean, packets, "sei.mp4"), range(40), videos.reference(clean))


@pytest.mark.parametrize("name", ["video.mp4", "video.mkv"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("hflip", [False, True])
def test_rotation(videos, name, degrees, hflip):
    path = videos.write(name, ticks=range(3), rotation={"degrees": degrees, "hflip": hflip})
    shown = np.rot90(videos.reference(path)[0], degrees // 90, axes=(1, 2))
    shown = shown[:, :, ::-1] if hflip else shown
    video = fastdecode.VideoReader(path)
    assert (video.height, video.width) == shown.shape[1:3]
    assert np.array_equal(video.frames(range(3)), shown)
    assert np.array_equal(video.frames(range(3), crop=(3, 8, 40, 21)), shown[:, 3:43, 8:29])
    expected = Image.fromarray(shown[0, 4:44, 8:28]).resize((10, 30), Image.Resampling.BILINEAR)
    assert np.abs(video.frames([0], (30, 10), crop=(4, 8, 40, 20)) - np.array(expected, int)).max() <= 4


def test_frames_of_another_size_are_scaled_to_the_first(videos):
    first = videos.write("first.webm", "libvpx-vp9", ticks=range(12))
    pictures = [videos.picture(number, 96, 160) for number in range(12, 24)]
    second = videos.write("second.webm", "libvpx-vp9", ticks=range(12, 24), size=(96, 160), pictures=pictures)
    joined = videos.remux(first, videos.packets(first) + videos.packets(second), "joined.webm")
    frames = fastdecode.VideoReader(joined).frames(range(24))
    assert frames.shape == (24, 64, 96, 3)
    assert videos.numbers(frames) == list(range(24))
