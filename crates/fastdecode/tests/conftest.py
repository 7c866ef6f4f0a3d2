"""Videos whose frames carry their own number, made and read back with PyAV."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pytest

BITS = 8
ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast", "x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "keyint=12:open-gop=0:log-level=none:pools=none"},
    "libsvtav1": {"preset": "8", "crf": "10", "svtav1-params": "keyint=12:lp=1"},
    "libvpx-vp9": {"cpu-used": "5", "g": "12", "crf": "20", "b": "0"},
    "mpeg4": {"g": "12", "bf": "2"},
}
MATRICES = {"ITU709": 1, "ITU601": 6}


class Videos:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def picture(number: int, height: int, width: int) -> np.ndarray:
        """The number in binary bars, above coloured waves that move."""
        y, x = np.mgrid[:height, :width]
        waves = [np.sin((x + 2 * number) / 9), np.sin((y - number) / 7), np.sin((x + y) / 13)]
        rgb = 128 + 90 * np.stack(waves, axis=-1)
        rgb[: height // 2] = 30 + 190 * (number >> (x * BITS // width) & 1)[: height // 2, :, None]
        return rgb.astype(np.uint8)

    @staticmethod
    def numbers(frames: np.ndarray) -> list[int]:
        _, height, width, _ = frames.shape
        bars = frames[:, height // 4, (2 * np.arange(BITS) + 1) * width // (2 * BITS), 1] > 128
        return (bars @ (1 << np.arange(BITS))).tolist()

    @staticmethod
    def reference(path: Path) -> tuple[np.ndarray, np.ndarray]:
        """Frames and their times from PyAV's sequential decode."""
        with av.open(path) as container:
            frames = list(container.decode(video=0))
        times = np.array([frame.time for frame in frames])
        convert = av.video.reformatter.VideoReformatter().reformat
        rgb = [convert(frame, format="rgb24", threads=1).to_ndarray() for frame in frames]
        return np.stack(rgb), times - times[0]

    def write(
        self,
        name: str = "video.mp4",
        codec: str = "libx264",
        *,
        ticks: Sequence[int] = range(40),
        pictures: Iterable[np.ndarray | av.VideoFrame] | None = None,
        size: tuple[int, int] = (64, 96),
        rate: Fraction = Fraction(30),
        pixels: str = "yuv420p",
        matrix: str | None = None,
        full_range: bool = False,
        params: str = "",
        options: dict[str, str] | None = None,
        muxer: dict[str, str] | None = None,
        audio: bool = False,
        rotation: dict[str, Any] | None = None,
    ) -> Path:
        """Frame n is shown at `ticks[n] / rate`. `params` add to the encoder's own parameters."""
        path = self.folder / name
        if codec == "libx265" and len(ticks) < 3:
            params = "bframes=0"  # Else x265 leaves the decoding times of so few frames unset.
        defaults = ENCODER_OPTIONS.get(codec, {})
        settings = {k: f"{v}:{params}" if params and "params" in k else v for k, v in defaults.items()}
        with av.open(path, "w", container_options=muxer or {}) as container:
            sound = container.add_stream("aac", rate=8000, layout="mono") if audio else None
            stream = container.add_stream(codec, rate, settings | (options or {}))
            encoder = stream.codec_context
            (encoder.height, encoder.width), encoder.pix_fmt, encoder.thread_count = size, pixels, 1
            if matrix:
                encoder.colorspace, encoder.color_range = MATRICES[matrix], 2 if full_range else 1
            if rotation:
                stream.set_display_rotation(**rotation)
            pictures = pictures or (self.picture(number, *size) for number in range(len(ticks)))
            for tick, picture in zip(ticks, pictures, strict=True):
                frame = picture
                if isinstance(picture, np.ndarray):
                    frame = av.VideoFrame.from_ndarray(picture, format="rgb24").reformat(
                        format=pixels, dst_colorspace=matrix, dst_color_range="JPEG" if full_range else "MPEG"
                    )
                frame.pts, frame.time_base = tick, 1 / rate
                if sound:
                    silence = av.AudioFrame.from_ndarray(np.zeros((1, 267), np.float32), "fltp", "mono")
                    silence.sample_rate, silence.pts = 8000, 267 * tick
                    container.mux(sound.encode(silence))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    @staticmethod
    def packets(path: Path) -> list[av.Packet]:
        with av.open(path) as container:
            return [packet for packet in container.demux(video=0) if packet.size]

    def remux(self, like: Path, packets: Iterable[av.Packet], name: str) -> Path:
        with av.open(like) as source, av.open(self.folder / name, "w") as container:
            stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
            for packet in packets:
                packet.stream = stream
                container.mux(packet)
        return self.folder / name

    @staticmethod
    def patch(path: Path, box: bytes, offset: int, value: bytes) -> Path:
        """Overwrites bytes at `offset` from the start of the body of the last MP4 box of a kind."""
        data = bytearray(path.read_bytes())
        start = data.rindex(box) + 4 + offset
        data[start : start + len(value)] = value
        path.write_bytes(data)
        return path


@pytest.fixture
def videos(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Videos:
    monkeypatch.setenv("SVT_LOG", "1")
    return Videos(tmp_path)
