"""Video decoding against torchcodec, decord, PyAV, video-reader-rs and the bare codec.

docs/reference/benchmarks.md tells how to set up the peers, and shows the command and its results.
"""

import argparse
import dataclasses
import json
import random
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from video import inputs, readers, report
from video.readers import Request, Setting

import fastdecode

FILES = 1000
SIZE = (224, 224)
FLOOR = ("floor", "")


@dataclasses.dataclass(frozen=True)
class Work:
    title: str
    targets: dict[str, float]
    requests: dict[str, int]  # Fewer where each takes longer.
    frames: int | None
    size: tuple[int, int] | None = SIZE


WORKS = {
    "frame": Work("One frame", {"AV1": 1.15, "H.264": 1.5}, {"AV1": 100, "H.264": 16}, 1),
    "clip": Work("Clip", {"AV1": 1.2, "H.264": 1.3}, {"AV1": 6, "H.264": 8}, 49),
    "whole": Work("Whole video", {"AV1": 1, "H.264": 1}, {"AV1": 2, "H.264": 4}, None, None),
    "hour": Work("Frame of an hour", {"AV1": 2, "H.264": 2}, {"AV1": 30, "H.264": 10}, 1, None),
}


def draw_requests(work: Work, videos: list[Path], count: int) -> list[Request]:
    """Starts are spread evenly over the files and over their length, each at random in its share."""
    rng, requests = random.Random(0), []
    for number in range(count):
        video = videos[number % len(videos)]
        length = len(inputs.layout(video).times)
        indices = range(length)
        if work.frames:
            span = 2 * work.frames - 1
            start = int((number + rng.random()) / count * (length - span))
            start += (start + number) % 2  # With a keyframe every 2 frames, odd starts cost more.
            indices = range(start, start + span, 2)
        requests.append(Request(video, video, indices, work.size))
    rng.shuffle(requests)
    return requests


def seconds(run: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    run()
    return clock() - start


def last_frame(setting: Setting, request: Request) -> np.ndarray:
    (last,) = deque(setting(request), 1)
    frames = np.asarray(last.asnumpy() if hasattr(last, "asnumpy") else last)
    return frames.reshape(-1, *frames.shape[-3:])[-1]


def try_settings(request: Request, clock: Callable[[], float]) -> dict[tuple[str, str], Setting]:
    """Those that give the right frame, without the ones far slower than their reader's best."""
    request, index = dataclasses.replace(request, size=None), request.indices[-1]
    video = fastdecode.VideoReader(request.video)
    near = video.frames([index, index - 1, (index + 1) % len(video)]).astype(np.float32)
    usable = {}
    for reader, settings in readers.settings(request).items():
        trials = {}
        for name, setting in settings.items():
            try:
                start = clock()
                frame, took = last_frame(setting, request), clock() - start
                if np.argmin(np.var(near - frame, axis=(1, 2, 3))) != 0:
                    raise ValueError("gives a neighbouring frame")
                trials[name] = took
            except Exception as error:
                print(f"  {reader}, {name}: {str(error).splitlines()[0][:100]}", file=sys.stderr)
        limit = 2 * min(trials.values(), default=0) + 0.02  # A first call may load code.
        usable |= {(reader, name): settings[name] for name in trials if trials[name] <= limit}
    return usable


def measure(
    work: Work, videos: list[Path], count: int, rounds: int, clock: Callable[[], float]
) -> report.Row:
    """Mean milliseconds per request, each request at its best of `rounds`, each on a new path.

    The readers take turns on each request, so that a slow spell of the machine hits them alike.
    A setting sits out the later rounds if it takes twice as long as the best peer, or a quarter
    longer than another setting of its reader.
    """
    requests = draw_requests(work, videos, count)
    settings = try_settings(requests[0], clock)
    floors = [readers.floor(request) for request in requests]
    times = {key: np.full(count, np.inf) for key in [*settings, FLOOR]}
    rng = random.Random(0)
    with tempfile.TemporaryDirectory(dir=videos[0].parent) as folder:
        links = inputs.link_many(videos, max(FILES, rounds * (count + len(videos))), Path(folder))
        for _ in range(rounds):
            for number, request in enumerate(requests):
                fresh = dataclasses.replace(request, path=links[request.video].pop())
                runs = {key: lambda s=setting, r=fresh: deque(s(r), 0) for key, setting in settings.items()}
                for key, run in rng.sample([*runs.items(), (FLOOR, floors[number])], len(runs) + 1):
                    times[key][number] = min(times[key][number], seconds(run, clock))
            means = {key: times[key].mean() for key in settings}
            limit = 2 * min(mean for key, mean in means.items() if key[0] in report.PEERS)
            for key, mean in means.items():
                if mean > min(limit, *(1.25 * means[other] for other in means if other[0] == key[0])):
                    del settings[key]
    row = {"floor_ms": 1e3 * times.pop(FLOOR).mean(), "ms": {}, "setting": {}}
    for (reader, name), best in sorted(times.items(), key=lambda item: -item[1].mean()):
        row["ms"][reader], row["setting"][reader] = 1e3 * best.mean(), name
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "datasets", type=Path, nargs="+", help="LeRobot folders; the first is also re-encoded"
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("runs/decode_video"), help="for videos and results"
    )
    parser.add_argument("--works", nargs="*", choices=WORKS, default=list(WORKS))
    parser.add_argument("--only", default="", help="measure only the videos whose name contains this")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="instead of wall time, on a busy machine")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    sets = {name: inputs.prepare(args.datasets[0], name, args.folder / name) for name in inputs.ENCODINGS}
    hours = {name: [inputs.one_hour(videos[0])] for name, videos in sets.items()}
    for dataset in args.datasets:
        sets[dataset.name] = inputs.prepare(dataset, None, args.folder / dataset.name)

    rows = []
    for key, work in WORKS.items():
        for name, videos in (hours if key == "hour" else sets).items():
            saved = args.folder / name / f"{key}.json"
            if key in args.works and args.only in name:
                print(f"{work.title}, {name}", file=sys.stderr)
                with av.open(videos[0]) as container:
                    codec = "AV1" if container.streams.video[0].codec.canonical_name == "av1" else "H.264"
                row = measure(work, videos, work.requests[codec], args.rounds, clock)
                saved.write_text(
                    json.dumps(row | {"work": work.title, "input": name, "target": work.targets[codec]})
                )
            if saved.exists():
                rows.append(json.loads(saved.read_text()))
    print(report.table(rows))
    if args.chart:
        args.chart.write_text(report.chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
