"""Copies runs of frames from one video file into another, without decoding them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

import fastdecode

from ..errors import DatasetError
from ..storage import is_remote, open_video, reraise_storage_error
from .encoding import exact_rate

UNREADABLE = (av.FFmpegError, fastdecode.DecodeError, OSError, StopIteration, IndexError)
"""What opening or cutting a video may raise. Encoding it instead either gets past that or explains it."""

_UNTAGGED_MATRICES, _FULL_RANGE = (2, 5, 6), 2
"""FFmpeg's numbers for no matrix and for those of BT.601, which is then assumed; and AVCOL_RANGE_JPEG."""
_ZEROS = bytes(6)
"""H.264 and HEVC never hold so many in a row, and other codecs seldom do."""


@dataclass(frozen=True)
class Cut:
    """Packets that decode on their own and hold no other frames, in the order of the file."""

    start_pts: int
    ranks: NDArray[np.int64]
    """Where each packet's frame is shown among them."""
    has_zeros: bool
    """Whether a packet looks as a broken download or disk leaves it."""

    @property
    def delay(self) -> int:
        """How far decoding must run ahead of showing."""
        return int((np.arange(len(self.ranks)) - self.ranks).max())


class VideoSource:
    """A video file that is open for copying runs of its coded frames."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._video = open_video(path)
        self._shown_s = self._video.timestamps
        self._file = path.open("rb") if is_remote(path) else str(path)
        with reraise_storage_error(self._file):
            self._container = av.open(self._file, "r", metadata_errors="ignore")
            self.stream = self._container.streams.video[0]
            context = self.stream.codec_context
            context.thread_count = 1
            stated = _colours(context)
            first = next(self._container.decode(self.stream))
        self._origin_pts = first.pts or 0
        self.codec, self.pixel_format = context.codec.canonical_name, first.format.name
        self.size = first.height, first.width
        self.header, self.delay = context.extradata or b"", context.reorder_depth
        colour = context.colorspace, context.color_range, context.color_primaries, context.color_trc
        self.signature = self.codec, self.pixel_format, self.size, self.header, colour
        """Runs can share a file where this is equal."""
        # Tags that only the container holds are lost, if not in our copy, then in the next tool's.
        self._keeps_colours = stated == (None, False) or stated == self._coded_colours()

    def cut(self, first: int, count: int) -> Cut | None:
        """The packets of just `count` frames from frame `first`, if they give any reader our pictures."""
        assert self.stream.time_base is not None
        ticks = self._shown_s[first : first + count] / float(self.stream.time_base)
        wanted = self._origin_pts + np.rint(ticks).astype(np.int64)
        packets = self._from_keyframe(int(wanted[0]))
        if (
            not self._keeps_colours
            or (start := next(packets, None)) is None
            or not self._starts_afresh(start)
        ):
            return None
        # A frame that is decoded among them but shown after them would come along, and belongs to no episode.
        seen = [(each.pts, _ZEROS in bytes(each)) for each in chain([start], islice(packets, count - 1))]
        times = [pts for pts, _ in seen]
        if None in times or not np.array_equal(np.sort(np.array(times)), wanted) or not np.diff(wanted).all():
            return None
        # These codecs put later frames, unshown, into earlier packets, but never past a keyframe.
        if (
            self.codec in ("av1", "vp9")
            and (after := next(packets, None)) is not None
            and not after.is_keyframe
        ):
            return None
        if not self._video.is_plain(np.arange(first, first + count)):
            return None
        return Cut(int(wanted[0]), wanted.searchsorted(np.array(times)), any(zeros for _, zeros in seen))

    def packets(self, cut: Cut) -> Iterator[av.Packet[Any]]:
        return islice(self._from_keyframe(cut.start_pts), len(cut.ranks))

    def close(self) -> None:
        self._container.close()

    def _coded_colours(self) -> tuple[int | None, bool] | None:
        """The colours of the first frame for a decoder that is told nothing by the container."""
        decoder = av.CodecContext.create(self.stream.codec_context.name, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.extradata, decoder.thread_count = self.header or None, 1
        frames = decoder.decode(av.Packet(bytes(next(self._packets(self._origin_pts))))) or decoder.decode()
        return _colours(frames[0]) if frames else None

    def _from_keyframe(self, pts: int) -> Iterator[av.Packet[Any]]:
        """The packets from the one that is shown at `pts`, or none if that is no keyframe."""
        packets = self._packets(pts)
        for packet in packets:
            if packet.pts == pts and packet.is_keyframe:
                yield packet
                yield from packets
            if packet.pts is None or packet.pts >= pts:
                return

    def _packets(self, pts: int) -> Iterator[av.Packet[Any]]:
        with reraise_storage_error(self._file):
            self._container.seek(pts, stream=self.stream)
        packets = self._container.demux(self.stream)
        while True:
            with reraise_storage_error(self._file):
                packet = next(packets, None)
            if packet is None:
                return
            if packet.size:
                yield packet

    def _starts_afresh(self, keyframe: av.Packet[Any]) -> bool:
        """Whether decoding can start at a keyframe. In H.264 and HEVC, only an IDR picture allows that."""
        if self.codec not in ("h264", "hevc"):
            return True
        field = 4 if self.codec == "h264" else 21
        if len(self.header) <= field or self.header[0] != 1:
            return False
        data, width, position = bytes(keyframe), (self.header[field] & 3) + 1, 0
        while position + width < len(data):
            kind = data[position + width]
            is_idr = (kind & 31) == 5 if self.codec == "h264" else ((kind >> 1) & 63) in (19, 20)
            if is_idr:
                return True
            position += width + int.from_bytes(data[position : position + width])
        return False


def _colours(tagged: Any) -> tuple[int | None, bool]:
    """The matrix, unless it is the one that goes without saying, and whether the range is full."""
    matrix = int(tagged.colorspace)
    return None if matrix in _UNTAGGED_MATRICES else matrix, tagged.color_range == _FULL_RANGE


class VideoCopier:
    """Appends cuts to one MP4 file, and shows its frame n at exactly n / fps, whatever the source's clock."""

    def __init__(self, path: Path, source: VideoSource, fps: float, delay: int) -> None:
        self.frames = 0
        self.bytes = 0
        self.signature, self._delay = source.signature, delay
        self._period = 1 / exact_rate(fps)
        self._container = av.open(str(path), "w", format="mp4", options={"movflags": "faststart"})
        self._stream = self._container.add_stream_from_template(source.stream, opaque=True)
        self._stream.time_base = self._period

    def append(self, source: VideoSource, cut: Cut) -> None:
        start = self.frames
        for rank, original in zip(cut.ranks.tolist(), source.packets(cut), strict=False):
            packet: av.Packet[Any] = av.Packet(bytes(original))  # A new one, which no edit list has hidden.
            packet.stream, packet.time_base = self._stream, self._period
            packet.is_keyframe = original.is_keyframe
            packet.pts, packet.dts, packet.duration = start + rank, self.frames - self._delay, 1
            self.bytes += packet.size
            self._container.mux_one(packet)
            self.frames += 1
        if self.frames != start + len(cut.ranks):
            raise DatasetError(f"{source.path} changed while it was copied; run the command again")

    def close(self) -> None:
        self._container.close()
