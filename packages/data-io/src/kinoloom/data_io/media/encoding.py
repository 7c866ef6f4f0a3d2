"""Writes MP4 files: H.264, or the codec of the copied video that they lie beside."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.files import atomic_write

from ..episode import Size
from ..storage import local_path

_BT601, _LIMITED_RANGE, _FULL_RANGE = 6, 1, 2  # FFmpeg's AVCOL_SPC_SMPTE170M, AVCOL_RANGE_MPEG and _JPEG

Quality = Literal["auto", "compact", "lossless"]
"""How pictures are stored. "compact" is 4:2:0 at CRF 18, which every browser and editor opens. "auto" is the
same, but 4:4:4 at CRF 8 for small pictures. "lossless" is RGB, and gives back every byte."""

_SMALL_PIXELS = 160 * 160
"""In pictures up to this area an object is a few pixels wide, and colour at half resolution washes it out."""
_KEYFRAME_EVERY = 30
_SMALLEST_SIDE = 64
"""The encoders of HEVC and AV1 may refuse less."""
_ENCODERS = {
    # Without cpu-independent, the bytes differ between processors, and with AVX-512 even between runs.
    "h264": ("libx264", {"preset": "veryfast", "forced-idr": "1", "x264-params": "cpu-independent=1"}),
    "hevc": (
        "libx265",
        {"preset": "veryfast", "forced-idr": "1", "x265-params": "log-level=none:pools=none:open-gop=0"},
    ),
    "av1": ("libsvtav1", {"preset": "10", "svtav1-params": "lp=1"}),
    "vp9": ("libvpx-vp9", {"cpu-used": "5", "b": "0"}),
    "mpeg4": ("mpeg4", {"qmax": "2"}),
}


@dataclass(frozen=True)
class Encoding:
    codec: str
    pixel_format: str
    crf: int
    delay: int = 0
    """By how many frames decoding runs ahead of showing. Files can be joined only where this is equal."""


def encoding_for(quality: Quality, size: Size) -> Encoding:
    if quality == "lossless":
        return Encoding("h264", "gbrp", 0)
    fine = quality == "auto" and size[0] * size[1] <= _SMALL_PIXELS
    # 4:2:0 cannot hold an odd size, and cutting a row off would change the data.
    return Encoding("h264", "yuv444p" if fine or size[0] % 2 or size[1] % 2 else "yuv420p", 8 if fine else 18)


def can_encode(codec: str, pixel_format: str, size: Size) -> bool:
    """Whether colour pictures of this size can be written so."""
    import av

    if codec not in _ENCODERS or pixel_format.startswith("gray"):
        return False
    if codec in ("hevc", "av1") and min(size) < _SMALLEST_SIDE:
        return False
    formats = av.Codec(_ENCODERS[codec][0], "w").video_formats or ()
    return pixel_format in (each.name for each in formats) or (codec, pixel_format) == ("h264", "gbrp")


def exact_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(10_000)


class VideoEncoder:
    """Appends runs of frames to one file; each run starts with a keyframe.

    `threads` = 0 uses every core, which makes the bytes depend on the machine.
    """

    def __init__(self, path: Path, size: Size, fps: float, encoding: Encoding, threads: int = 0) -> None:
        import av

        self.frames = 0
        self.bytes = 0
        self._can_flush, self._delay = True, encoding.delay
        (encoder, tuning), self._input_format = _ENCODERS[encoding.codec], encoding.pixel_format
        if (encoding.codec, encoding.pixel_format) == ("h264", "gbrp"):
            encoder, self._input_format = "libx264rgb", "rgb24"
        if encoding.codec == "av1":
            os.environ.setdefault("SVT_LOG", "1")  # It has no other way to keep its banner off the terminal.
        self._container = av.open(str(path), "w", format="mp4", options={"movflags": "faststart"})
        options = {"crf": str(encoding.crf), "g": str(_KEYFRAME_EVERY), "bf": "0", **tuning}
        stream = self._container.add_stream(encoder, rate=exact_rate(fps), options=options)
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        (stream.height, stream.width), stream.pix_fmt = size, self._input_format
        context = stream.codec_context
        if self._input_format.startswith("yuv"):
            is_full = self._input_format.startswith("yuvj")
            context.colorspace, context.color_range = _BT601, _FULL_RANGE if is_full else _LIMITED_RANGE
        # Handing small pictures to threads costs more than encoding them.
        context.thread_count = 1 if size[0] * size[1] < 256 * 256 else threads
        self._converter = av.video.reformatter.VideoReformatter()

    def append(self, frames: Iterable[NDArray[np.uint8]]) -> None:
        """Encode a run of frames, each [H, W, 3] uint8 RGB."""
        import av

        self._can_flush = False
        matrix = av.video.reformatter.Colorspace.ITU601
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            if self._input_format != "rgb24":
                frame = self._converter.reformat(
                    frame, format=self._input_format, dst_colorspace=matrix, threads=1
                )
            frame.pts = self.frames
            if number == 0:
                frame.pict_type = av.video.frame.PictureType.I
            self._mux(self._stream.encode(frame))
            self.frames += 1
        self._can_flush = True

    def close(self) -> None:
        try:
            if self._can_flush:  # After a failed write, another would crash FFmpeg.
                self._mux(self._stream.encode(None))
        finally:
            self._container.close()

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.dts, packet.duration = packet.pts - self._delay, 1
            self.bytes += packet.size
        self._container.mux(packets)


def write_video(path: str | os.PathLike[str], frames: NDArray[np.uint8], fps: float) -> None:
    """Write [N, H, W, 3] uint8 RGB frames as an MP4 file that every player opens."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise ValueError(f"frames must be uint8 [N, H, W, 3], not {frames.dtype} {list(frames.shape)}")
    with atomic_write(local_path(path)) as partial:
        size = frames.shape[1:3]
        encoder = VideoEncoder(partial, size, fps, encoding_for("compact", size))
        encoder.append(frames)
        encoder.close()
