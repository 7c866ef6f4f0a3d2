"""Bad input is an error that names the file: no crash, no hang, no made-up frame."""

import os
import struct
import subprocess
import sys

import numpy as np
import pytest

import fastdecode
from fastdecode import DecodeError, VideoReader

KINDS = {
    "index at the end": {},
    "index at the start": {"muxer": {"movflags": "faststart"}},
    "fragmented": {"muxer": {"movflags": "frag_keyframe+empty_moov+skip_trailer"}},
    "matroska": {"name": "video.mkv"},
    "hevc": {"codec": "libx265"},
    "av1": {"codec": "libsvtav1"},
    "webm": {"name": "video.webm", "codec": "libvpx-vp9"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_anywhere_is_refused_when_opened(videos, kind):
    path = videos.write(**KINDS[kind])
    data = path.read_bytes()
    for length in range(len(data)):
        if data[length + 4 : length + 8] != b"moof":  # Whole fragments make a valid, shorter file.
            with pytest.raises(DecodeError, match="cut off"):
                VideoReader(data[:length])
    path.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(DecodeError, match=rf"{path.name}: the video is cut off: .*download"):
        VideoReader(path)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1", "libvpx-vp9", "mpeg4"])
@pytest.mark.parametrize("victim", [12, 13])
@pytest.mark.parametrize("fill", [0x00, 0xFF])
def test_a_destroyed_frame_is_named_and_spares_other_gops(videos, codec, victim, fill):
    path = videos.write(codec=codec, options={"bf": "0"} if codec == "mpeg4" else None)
    expected, _ = videos.reference(path)
    packets = videos.packets(path)
    data = bytearray(path.read_bytes())
    start, size = packets[victim].pos, packets[victim].size
    data[start : start + size] = bytes([fill]) * size
    path.write_bytes(data)

    video = VideoReader(path)
    lost = sorted(packet.pts for packet in packets).index(packets[victim].pts)
    with pytest.raises(DecodeError, match=rf"video.mp4, frame {lost}: the video is corrupt"):
        video.frames([lost])
    for index in [*range(40), *reversed(range(40))]:
        try:
            assert np.array_equal(video.frames([index])[0], expected[index]), index
        except DecodeError:
            assert 12 <= index < 24


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1"])
def test_a_frame_that_lacks_its_second_half(videos, codec):
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    path = videos.write(codec=codec, ticks=range(5), pictures=[noise] * 5)
    videos.patch(path, b"stsz", 12, struct.pack(">I", videos.packets(path)[0].size // 2))
    for index in range(5):
        with pytest.raises(DecodeError, match=f"frame {index}"):
            VideoReader(path).frames([index])


@pytest.mark.parametrize("kind", KINDS)
def test_random_damage_gives_frames_or_a_decode_error(videos, kind):
    data = np.frombuffer(videos.write(ticks=range(14), **KINDS[kind]).read_bytes(), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(100):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        try:
            video = VideoReader(damaged.tobytes())
            assert video.frames(range(len(video)), size=(9, 9)).shape == (len(video), 9, 9, 3)
        except DecodeError as error:
            assert "report it as a bug" not in str(error)
            refused += 1
    assert refused > 0


@pytest.mark.parametrize(
    ("box", "offset", "value", "message"),
    [
        (b"stsd", 40, struct.pack(">HH", 65535, 16), "65535 pixels on a side, over the limit of 16384"),
        (b"stsd", 40, struct.pack(">HH", 16000, 16000), "pixels in a frame, over the limit"),
        (b"stsd", 40, struct.pack(">HH", 0, 16), "size of 0x16"),
        (b"stsz", 8, struct.pack(">I", 2**32 - 1), "frames, over the limit"),
        (b"stsz", 8, struct.pack(">I", 10**6), "shorter than it claims"),
        (b"stsz", 4, struct.pack(">II", 1, 10**7), "cut off"),
        (b"stsz", 12, struct.pack(">I", 2**31), "cut off: frame 0"),
        (b"stco", 8, struct.pack(">I", 2**31), "cut off: frame 0"),
        (b"mdhd", 12, bytes(4), "timescale is 0"),
        (b"stsd", 12, b"apcn", 'codec "apcn" is not supported. Re-encode'),
    ],
)
def test_an_absurd_header_is_refused_when_opened(videos, box, offset, value, message):
    with pytest.raises(DecodeError, match=f"video.mp4: .*{message}"):
        VideoReader(videos.patch(videos.write(ticks=range(3)), box, offset, value))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "only 0 bytes"),
        (b"<!doctype html><title>404</title>", "not an MP4"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_video(tmp_path, content, message):
    (tmp_path / "video.mp4").write_bytes(content)
    with pytest.raises(DecodeError, match=f"video.mp4: .*{message}"):
        VideoReader(tmp_path / "video.mp4")


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.mp4"):
        VideoReader(tmp_path / "absent.mp4")
    with pytest.raises(IsADirectoryError):
        VideoReader(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="no random access"):
        VideoReader(tmp_path / "pipe")


def test_ffmpeg_prints_nothing_and_av_is_not_imported(videos):
    path = videos.patch(videos.write(), b"stsz", 12, struct.pack(">I", 800))
    script = """
import sys, fastdecode
try:
    fastdecode.VideoReader(sys.argv[1]).frames([0])
except fastdecode.DecodeError:
    print("av" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
    assert issubclass(fastdecode.DecodeError, ValueError)
