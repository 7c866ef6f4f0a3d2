"""`episodes score` beside PySceneDetect, on clips with planted cuts, in processor time.

    uv run --with scenedetect python benchmarks/score.py FOLDER [--footage VIDEO ...]

The clips are made in FOLDER unless they are there. Their shots are pans over generated scenes or, with
--footage, stretches of videos that have no cuts of their own. Both tools are called in this process, on one
thread, with their imports done. Each of PySceneDetect's settings is tried once, and the fastest are then
timed in turns with ours. A cut counts as found within the frames that a setting skips.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import av
import cv2
import numpy as np
import scenedetect
from scenedetect import detectors
from scenedetect.common import Interpolation
from turns import median_seconds

import fastdecode
from kinoloom.data_io.cli import main as episodes

SIZE, FPS, FRAMES = (360, 640), 30, 150
DETECTORS = ("ContentDetector", "AdaptiveDetector", "HistogramDetector", "HashDetector")


def generated_shot(random: np.random.Generator, count: int) -> np.ndarray:
    """A camera drifts over clouds of every scale, while a disc crosses them."""
    height, width = (side + 300 for side in SIZE)
    scene = random.uniform(70, 180, 3) + sum(
        cv2.resize(random.normal(0, 60 / cells**0.4, (cells, cells, 3)) * [1, 0.3, 0.3], (width, height))
        @ np.array([[1, 1, 1], [1, 0, -1], [-0.5, 1, -0.5]])
        for cells in (4, 12, 40, 120, 300)
    )
    scene, (pan, way) = scene.clip(0, 255).astype(np.uint8), random.uniform(-1, 1, (2, 2))
    frames = []
    for step in range(count):
        frame = cv2.warpAffine(scene, np.c_[np.eye(2), pan * step - 150], SIZE[::-1])
        frames.append(cv2.circle(frame, (way * 3 * step + [320, 180]).astype(int), 40, (200, 60, 40), -1))
    return np.stack(frames)


def make_clips(folder: Path, count: int, footage: list[Path], x264: str) -> None:
    """Each clip has none, one or two cuts. `x264` changes the encoder's default settings."""
    random, planted, videos = np.random.default_rng(0), {}, itertools.cycle(footage)
    (folder / "clips").mkdir(parents=True)
    for number in range(count):
        cuts = [int(random.integers(first, first + 35)) for first in (25, 90)[: number % 3]]
        planted[name := f"{number:03}.mp4"] = cuts
        with av.open(str(folder / "clips" / name), "w") as out:
            stream = out.add_stream("libx264", rate=FPS, options={"x264-params": x264})
            stream.height, stream.width = SIZE
            for length in np.diff([0, *cuts, FRAMES]):
                if footage:
                    video = fastdecode.VideoReader(next(videos))
                    steps = np.arange(length) + random.integers(max(len(video) - length, 1))
                    frames = video.frames(len(video) - 1 - abs(len(video) - 1 - steps), SIZE)
                else:
                    frames = generated_shot(random, length)
                for frame in frames:
                    out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            out.mux(stream.encode())
    (folder / "planted.json").write_text(json.dumps(planted))


def ours(folder: Path) -> dict[str, list[int]]:
    table = folder / "scores.csv"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        status = episodes(["score", str(folder / "clips"), f"--out={table}", "--overwrite", "--workers=1"])
    assert status == 0
    with table.open() as file:
        return {row["name"]: list(map(int, row["cut_steps"].split())) for row in csv.DictReader(file)}


def theirs(folder: Path, detector: str, backend: str, downscale: int, skip: int) -> dict[str, list[int]]:
    found = {}
    for path in sorted((folder / "clips").iterdir()):
        manager = scenedetect.SceneManager()
        manager.auto_downscale, manager.interpolation = False, Interpolation.NEAREST
        manager.downscale = downscale
        manager.add_detector(getattr(detectors, detector)())
        options = {"threading_mode": "NONE"} if backend == "pyav" else {}
        manager.detect_scenes(scenedetect.open_video(str(path), backend=backend, **options), frame_skip=skip)
        found[path.name] = [start.frame_num for start, _ in manager.get_scene_list()[1:]]
    return found


def grade(found: dict[str, list[int]], planted: dict[str, list[int]], skip: int) -> tuple[int, int]:
    """How many planted cuts were found, and how many others."""
    hits = sum(any(abs(it - cut) <= skip for it in found[name]) for name in planted for cut in planted[name])
    return hits, sum(map(len, found.values())) - hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--clips", type=int, default=24)
    parser.add_argument("--footage", type=Path, nargs="+", default=[])
    parser.add_argument("--x264", default="", help="settings of the encoder, such as bframes=0")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    if not (folder := arguments.folder).exists():
        make_clips(folder, arguments.clips, arguments.footage, arguments.x264)
    planted = json.loads((folder / "planted.json").read_text())

    # OpenCV's decoder would start a thread for each core, which costs more processor time.
    capture = cv2.VideoCapture
    patch(
        "cv2.VideoCapture", lambda path, _: capture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    ).start()
    contenders = {"episodes score": (partial(ours, folder), 0)}
    for skip in (0, 7):
        tried = {}
        for settings in [*((it, "opencv", 16) for it in DETECTORS), ("HistogramDetector", "pyav", 16)]:
            began = time.process_time()
            hits, others = grade(theirs(folder, *settings, skip), planted, skip)
            tried[settings] = time.process_time() - began
            print(f"tried {settings}, skipping {skip}: {tried[settings]:.2f} s, {hits} found, {others} false")
        fastest = min(tried, key=tried.__getitem__)
        contenders[f"PySceneDetect {fastest}, skipping {skip}"] = (
            partial(theirs, folder, *fastest, skip),
            skip,
        )
    grades = [grade(run(), planted, skip) for run, skip in contenders.values()]
    seconds = median_seconds([run for run, _ in contenders.values()], arguments.rounds, time.process_time)
    print(f"PySceneDetect {scenedetect.__version__}; {sum(map(len, planted.values()))} cuts were planted")
    for name, taken, (hits, others) in zip(contenders, seconds, grades, strict=True):
        rate = len(planted) * FRAMES / taken
        print(
            f"{name}: {rate:,.0f} frames/s ({taken / seconds[0]:.2f}x our time), {hits} found, {others} false"
        )


if __name__ == "__main__":
    main()
