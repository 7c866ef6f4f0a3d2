"""Cameras whose messages are packets of H.264 or H.265, one picture in each, with start codes."""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

_START_CODE = re.compile(rb"\x00\x00\x01")
_KEPT_DECODERS = 8

_Frames = Iterator[av.VideoFrame]
_paused: dict[Hashable, tuple[int, _Frames]] = {}
"""Decoders, each with the number of its next picture, so that reading on starts at no keyframe again."""


def packet_contents(packet: NDArray[np.uint8], codec: str) -> tuple[bytes, bool, bool]:
    """Its parameter sets, whether it has a picture, and whether decoding can start at that (an IDR)."""
    data, settings = packet.tobytes(), b""
    starts = (match.end() for match in _START_CODE.finditer(data, 0, len(data) - 1))
    if (start := next(starts, None)) not in (3, 4):
        raise ValueError("a packet of video has no start code")
    while start is not None:
        kind = data[start] & 31 if codec == "h264" else data[start] >> 1 & 63
        if kind in (range(1, 6) if codec == "h264" else range(32)):
            return settings, True, kind in ((5,) if codec == "h264" else (19, 20))
        following = next(starts, None)
        if kind in ((7, 8) if codec == "h264" else (32, 33, 34)):
            settings += data[start - 3 : following and following - 3]
        start = following
    return settings, False, False


def delay_of(keyframe: bytes, codec: str) -> int:
    """How many packets later a picture leaves the decoder. It is 0 without B-frames."""
    decoder = _decoder(codec)
    try:
        if not (decoder.decode(av.Packet(keyframe)) or decoder.decode()):
            raise ValueError("a keyframe cannot be decoded")
    except av.FFmpegError:
        raise ValueError("a keyframe cannot be decoded") from None
    return int(decoder.reorder_depth)


def decode(
    key: Hashable,
    codec: str,
    wanted: list[int],
    keyframes: NDArray[np.int64],
    packets: Callable[[int], Iterator[bytes]],
) -> list[NDArray[np.uint8]]:
    """The `wanted` pictures, which rise. `packets` gives those from a keyframe to before the next."""
    position, frames = _paused.pop(key, (0, None))
    pictures = []
    try:
        for number in wanted:
            group = int(keyframes.searchsorted(number, "right")) - 1
            if frames is None or not keyframes[group] < position <= number:
                position, frames = int(keyframes[group]), _frames(codec, packets(group))
            while position <= number:
                if (frame := next(frames, None)) is None or frame.is_corrupt:
                    raise ValueError(f"picture {position} of its video is damaged or was lost")
                position += 1
            assert frame is not None
            pictures.append(frame.to_ndarray(format="rgb24").astype(np.uint8, copy=False))
    except av.FFmpegError as error:
        raise ValueError(f"picture {position} of its video cannot be decoded: {error.strerror}") from None
    if frames is not None:
        _paused[key] = position, frames
    for oldest in list(_paused)[:-_KEPT_DECODERS]:
        _paused.pop(oldest, None)
    return pictures


def _frames(codec: str, packets: Iterator[bytes]) -> _Frames:
    decoder = _decoder(codec)
    for packet in packets:
        yield from decoder.decode(av.Packet(packet))
    yield from decoder.decode()


def _decoder(codec: str) -> Any:
    decoder = av.CodecContext.create(codec, "r")
    decoder.thread_count = 1
    return decoder
