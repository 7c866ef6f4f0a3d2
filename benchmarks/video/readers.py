"""Each reader in each setting that could be its fastest, all on one thread, and the floor.

A setting opens the file of a request and yields its frames, singly or in batches, as RGB uint8.
"""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import decord
import torch
import video_reader
from av.video.reformatter import VideoReformatter
from torchcodec.decoders import VideoDecoder
from torchcodec.transforms import Resize
from video.inputs import layout

import fastdecode

torch.set_num_threads(1)
decord.logging.set_level(decord.logging.QUIET)
REFORMATTER = VideoReformatter()


@dataclass(frozen=True)
class Request:
    path: Path
    video: Path  # The file that `path` is a link to.
    indices: range
    size: tuple[int, int] | None


Setting = Callable[[Request], Iterator[Any]]


def batches(indices: range, batch: int | None) -> list[list[int]]:
    step = batch or len(indices)
    return [list(indices[start : start + step]) for start in range(0, len(indices), step)]


def ours(request: Request, batch: int | None = None) -> Iterator[Any]:
    video = fastdecode.VideoReader(request.path)
    for indices in batches(request.indices, batch):
        yield video.frames(indices, request.size)


def ours_reusing(request: Request) -> Iterator[Any]:
    video, out = fastdecode.VideoReader(request.path), None
    for index in request.indices:
        yield (out := video.frames([index], request.size, out=out))


def pyav(request: Request, seek_each: bool = False) -> Iterator[Any]:
    """It is told the timestamps and keeps its scaler."""
    height, width = request.size or (None, None)
    times = layout(request.video).frame_times
    with av.open(request.path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        frames = None
        for index in request.indices:
            if frames is None or seek_each:
                container.seek(times[index], stream=stream)
                frames = container.decode(stream)
            frame = next(frame for frame in frames if frame.pts >= times[index])
            yield REFORMATTER.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()


def torchcodec(request: Request, seek_mode: str, batch: int | None = None) -> Iterator[Any]:
    transforms = [Resize(request.size)] if request.size else None
    decoder = VideoDecoder(
        request.path, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode=seek_mode, transforms=transforms
    )
    for indices in batches(request.indices, batch):
        yield decoder[indices[0]] if len(indices) == 1 else decoder.get_frames_at(indices).data


def decord_reader(request: Request, stream: bool = False) -> Iterator[Any]:
    height, width = request.size or (-1, -1)
    reader = decord.VideoReader(str(request.path), width=width, height=height, num_threads=1)
    if stream:
        yield from (reader.next() for _ in request.indices)
    else:
        yield reader.get_batch(list(request.indices))


def video_reader_rs(request: Request, how: str) -> Iterator[Any]:
    """Its default resize, which is kept, is the fast bilinear one: it does not antialias."""
    height, width = request.size or (None, None)
    reader = video_reader.PyVideoReader(
        str(request.path), threads=1, target_width=width, target_height=height, log_level="quiet"
    )
    if how == "stream":
        yield from reader
    elif how == "decode":
        yield reader.decode()
    else:
        yield reader.get_batch(
            list(request.indices), with_fallback={"auto": None, "seek": False, "scan": True}[how]
        )


def settings(request: Request) -> dict[str, dict[str, Setting]]:
    """By reader and by name, the settings that suit requests like this one."""
    bind, times = functools.partial, layout(request.video).frame_times
    if len(request.indices) == len(times):
        return {
            "fastdecode": {"stream": ours_reusing, "batches of 16": bind(ours, batch=16)},
            "torchcodec": {
                "stream": bind(torchcodec, seek_mode="approximate", batch=1),
                "batches of 16": bind(torchcodec, seek_mode="approximate", batch=16),
            },
            "decord": {"stream": bind(decord_reader, stream=True), "batch": decord_reader},
            "PyAV": {"stream": pyav},
            "video-reader-rs": {how: bind(video_reader_rs, how=how) for how in ["stream", "decode"]},
        }
    keyframes = layout(request.video).keyframes
    skips_gops = len(request.indices) > 1 and len(keyframes) < 10 * sum(keyframes)
    ways = ["auto", "seek", "scan"] if len(times) < 1000 else ["seek"]
    return {
        "fastdecode": {"default": ours},
        "torchcodec": {mode: bind(torchcodec, seek_mode=mode) for mode in ["approximate", "exact"]},
        "decord": {"batch": decord_reader},
        "PyAV": {"seek once": pyav} | ({"seek each": bind(pyav, seek_each=True)} if skips_gops else {}),
        "video-reader-rs": {how: bind(video_reader_rs, how=how) for how in ways},
    }


@functools.cache
def _codec(video: Path) -> Any:
    with av.open(video) as container:
        original = container.streams.video[0].codec_context
        codec = av.CodecContext.create(original.name, "r")
        codec.extradata, codec.thread_count = original.extradata, 1
    codec.open()
    return codec


def floor(request: Request) -> Callable[[], None]:
    """The bare codec, already open, on packets that are already in memory, with no conversion.

    It gets the packets from each keyframe to the last one wanted, and is told to skip those that
    are neither wanted nor referred to. GOPs must be closed.
    """
    file, codec = layout(request.video), _codec(request.video)
    wanted = {file.frame_times[index] for index in request.indices}
    keys = [place for place, is_keyframe in enumerate(file.keyframes) if is_keyframe]
    last_by_key = {
        keys[bisect.bisect(keys, place) - 1]: place for place, time in enumerate(file.times) if time in wanted
    }
    packets = []
    with request.video.open("rb") as data:
        for place in (place for key, last in last_by_key.items() for place in range(key, last + 1)):
            data.seek(file.positions[place][0])
            packet = av.Packet(data.read(file.positions[place][1]))
            packet.pts = file.times[place]
            packets.append((packet, "DEFAULT" if packet.pts in wanted else "NONREF"))

    def run() -> None:
        seen = set()
        for packet, skip in [*packets, (None, "DEFAULT")]:
            codec.skip_frame = skip
            seen.update(frame.pts for frame in codec.decode(packet))
        codec.flush_buffers()
        assert wanted <= seen

    return run
