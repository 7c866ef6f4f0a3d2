"""One message of a camera: how it is encoded, and its colours or its depth."""

import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Size
from ...media.pictures import fit_frames
from .cdr import Layout, Numbers, Types

TYPES = re.compile(r"sensor_msgs/msg/(Compressed)?Image|.*/(CompressedVideo|FFMPEGPacket)")
VIDEO_CODECS = ("h264", "hevc")
UNITS_M = {"16uc1": 0.001, "32fc1": 1.0}
"""The depth in one unit of an encoding, by REP 118."""
UNORDERED = ("8uc3", "8uc4")
"""Encodings that do not say which channel is red."""

_RGB, _BGR, _GREY = slice(0, 3), slice(2, None, -1), [0, 0, 0]
_PLAIN: dict[str, tuple[str, int, Any]] = {
    f"{name}{8 * size}": (f"u{size}", channels, order)
    for name, channels, order in [
        ("rgb", 3, _RGB), ("rgba", 4, _RGB), ("bgr", 3, _BGR), ("bgra", 4, _BGR), ("mono", 1, _GREY),
    ]
    for size in (1, 2)
}  # fmt: skip
_PLAIN |= {"8uc1": ("u1", 1, _GREY), "8uc3": ("u1", 3, _RGB), "8uc4": ("u1", 4, _RGB)}
_PLAIN |= {"16uc1": ("u2", 1, _GREY), "32fc1": ("f4", 1, _GREY)}
_MIXED = {"yuyv": "yuyv422", "yuv422_yuy2": "yuyv422", "uyvy": "uyvy422", "yuv422": "uyvy422", "nv12": "nv12"}
_MIXED |= {name: name for name in ("bayer_rggb8", "bayer_bggr8", "bayer_gbrg8", "bayer_grbg8")}
"""FFmpeg's names for the encodings that it converts."""
_PNG, _JPEG = b"\x89PNG", b"\xff\xd8"
_DEPTH_HEAD = struct.Struct("<4xff")
"""What compressedDepth puts before its PNG: the two numbers by which it inverted a depth in floats."""


class Picture(NamedTuple):
    format: str
    """What the message says, in small letters."""
    data: NDArray[np.uint8]
    shape: tuple[int, ...]
    """If it is raw: the height, the width, the bytes in a row, and whether it is big-endian."""

    @classmethod
    def of(cls, message: memoryview, types: Types) -> "Picture":
        fields = Layout(message, types).fields
        names = ("height", "width", "step", "is_bigendian") if "step" in fields else ()
        text, numbers = fields.get("format", fields.get("encoding")), [*map(fields.get, ("data", *names))]
        if not isinstance(text, str) or not all(isinstance(it, Numbers) and it.length for it in numbers):
            raise ValueError("a message holds no picture")
        data, *shape = (each.of(message) for each in numbers if each)
        return cls(text.strip().lower(), data.view(np.uint8), tuple(int(each[0]) for each in shape))

    @property
    def encoding(self) -> str:
        """That of a raw picture or a depth map, a video codec, or "compressed" for a JPEG or a PNG."""
        if self.shape:
            if self.format in _PLAIN or self.format in _MIXED:
                return self.format
        elif self._is_wrapped() or self.data[:4].tobytes().startswith((_PNG, _JPEG)):
            if (source := self.format.partition(";")[0]) in UNITS_M:
                return source
            is_deep_grey = self.data[:4].tobytes() == _PNG and self.data[24:26].tobytes() == b"\x10\0"
            return "mono16" if is_deep_grey or self._is_wrapped() else "compressed"
        elif codec := re.search(r"264|265|hevc", self.format):
            return "h264" if codec[0] == "264" else "hevc"
        raise ValueError(f"the encoding {self.format!r:.60} is not read")

    def depth(self) -> NDArray[Any]:
        """[H, W], in stored units."""
        if (encoding := self.encoding) not in (*UNITS_M, "mono16"):
            raise ValueError(f"a message in {encoding} is no depth map")
        if self.shape:
            return self._pixels()[..., 0]
        start = _DEPTH_HEAD.size if self._is_wrapped() else 0
        stored: NDArray[Any] = fastdecode.decode_images([self.data[start:]], threads=1)[0]
        if stored.dtype != np.uint16 or (encoding == "32fc1" and not start):
            raise ValueError("a depth map was compressed as a picture; record it as compressedDepth")
        stored = stored.reshape(stored.shape[:2])
        if encoding != "32fc1":
            return stored
        scale, offset = map(np.float32, _DEPTH_HEAD.unpack_from(self.data.data))
        with np.errstate(divide="ignore"):
            return np.where(stored == 0, np.float32("nan"), scale / (stored - offset))

    def _is_wrapped(self) -> bool:
        return self.data[_DEPTH_HEAD.size :][:4].tobytes() == _PNG

    def _rows(self, count: int, row_bytes: int) -> NDArray[np.uint8]:
        step = self.shape[2]
        if not 0 < row_bytes <= step or not 0 < count * step <= len(self.data):
            raise ValueError(f"a picture has {len(self.data)} bytes, not {count} rows of {row_bytes}")
        return self.data[: count * step].reshape(count, step)[:, :row_bytes]

    def _pixels(self) -> NDArray[Any]:
        (height, width, _, is_big), (dtype, channels, _) = self.shape, _PLAIN[self.format]
        rows = self._rows(height, width * channels * int(dtype[1]))
        return rows.view("<>"[bool(is_big)] + dtype).reshape(height, width, channels)

    def raw_rgb(self) -> NDArray[np.uint8]:
        if (encoding := self.encoding) in UNITS_M:
            raise ValueError(f"a message in {encoding} is a depth map")
        if encoding in _PLAIN:
            pixels = self._pixels()[..., _PLAIN[encoding][2]]
            return pixels if pixels.itemsize == 1 else (pixels >> 8).astype(np.uint8)
        import av

        (height, width, *_), layout = self.shape, _MIXED[encoding]
        if width % 2 or (height % 2 and "422" not in layout):
            raise ValueError(f"a picture in {encoding} has an odd size")
        if "422" in layout:
            rows = self._rows(height, 2 * width).reshape(height, width, 2)
            rows, layout = rows[..., ::-1] if layout == "uyvy422" else rows, "yuyv422"
        else:
            rows = self._rows(height * 3 // 2 if layout == "nv12" else height, width)
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rows), layout)
        return frame.to_ndarray(format="rgb24").astype(np.uint8, copy=False)


def frames_of(pictures: Sequence[Picture], size: Size | None, crop: Crop | None) -> NDArray[np.uint8]:
    """[N, H, W, 3] RGB of pictures that each stand alone."""
    if all(each.shape for each in pictures):
        return stacked([each.raw_rgb() for each in pictures], size, crop)
    frames = fastdecode.decode_images([each.data for each in pictures], size, crop=crop, rgb=True, threads=1)
    # image_transport gives OpenCV's encoder BGR, and says so. If it says RGB, the file has them swapped.
    return np.ascontiguousarray(frames[..., ::-1]) if "compressed rgb" in pictures[0].format else frames


def stacked(frames: Sequence[NDArray[np.uint8]], size: Size | None, crop: Crop | None) -> NDArray[np.uint8]:
    if len({frame.shape for frame in frames}) > 1:
        raise fastdecode.DecodeError("its pictures change their size")
    return fit_frames(np.stack(frames), size, crop)
