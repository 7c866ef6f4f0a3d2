"""`episodes stats` beside pyarrow reading the same columns, and beside a loop over LeRobot's dataset class.

    uv run python benchmarks/episode_stats.py scale [--frames N ...] [--row-groups episode|large] [-- OPTIONS]
    uv run python benchmarks/episode_stats.py lerobot --python PYTHON [--dataset PATH]

`scale` writes LeRobot v3.0 datasets with a state and an action of 14 float32 dimensions each. Our time is
that of the whole command, from the start of the interpreter; pyarrow's is that of the read alone. `lerobot`
needs the interpreter of an environment that has the `lerobot` package. Files are read from the page cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kinoloom.data_io import LeRobotWriter

COLUMNS = ["observation.state", "action"]
DIMENSIONS, EPISODE_FRAMES, FPS = 14, 500, 50
FILE_EPISODES = 1500  # About the 100 MB at which LeRobot starts a new file.

ARROW_READS = """
import json, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import pyarrow.dataset, pyarrow.parquet as pq
files, columns = sorted(Path(sys.argv[1]).glob("data/*/*.parquet")), sys.argv[2:]
def read(file, threads=False):
    return len(pq.ParquetFile(file).read(columns, use_threads=threads))
ways = {
    "file by file": lambda: [read(file, True) for file in files],
    "a thread per file": lambda: list(ThreadPoolExecutor(pyarrow.cpu_count()).map(read, files)),
    "dataset": lambda: pyarrow.dataset.dataset(files).to_table(columns),
}
seconds = {}
for name, way in ways.items():
    start = time.perf_counter()
    way()
    seconds[name] = time.perf_counter() - start
print(json.dumps(seconds))
"""

LEROBOT_LOOPS = """
import json, sys, time
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
dataset = LeRobotDataset("local/benchmark", root=sys.argv[1], video_backend="pyav")
rates = {}
for workers in (0, int(sys.argv[2])):
    frames, start = 0, None
    for batch in torch.utils.data.DataLoader(dataset, batch_size=32, num_workers=workers):
        if start is None:  # Opening the dataset and starting the workers are not charged.
            start = time.perf_counter()
            continue
        frames += len(batch["action"])
        if time.perf_counter() - start > 6:
            break
    rates[workers] = frames / (time.perf_counter() - start)
print(json.dumps(rates))
"""


def trajectories(rng: np.random.Generator, episodes: int) -> np.ndarray:
    """Random walks from scattered starts, with two 0/1 grippers: (episodes, frames, dimensions)."""
    walks = rng.standard_normal((episodes, EPISODE_FRAMES, DIMENSIONS), np.float32).cumsum(axis=1) / 50
    walks += rng.standard_normal((episodes, 1, DIMENSIONS), np.float32) / 2
    walks[..., [6, 13]] = walks[..., [6, 13]] > 0
    return walks


def write_dataset(root: Path, frames: int, row_groups: str) -> None:
    """Our writer makes the metadata of one episode; the rows are then written in bulk."""
    rng = np.random.default_rng(0)
    with LeRobotWriter(root, FPS) as writer:
        writer.add_episode("walk", dict.fromkeys(COLUMNS, trajectories(rng, 1)[0]))
    episodes = np.arange(frames // EPISODE_FRAMES)
    for number, first in enumerate(episodes[::FILE_EPISODES]):
        count = min(FILE_EPISODES, len(episodes) - first)
        index = first * EPISODE_FRAMES + np.arange(count * EPISODE_FRAMES)
        columns = {
            name: pa.FixedSizeListArray.from_arrays(trajectories(rng, count).ravel(), DIMENSIONS)
            for name in COLUMNS
        }
        columns |= {
            "timestamp": (index % EPISODE_FRAMES / FPS).astype(np.float32),
            "frame_index": index % EPISODE_FRAMES,
            "episode_index": index // EPISODE_FRAMES,
            "index": index,
            "task_index": np.zeros_like(index),
        }
        size = EPISODE_FRAMES if row_groups == "episode" else None
        pq.write_table(pa.table(columns), root / f"data/chunk-000/file-{number:03d}.parquet", size)
    listing = {
        "episode_index": episodes,
        "tasks": [["walk"]] * len(episodes),
        "length": np.full_like(episodes, EPISODE_FRAMES),
        "data/chunk_index": np.zeros_like(episodes),
        "data/file_index": episodes // FILE_EPISODES,
        "dataset_from_index": episodes * EPISODE_FRAMES,
        "dataset_to_index": (episodes + 1) * EPISODE_FRAMES,
    }
    pq.write_table(pa.table(listing), root / "meta/episodes/chunk-000/file-000.parquet")
    info = json.loads((root / "meta/info.json").read_text())
    info |= {
        "total_episodes": len(episodes),
        "total_frames": frames,
        "splits": {"train": f"0:{len(episodes)}"},
    }
    (root / "meta/info.json").write_text(json.dumps(info))


def dataset_at(folder: Path, frames: int, row_groups: str) -> Path:
    root = folder / f"{frames}-{row_groups}"
    if not root.exists():
        write_dataset(root, frames, row_groups)
    return root


def run_ours(root: Path, options: list[str], scratch: Path) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    # The child reports its own peak, since `ru_maxrss` starts from that of the process that forked it.
    code = (
        "import sys; from kinoloom.data_io.cli import main; assert main() == 0; "
        "print([line for line in open('/proc/self/status') if 'VmHWM' in line][0])"
    )
    command = [sys.executable, "-c", code, "stats", str(root), "--out", str(scratch / "stats.json"), *options]
    start = time.perf_counter()
    output = output_of(command)
    return time.perf_counter() - start, int(output.split()[-2]) * 1024 / 1e6


def output_of(command: list[str], **environment: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def scale(arguments: argparse.Namespace, options: list[str], scratch: Path) -> None:
    print(f"best of {arguments.repeats}; row groups: {arguments.row_groups}; options: {' '.join(options)}")
    print("    frames  ours s  ns/frame  peak MB  pyarrow s  ratio  pyarrow's best way")
    for frames in arguments.frames:
        root = dataset_at(arguments.keep or scratch, frames, arguments.row_groups)
        ours, theirs = [], []
        for _ in range(arguments.repeats):
            ways = json.loads(output_of([sys.executable, "-c", ARROW_READS, str(root), *COLUMNS]))
            theirs += [(seconds, way) for way, seconds in ways.items()]
            ours.append(run_ours(root, options, scratch))
        seconds, megabytes = min(run[0] for run in ours), max(run[1] for run in ours)
        floor, way = min(theirs)
        print(
            f"{frames:10,} {seconds:7.2f} {seconds / frames * 1e9:9.0f} {megabytes:8.0f} "
            f"{floor:10.2f} {seconds / floor:6.2f}  {way}"
        )


def lerobot(arguments: argparse.Namespace, options: list[str], scratch: Path) -> None:
    # LeRobot first copies the whole dataset into its cache, so it gets the smallest; only its loop is timed.
    small, root = (
        arguments.dataset or dataset_at(arguments.keep or scratch, size, arguments.row_groups)
        for size in (min(arguments.frames), max(arguments.frames))
    )
    frames = json.loads((root / "meta/info.json").read_text())["total_frames"]
    command = [arguments.python, "-c", LEROBOT_LOOPS, str(small), str(os.cpu_count())]
    rates = json.loads(output_of(command, HF_HUB_OFFLINE="1", HF_HOME=str(scratch)).splitlines()[-1])
    ours = frames / min(run_ours(root, options, scratch)[0] for _ in range(arguments.repeats))
    for workers, rate in rates.items():
        print(f"LeRobotDataset, {workers} workers {rate:12,.0f} frames/s")
    print(f"episodes stats            {ours:12,.0f} frames/s, {ours / max(rates.values()):,.0f}x the faster")


if __name__ == "__main__":
    words = [*sys.argv[1:], "--"]
    own, rest = words[: words.index("--")], words[words.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subject", choices=["scale", "lerobot"])
    parser.add_argument("--frames", type=int, nargs="+", default=[1_000_000, 3_000_000, 10_000_000])
    parser.add_argument("--row-groups", choices=["episode", "large"], default="episode")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, help="keep the generated datasets in this folder, and reuse them"
    )
    parser.add_argument("--python", default=sys.executable, help="an interpreter that can import lerobot")
    parser.add_argument(
        "--dataset", type=Path, help="a LeRobot v3.0 dataset to use in place of a generated one"
    )
    parsed = parser.parse_args(own)
    with tempfile.TemporaryDirectory() as temporary:
        {"scale": scale, "lerobot": lerobot}[parsed.subject](parsed, rest, Path(temporary))
