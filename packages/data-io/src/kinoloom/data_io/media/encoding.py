"""Writes H.264 in MP4."""

import os
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.files import atomic_write

from ..storage import local_path

_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's AVCOL_SPC_SMPTE170M and AVCOL_RANGE_MPEG

Quality = Literal["auto", "compact", "lossless"]
"""How pictures are stored. "compact" is 4:2:0 at CRF 18, which every browser and editor opens. "auto" is the
same, but 4:4:4 at CRF 8 for small pictures. "lossless" is RGB, and gives back every byte."""

_SMALL_PIXELS = 160 * 160
"""In pictures up to this area an object is a few pixels wide, and colour at half resolution washes it out."""


def exact_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(10_000)


class VideoEncoder:
    """Appends runs of frames to one file; each run starts with a keyframe.

    `threads` = 0 uses every core, which makes the bytes depend on the machine.
    """

    codec = "h264"

    def __init__(
        self,
        path: Path,
        height: int,
        width: int,
        fps: float,
        *,
        quality: Quality = "auto",
        keyframe_every: int = 30,
        threads: int = 0,
    ) -> None:
        import av

        self.frames = 0
        self.bytes = 0
        self._can_flush = True
        fine = quality == "auto" and height * width <= _SMALL_PIXELS
        if quality == "lossless":
            encoder, crf, self._input_format, self.pixel_format = "libx264rgb", 0, "rgb24", "gbrp"
        else:
            encoder, crf = "libx264", (8 if fine else 18)
            # 4:2:0 cannot hold an odd size, and cutting a row off would change the data.
            self._input_format = "yuv444p" if fine or height % 2 or width % 2 else "yuv420p"
            self.pixel_format = self._input_format
        self._container = av.open(str(path), "w", format="mp4", options={"movflags": "faststart"})
        options = {
            "crf": str(crf),
            "g": str(keyframe_every),
            "bf": "0",
            "preset": "veryfast",
            "forced-idr": "1",
            # Otherwise the bytes differ between processors, and with AVX-512 even between runs.
            "x264-params": "cpu-independent=1",
        }
        stream = self._container.add_stream(encoder, rate=exact_rate(fps), options=options)
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        stream.height, stream.width, stream.pix_fmt = height, width, self._input_format
        context = stream.codec_context
        if quality != "lossless":
            context.colorspace, context.color_range = _BT601, _LIMITED_RANGE
        # Handing small pictures to threads costs more than encoding them.
        context.thread_count = 1 if height * width < 256 * 256 else threads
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
            packets = self._stream.encode(frame)
            self.bytes += sum(packet.size for packet in packets)
            self._container.mux(packets)
            self.frames += 1
        self._can_flush = True

    def close(self) -> None:
        try:
            if self._can_flush:  # After a failed write, another would crash FFmpeg.
                self._container.mux(self._stream.encode(None))
        finally:
            self._container.close()


def write_video(path: str | os.PathLike[str], frames: NDArray[np.uint8], fps: float) -> None:
    """Write [N, H, W, 3] uint8 RGB frames as an MP4 file that every player opens."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise ValueError(f"frames must be uint8 [N, H, W, 3], not {frames.dtype} {list(frames.shape)}")
    with atomic_write(local_path(path)) as partial:
        encoder = VideoEncoder(partial, frames.shape[1], frames.shape[2], fps, quality="compact")
        encoder.append(frames)
        encoder.close()
