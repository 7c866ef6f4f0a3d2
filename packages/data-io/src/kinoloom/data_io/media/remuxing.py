"""Copies runs of frames from one video file into another, without decoding them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from ..errors import DatasetError
from ..storage import is_remote, open_video, reraise_storage_error
from .encoding import exact_rate

_CODECS = ("h264", "hevc", "av1", "vp9", "mpeg4")
_MOST_REORDERED = 16
_LEAD_FRAMES = 300
"""A run is copied from the keyframe before it, if that is no further off than this, or than its length."""


@dataclass(frozen=True)
class Cut:
    """Packets that decode on their own, in the order of the file."""

    start_pts: int
    ranks: NDArray[np.int64]
    """Where each packet's frame is shown among them."""
    lead: int
    """How many frames are shown before the first that was asked for."""

    @property
    def delay(self) -> int:
        """How far decoding must run ahead of showing."""
        return int((np.arange(len(self.ranks)) - self.ranks).max())


class VideoSource:
    """A video file that is open for copying runs of its coded frames."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._shown_s = open_video(path).timestamps
        self._file = path.open("rb") if is_remote(path) else str(path)
        with reraise_storage_error(self._file):
            self._container = av.open(self._file, "r", metadata_errors="ignore")
            self.stream = self._container.streams.video[0]
            context = self.stream.codec_context
            context.thread_count = 1
            first = next(self._container.decode(self.stream))
        self._origin_pts = first.pts or 0
        self.codec, self.pixel_format = context.codec.canonical_name, first.format.name
        self.size = first.height, first.width
        self._header = context.extradata or b""
        self._upright = first.side_data.get("DISPLAYMATRIX") is None
        colour = context.colorspace, context.color_range, context.color_primaries, context.color_trc
        self.signature = self.codec, self.pixel_format, self.size, self._header, colour
        """Runs can share a file where this is equal."""

    def cut(self, first: int, count: int) -> Cut | None:
        """The packets for `count` frames from frame `first`, or None where they cannot stand alone."""
        if self.codec not in _CODECS or not self._upright:  # Not every reader applies a rotation.
            return None
        assert self.stream.time_base is not None
        ticks = self._shown_s[first : first + count] / float(self.stream.time_base)
        wanted = self._origin_pts + np.rint(ticks).astype(np.int64)
        start, end = int(wanted[0]), int(wanted[-1])
        limit = count + max(count, _LEAD_FRAMES) + _MOST_REORDERED
        times: list[int] = []
        found = 0
        for packet in self._packets(start):
            if packet.pts is None or len(times) > limit:
                return None
            if packet.is_keyframe and packet.pts <= start and self._starts_afresh(packet):
                times, found = [], 0
            elif not times:
                return None
            # The frames that are shown before the last packet taken come along, so as to leave no hole.
            if found == count and packet.pts > max(times):
                break
            times.append(packet.pts)
            found += start <= packet.pts <= end
        shown = np.sort(times)
        lead = int(shown.searchsorted(start))
        if not times or shown[0] != times[0] or not np.array_equal(shown[lead : lead + count], wanted):
            return None
        return Cut(times[0], shown.searchsorted(times), lead) if np.diff(shown).all() else None

    def packets(self, cut: Cut) -> Iterator[av.Packet[Any]]:
        packets = self._packets(cut.start_pts)
        for packet in packets:
            if packet.pts == cut.start_pts:
                yield packet
                yield from islice(packets, len(cut.ranks) - 1)
                return

    def close(self) -> None:
        self._container.close()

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
        if len(self._header) <= field or self._header[0] != 1:
            return False
        data, width, position = bytes(keyframe), (self._header[field] & 3) + 1, 0
        while position + width < len(data):
            kind = data[position + width]
            is_idr = (kind & 31) == 5 if self.codec == "h264" else ((kind >> 1) & 63) in (19, 20)
            if is_idr:
                return True
            position += width + int.from_bytes(data[position : position + width])
        return False


class VideoCopier:
    """Appends cuts to one MP4 file, and shows its frame n at exactly n / fps, whatever the source's clock."""

    def __init__(self, path: Path, source: VideoSource, cut: Cut, fps: float) -> None:
        self.frames = 0
        self.bytes = 0
        self.codec, self.pixel_format = source.codec, source.pixel_format
        self._signature, self._delay = source.signature, cut.delay
        self._period = 1 / exact_rate(fps)
        self._container = av.open(str(path), "w", format="mp4", options={"movflags": "faststart"})
        self._stream = self._container.add_stream_from_template(source.stream, opaque=True)
        self._stream.time_base = self._period

    def takes(self, source: VideoSource, cut: Cut) -> bool:
        return source.signature == self._signature and cut.delay <= self._delay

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
