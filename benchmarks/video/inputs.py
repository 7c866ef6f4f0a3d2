"""The videos of the benchmark: real ones, re-encodings of them, and files of an hour."""

import functools
import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import av

ENCODINGS = {
    "av1-gop2": ("libsvtav1", {"g": "2", "crf": "30", "preset": "8"}),
    "h264-gop250": ("libx264", {"g": "250", "bf": "3", "crf": "23", "sc_threshold": "0"}),
}


@dataclass(frozen=True)
class Layout:
    """What a user who knows their data could tell a reader. Lists are in decoding order."""

    times: list[int]
    keyframes: list[bool]
    positions: list[tuple[int, int]]
    frame_times: list[int]  # In display order.


@functools.cache
def layout(path: Path) -> Layout:
    with av.open(path) as container:
        rows = [(p.pts, p.is_keyframe, (p.pos, p.size)) for p in container.demux(video=0) if p.size]
    times, keyframes, positions = map(list, zip(*rows, strict=True))
    return Layout(times, keyframes, positions, sorted(times))


def videos_of(dataset: Path) -> list[Path]:
    found = sorted(dataset.glob("videos/**/*.mp4"))[:5]
    if not found:
        raise SystemExit(f"{dataset} has no videos/**/*.mp4; name a LeRobot dataset")
    return found


def prepare(dataset: Path, encoding: str | None, folder: Path) -> list[Path]:
    """Copies or re-encodes the dataset's videos into `folder`, unless they are there."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, source in enumerate(videos_of(dataset)):
        paths.append(folder / f"{number}.mp4")
        if not paths[-1].exists():
            partial = folder / "partial.mp4"
            if encoding:
                _encode(source, partial, *ENCODINGS[encoding])
            else:
                shutil.copyfile(source, partial)
            partial.rename(paths[-1])
    return paths


def _encode(source: Path, target: Path, codec: str, options: dict[str, str]) -> None:
    os.environ.setdefault("SVT_LOG", "1")
    with av.open(source) as reader, av.open(target, "w") as writer:
        original = reader.streams.video[0]
        stream = writer.add_stream(codec, original.average_rate, options)
        stream.width, stream.height, stream.pix_fmt = original.width, original.height, "yuv420p"
        for frame in reader.decode(original):
            frame.pict_type = av.video.frame.PictureType.NONE  # Else the old keyframes are kept.
            writer.mux(stream.encode(frame))
        writer.mux(stream.encode())


def one_hour(source: Path) -> Path:
    """The packets of `source`, repeated for an hour."""
    target, partial = source.with_name("hour.mp4"), source.with_name("partial.mp4")
    if target.exists():
        return target
    with av.open(source) as reader, av.open(partial, "w") as writer:
        original = reader.streams.video[0]
        stream = writer.add_stream_from_template(original, opaque=True)
        packets = [
            (bytes(p), p.pts, p.dts, p.duration, p.is_keyframe) for p in reader.demux(original) if p.size
        ]
        for start in itertools.count(0, sum(packet[3] for packet in packets)):
            if start * original.time_base >= 3600:
                break
            for data, pts, dts, duration, is_keyframe in packets:
                packet = av.Packet(data)
                packet.pts, packet.dts, packet.duration = start + pts, start + dts, duration
                packet.time_base, packet.is_keyframe, packet.stream = original.time_base, is_keyframe, stream
                writer.mux(packet)
    return partial.rename(target)


def link_many(videos: list[Path], count: int, folder: Path) -> dict[Path, list[Path]]:
    """`count` hard links in all, by video. To a reader each is a file that it has not met."""
    links: dict[Path, list[Path]] = {video: [] for video in videos}
    for number, video in zip(range(count), itertools.cycle(videos)):
        links[video].append(folder / f"{number}.mp4")
        links[video][-1].hardlink_to(video)
    return links
