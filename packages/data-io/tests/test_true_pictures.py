"""Pictures keep their shape, colours and way up in clips, windows and conversions."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from kinoloom.data_io import Clips, Windows, convert_to_lerobot, open_dataset
from kinoloom.data_io.cli import main

RED = np.array([200, 60, 30])


def write(path, frames, codec="libx264", rotation=0, **fields):
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, {"qmax": "2"} if codec == "mpeg4" else {})
        stream.height, stream.width, stream.pix_fmt = frames[0].height, frames[0].width, frames[0].format.name
        for name, value in fields.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, frame in enumerate(frames):
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path.parent


def discs(height, width, pixel_aspect=1):
    y, x = np.mgrid[:height, :width]
    inside = np.hypot(y - y.mean(), (x - x.mean()) * pixel_aspect) < 20
    return [av.VideoFrame.from_ndarray(np.uint8(255) * inside, "gray").reformat(format="yuv420p")] * 6


def flat(levels, pixel_format, dtype):
    """Frames of which every pixel has these three levels."""
    frame = av.VideoFrame(64, 48, pixel_format)
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(np.full(plane.buffer_size // np.dtype(dtype).itemsize, round(level), dtype).tobytes())
    return [frame] * 6


def everywhere(source, out, reencode):
    """The frames in a clip, in windows, and in a conversion as we read it and as FFmpeg does."""
    dataset = open_dataset(source)
    length = len(dataset[0])
    yield Clips(dataset, length, size=(48, 48))[0].frames
    yield from Windows(dataset, frames=range(length), size=(48, 64))[0].frames.values()
    convert_to_lerobot(dataset, out, task="look", reencode=reencode)
    (episode,) = open_dataset(out)
    yield episode.frames(episode.cameras[0], range(length))
    with av.open(next(out.rglob("*.mp4"))) as container:
        yield np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert main(["check", str(out)]) == 0


def assert_round(frames):
    for frame in frames[..., 1] > 127:
        assert abs(frame.any(0).sum() - frame.any(1).sum()) <= 2 < frame.any(0).sum()


@pytest.mark.parametrize("reencode", [False, True])
class TestEverywhere:
    @pytest.mark.parametrize("rotation", [0, 90])
    def test_wide_pixels(self, tmp_path, reencode, rotation):
        source = write(
            tmp_path / "in/a.mp4", discs(64, 64, 2), rotation=rotation, sample_aspect_ratio=Fraction(2)
        )
        for frames in everywhere(source, tmp_path / "out", reencode):
            assert_round(frames)

    def test_a_size_that_changes(self, tmp_path, reencode):
        for name, size in ("wide", (96, 128)), ("tall", (128, 96)):
            write(tmp_path / f"{name}.webm", discs(*size), "libvpx-vp9")
        (source := tmp_path / "in").mkdir()
        with av.open(source / "call.webm", "w") as joined:
            for number, name in enumerate(["wide", "tall", "wide"]):
                with av.open(tmp_path / f"{name}.webm") as part:
                    if not number:
                        stream = joined.add_stream_from_template(part.streams.video[0], opaque=True)
                    for packet in list(part.demux())[:-1]:
                        packet.pts = packet.dts = packet.pts + 600 * number
                        packet.stream = stream
                        joined.mux(packet)
        for frames in everywhere(source, tmp_path / "out", reencode):
            assert len(frames) == 18
            assert_round(frames)

    @pytest.mark.parametrize(("transfer", "white"), [(18, 0.75), (16, 0.5807)])
    def test_the_reference_white_of_hdr(self, tmp_path, reencode, transfer, white):
        frames = flat([64 + 876 * white, 512, 512], "yuv420p10le", "<u2")
        source = write(tmp_path / "in/a.mov", frames, colorspace=9, color_primaries=9, color_trc=transfer)
        for frames in everywhere(source, tmp_path / "out", reencode):
            assert frames.min() >= 252

    @pytest.mark.parametrize("codec", ["mpeg4", "libx264"])
    def test_colour_that_the_container_states(self, tmp_path, reencode, codec):
        luma = RED @ [0.2126, 0.7152, 0.0722]
        frames = flat([luma, 128 + (RED[2] - luma) / 1.8556, 128 + (RED[0] - luma) / 1.5748], "yuv420p", "u1")
        source = write(tmp_path / "in/a.mkv", frames, codec, colorspace=1, color_range=2)
        for frames in everywhere(source, tmp_path / "out", reencode):
            assert np.abs(frames - RED).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_photographs_that_are_stored_sideways(v2, tmp_path, numbered, kind):
    exif = Image.Exif()
    exif[274] = 6
    for path in v2.glob("data/*/*.parquet"):
        table, cells = pq.read_table(path), []
        for pixels in numbered.draw([row[0] for row in table["action"].to_pylist()]):
            Image.fromarray(np.rot90(pixels)).save(file := io.BytesIO(), kind, exif=exif)
            cells.append({"bytes": file.getvalue(), "path": None})
        pq.write_table(table.append_column("phone", pa.array(cells)), path)
    info = json.loads((v2 / "meta/info.json").read_text())
    info["features"]["phone"] = {"dtype": "image", "shape": [32, 64, 3]}
    (v2 / "meta/info.json").write_text(json.dumps(info))
    assert main(["check", str(v2)]) == 0
    dataset = open_dataset(v2)
    assert numbered.read(Clips(dataset, 3, camera="phone", size=(16, 32), episodes=[2])[4].frames) == [
        104,
        105,
        106,
    ]
    convert_to_lerobot(dataset, tmp_path / "out")
    converted = open_dataset(tmp_path / "out")[1]
    assert numbered.read(converted.frames("observation.images.phone", range(3))) == [50, 51, 52]
