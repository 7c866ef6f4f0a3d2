"""Time and memory of `episodes check` and `episodes convert`, at one and ten times the size.

    uv run python benchmarks/check_convert.py video|numbers [--episodes N] [--workers N]

`video` is tabletop episodes at 256x256. `numbers` has no camera: each episode is 500 steps of a state and an
action with 14 float32 dimensions. Times are of the whole command, on files in the page cache. Memory is the
peak of the largest process; with one worker there is only one.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kinoloom.data_io import LeRobotWriter, open_dataset
from kinoloom.data_io.cli import main as episodes

# The command reports its own peak, since `ru_maxrss` starts from that of the process that forked it.
MEASURED = """
import resource
from kinoloom.data_io.cli import main
assert main() == 0
own = int([line for line in open("/proc/self/status") if "VmHWM" in line][0].split()[1])
print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""


def write_video(root: Path, count: int) -> None:
    episodes(["generate", str(root), "--episodes", str(count), "--size", "256"])


def write_numbers(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    with LeRobotWriter(root, 50) as writer:
        for _ in range(count):
            state, action = rng.standard_normal((2, 500, 14), np.float32).cumsum(axis=1)
            writer.add_episode("walk", {"observation.state": state, "action": action})


def measure(words: list[object]) -> str:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", MEASURED, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return f"{time.perf_counter() - start:6.1f} s {int(done.stdout.split()[-1]) * 1024 / 1e6:5.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["video", "numbers"])
    parser.add_argument(
        "--episodes", type=int, help="of the smaller dataset (default: 100, or 1000 of numbers)"
    )
    parser.add_argument("--workers", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    write, small = (write_video, 100) if arguments.kind == "video" else (write_numbers, 1000)
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "source"), Path(scratch, "out")
            write(source, scale * (arguments.episodes or small))
            lengths = open_dataset(source).lengths
            print(f"{len(lengths):,} episodes, {lengths.sum():,} steps")
            jobs: dict[str, list[object]] = {"check": ["check", source], "convert": ["convert", source, out]}
            if arguments.kind == "video":
                jobs["convert --reencode"] = [*jobs["convert"], "--reencode"]
            for name, words in jobs.items():
                for workers in arguments.workers:
                    figures = measure([*words, "--workers", workers])
                    print(f"  {name:<20}--workers {workers}  {figures}", flush=True)
                    shutil.rmtree(out, ignore_errors=True)


if __name__ == "__main__":
    main()
