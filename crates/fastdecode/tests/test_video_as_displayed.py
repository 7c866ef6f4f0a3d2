"""Frames have the shape and the colours that a player shows, whatever their coding."""

from fractions import Fraction

import av
import numpy as np
import pytest

from fastdecode import DecodeError, VideoReader

COLOURS = np.array([(200, 60, 30), (255, 255, 255), (0, 0, 0), (90, 90, 90), (70, 160, 220), (230, 200, 90)])
WHITE_POINT = (0.3127, 0.329)
PRIMARIES = {
    1: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
    12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
}
LOSSLESS = {
    "libx264": {"qp": "0"},
    "libx265": {"x265-params": "log-level=none:pools=none:lossless=1"},
    "libvpx-vp9": {"lossless": "1"},
}


def disc(height, width, pixel_aspect=1.0):
    y, x = np.mgrid[:height, :width]
    inside = np.hypot(y - y.mean(), (x - x.mean()) * pixel_aspect) < 14
    return np.repeat(255 * inside[..., None], 3, 2).astype(np.uint8)


def assert_round(frames):
    for frame in frames[..., 1] > 127:
        assert abs(frame.any(0).sum() - frame.any(1).sum()) <= 2 < frame.any(0).sum()


def encode(path, codec, frames, options=None, muxer=None, rotation=None, **fields):
    with av.open(path, "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, 10, options)
        first = frames[0]
        fields |= {"height": first.height, "width": first.width, "pix_fmt": first.format.name}
        for name, value in (fields | {"thread_count": 1}).items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, frame in enumerate(frames):
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def discs(size, pixel_aspect=1.0):
    return [
        av.VideoFrame.from_ndarray(disc(*size, pixel_aspect)).reformat(format="yuv420p") for _ in range(3)
    ]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("video.mp4", "libx264", {}),
        ("video.mov", "mpeg4", {}),
        ("video.mp4", "libx265", LOSSLESS["libx265"]),
        # Here only the bitstream says.
        ("video.mkv", "libx264", {"profile": "baseline"}),
        ("video.mkv", "libx264", {"x264-params": "cqm=jvt:interlaced=1"}),
    ],
)
@pytest.mark.parametrize(("ratio", "shown"), [("2", (60, 128)), ("2/3", (90, 64)), ("64/45", (60, 91))])
def test_pixels_are_made_square(tmp_path, name, codec, options, ratio, shown):
    ratio = Fraction(ratio)
    video = VideoReader(
        encode(tmp_path / name, codec, discs((60, 64), float(ratio)), options, sample_aspect_ratio=ratio)
    )
    assert ((video.height, video.width), video.stored_size) == (shown, (60, 64))
    assert_round(video.frames(range(3)))
    assert_round(video.frames([1], (96, 96), crop=(shown[0] // 2 - 24, shown[1] // 2 - 24, 48, 48)))
    assert not video.is_plain([0])


def test_wide_pixels_are_stretched_before_they_are_turned(tmp_path):
    frames = discs((48, 64), 2)
    video = VideoReader(
        encode(tmp_path / "a.mp4", "libx264", frames, rotation=90, sample_aspect_ratio=Fraction(2))
    )
    assert ((video.height, video.width), video.stored_size) == ((128, 48), (64, 48))
    assert_round(video.frames([0]))


def test_each_way_of_stating_the_shape_agrees_with_ffmpeg(videos):
    by_size = videos.patch(videos.write("size.mp4"), b"tkhd", 76, (144 << 16).to_bytes(4))
    by_matrix = videos.patch(videos.write("matrix.mp4"), b"tkhd", 40, (2 << 16).to_bytes(4))
    matroska = videos.write("a.webm", "libvpx-vp9", ticks=[0])
    with_duration = bytes.fromhex("23e38384 01fca055 e086 b08160 ba8140")
    with_displayed_size = bytes.fromhex("e08e b08160 ba8140 54b081c0 54ba8140")
    matroska.write_bytes(matroska.read_bytes().replace(with_duration, with_displayed_size))
    for path, width in [(by_size, 144), (by_matrix, 192), (matroska, 192)]:
        with av.open(path) as container:
            assert 96 * container.streams.video[0].sample_aspect_ratio == width
        assert VideoReader(path).frames([0]).shape == (1, 64, width, 3)


def test_a_shape_that_only_the_pictures_state_is_kept_between_bars(tmp_path):
    frames = discs((64, 64), 2)
    path = encode(tmp_path / "a.mkv", "libx265", frames, LOSSLESS["libx265"], sample_aspect_ratio=Fraction(2))
    assert_round(VideoReader(path).frames([0], (128, 128)))
    assert not VideoReader(path).is_plain([0])


def test_a_ratio_near_one_is_ignored_and_an_absurd_one_refused(tmp_path):
    near = encode(tmp_path / "a.mp4", "libx264", discs((64, 640)), sample_aspect_ratio=Fraction(427, 426))
    assert VideoReader(near).width == 640
    assert VideoReader(near).is_plain(range(3))
    absurd = encode(tmp_path / "b.mp4", "libx264", discs((64, 64)), sample_aspect_ratio=Fraction(20))
    with pytest.raises(DecodeError, match=r"b\.mp4.* 20\.000 times as wide.*setsar"):
        VideoReader(absurd)


@pytest.mark.parametrize(
    ("name", "codec", "params"),
    [
        ("webm", "libvpx-vp9", ""),
        ("mkv", "libsvtav1", ""),
        ("mkv", "libx264", "bframes=0:repeat-headers=1"),
        ("mp4", "libx265", "bframes=0:repeat-headers=1"),
    ],
)
def test_a_phone_that_is_turned_and_back(videos, name, codec, params):
    sizes, parts = [(96, 128), (128, 96), (96, 128)], []
    for number, size in enumerate(sizes):
        pictures, ticks = [255 - disc(*size)] * 4, range(4 * number, 4 * number + 4)
        parts.append(
            videos.write(f"{number}.{name}", codec, ticks=ticks, size=size, pictures=pictures, params=params)
        )
    packets = [packet for part in parts for packet in videos.packets(part)]
    video = VideoReader(videos.remux(parts[0], packets, f"joined.{name}"))
    frames = video.frames(range(12))
    assert not frames[4:8, :, :28].any()
    assert not frames[4:8, :, 100:].any()
    assert_round(255 - frames[:, :, 30:98])
    assert_round(255 - video.frames([5], (48, 32), crop=(0, 32, 96, 64)))
    assert not video.frames([5], (7, 7), crop=(0, 0, 20, 20)).any()
    runs = [range(4), range(12), range(5, 7), range(8, 12)]
    assert [video.is_plain(run) for run in runs] == [True, False, False, True]


def to_xyz(primaries):
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in [*PRIMARIES[primaries], WHITE_POINT]]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])


def signal_of(light, primaries, transfer):
    """BT.709 light, with white at 1, as the signal that BT.2100 gives it with white at 203 nits."""
    light = np.maximum(light @ np.linalg.solve(to_xyz(primaries), to_xyz(1)).T, 1e-12)
    if transfer == 16:
        power = (light * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == 18:
        shown = light * 203 / 1000
        scene = shown * (shown @ to_xyz(9)[1])[:, None] ** (1 / 1.2 - 1)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return light ** (1 / 2.4)


def bars(signal, red=0.2627, blue=0.0593):
    """A frame of 10 bits with a bar of 16 columns for each signal."""
    luma = signal @ [red, 1 - red - blue, blue]
    chroma = [512 + 896 * (signal[:, n] - luma) / (2 - 2 * weight) for n, weight in ((2, blue), (0, red))]
    frame = av.VideoFrame(16 * len(signal), 32, "yuv420p10le")
    for plane, levels in zip(frame.planes, [64 + 876 * luma, *chroma], strict=True):
        rows = np.zeros((plane.height, plane.line_size // 2), "<u2")
        rows[:, : plane.width] = np.rint(levels).repeat(plane.width // len(signal))
        plane.update(rows.tobytes())
    return frame


@pytest.mark.parametrize(("primaries", "transfer"), [(9, 18), (9, 16), (9, 14), (12, 1), (1, 16)])
@pytest.mark.parametrize(("name", "codec"), [("a.mov", "libx265"), ("a.mkv", "libx264")])
def test_hdr_and_wide_gamuts_come_back_as_ordinary_colours(tmp_path, name, codec, primaries, transfer):
    frame = bars(signal_of((COLOURS / 255) ** 2.4, primaries, transfer))
    tags = {"colorspace": 9, "color_primaries": primaries, "color_trc": transfer, "color_range": 1}
    video = VideoReader(encode(tmp_path / name, codec, [frame] * 3, LOSSLESS[codec], **tags))
    # Rounding to 10 bits moves the dark channel of a strong colour by up to 3 levels.
    assert np.abs(video.frames([0])[0, 9, 8::16] - COLOURS).max() <= 3
    assert np.abs(video.frames([0], (5, 20), crop=(2, 16, 20, 80))[0, 2, 2::4] - COLOURS[1:]).max() <= 3
    assert not video.is_plain([0])


@pytest.mark.parametrize("name", ["a.webm", "a.mp4"])
def test_hdr_in_vp9_whose_tags_are_in_the_container(tmp_path, name):
    frame = bars(signal_of((COLOURS[1:4] / 255) ** 2.4, 9, 18)).reformat(format="yuv420p")
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    video = VideoReader(encode(tmp_path / name, "libvpx-vp9", [frame], LOSSLESS["libvpx-vp9"], **tags))
    assert np.abs(video.frames([0])[0, 8:24, 8::16].mean(0) - COLOURS[1:4]).max() <= 3


def test_a_highlight_keeps_its_hue(tmp_path):
    frame = bars(signal_of(np.array([(4, 2, 1), (3, 3, 3.0)]), 9, 16))
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}
    shown = VideoReader(encode(tmp_path / "a.mp4", "libx264", [frame], {"qp": "0"}, **tags)).frames([0])
    assert np.abs(shown[0, 0, 8::16] - 255 * np.array([(1, 0.5, 0.25), (1, 1, 1)]) ** (1 / 2.4)).max() <= 2


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_tags_that_only_the_container_has(tmp_path, codec):
    frames = [bars(COLOURS / 255, 0.2126, 0.0722).reformat(format="yuv420p")] * 3
    with (
        av.open(encode(tmp_path / "bare.mkv", codec, frames, LOSSLESS[codec])) as bare,
        av.open(tmp_path / "tagged.mkv", "w") as tagged,
    ):
        stream = tagged.add_stream_from_template(bare.streams.video[0], opaque=True)
        stream.codec_context.colorspace = 1
        tagged.start_encoding()
        for packet in list(bare.demux())[:-1]:
            packet.stream = stream
            tagged.mux(packet)
    video = VideoReader(tmp_path / "tagged.mkv")
    assert np.abs(video.frames([0])[0, 9, 8::16] - COLOURS).max() <= 3
    assert np.abs(video.frames([0], (8, 24))[0, 4, 2::4] - COLOURS).max() <= 2


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1", "libvpx-vp9", "mpeg4"])
def test_ordinary_video_is_plain_unless_it_is_turned(videos, codec):
    assert VideoReader(videos.write(codec=codec, ticks=range(15), matrix="ITU709")).is_plain(range(3, 15))
    assert not VideoReader(videos.write(codec=codec, ticks=range(3), rotation={"degrees": 180})).is_plain([1])


def test_3gp_is_read(videos):
    path = videos.write("a.3gp", "h263", ticks=range(14), size=(144, 176), rate=Fraction(15))
    frames = VideoReader(path).frames([13, 2])
    assert frames.shape == (2, 144, 192, 3)
    assert videos.numbers(frames) == [13, 2]


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "kind"),
    [
        ("a.ts", "libx264", "yuv420p", "transport stream"),
        ("a.m2ts", "libx264", "yuv420p", "transport stream"),
        ("a.gif", "gif", "rgb8", "GIF"),
        ("a.avi", "mpeg4", "yuv420p", "AVI"),
        ("a.flv", "libx264", "yuv420p", "Flash"),
        ("a.mpg", "mpeg2video", "yuv420p", "program stream"),
        ("a.wmv", "wmv2", "yuv420p", "Windows Media"),
    ],
)
def test_other_containers_are_refused_by_name(videos, name, codec, pixels, kind):
    with pytest.raises(DecodeError, match=f"{name}: this is .*{kind}.*ffmpeg -i"):
        VideoReader(videos.write(name, codec, ticks=range(2), pixels=pixels))
