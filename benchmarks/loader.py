"""Shuffled training samples per second, beside LeRobot's own dataset class.

    uv run python benchmarks/loader.py DATASET... --python PYTHON

DATASET is LeRobot v3.0, and PYTHON an interpreter that has `lerobot`. A sample is one frame at 224x224 as
uint8, with its state, actions and instruction, through a `DataLoader` with batches of 32. Each contender runs
in its own process with each of its settings, all taking turns, and is credited with its best. The floor is
the decoder alone, in two processes.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any

from turns import median_seconds

SIZE = (224, 224)
BATCH = 32
SETTINGS = {
    "LeRobot": ["torchcodec 2", "pyav 2"],
    "floor": ["decoder 2"],
    "kinoloom": ["decode 2", "threads 0"],
    "kinoloom, second pass": ["cached 0", "cached 2"],
}
"""How the samples are read, and by how many workers."""


class Floor:
    """Decodes a frame into the smallest possible picture, and hands over nothing."""

    def __init__(self, root: str) -> None:
        from pathlib import Path

        from fastdecode import VideoReader

        readers = [VideoReader(path) for path in Path(root).glob("videos/*/*/*.mp4")]
        self.frames = [(reader, index) for reader in readers for index in range(len(reader))]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, position: int) -> int:
        reader, index = self.frames[position]
        return len(reader.frames([index], crop=(0, 0, 2, 2)))


def open_samples(how: str, root: str, scratch: str) -> Any:
    if how in ("torchcodec", "pyav"):
        from lerobot.datasets.lerobot_dataset import LeRobotDataset
        from torchvision.transforms import v2

        # The same picture as ours: the centre square, resized.
        def square(frame: Any) -> Any:
            return v2.functional.resize(v2.functional.center_crop(frame, [min(frame.shape[-2:])]), list(SIZE))

        return LeRobotDataset(
            "local/benchmark", root, image_transforms=square, video_backend=how, return_uint8=True
        )
    if how == "decoder":
        return Floor(root)
    from kinoloom.data_io import Clips, FrameCache, open_dataset
    from kinoloom.data_io.pytorch import ClipStream

    cache = FrameCache(scratch, 4 << 30) if how == "cached" else None
    clips = Clips(open_dataset(root), 1, size=SIZE, cache=cache)
    for index in range(len(clips)) if cache else ():
        clips[index]
    return ClipStream(clips, numbers=True, threads=2 if how == "threads" else 1)


def serve(how: str, workers: int, root: str, scratch: str) -> None:
    """For each number on standard input, load that many samples and answer."""
    import torch

    torch.set_num_threads(1)
    samples, order = open_samples(how, root, scratch), []
    # Each turn is an epoch, so that no worker reads ahead while another contender is being timed.
    loader = torch.utils.data.DataLoader(
        samples, BATCH, sampler=order, num_workers=workers, persistent_workers=workers > 0
    )

    def shuffled() -> Iterator[int]:
        for epoch in count():
            yield from random.Random(epoch).sample(range(len(samples)), len(samples))

    stream = shuffled()
    for line in sys.stdin:
        order[:] = [next(stream) for _ in range(int(line))]
        print("loaded", sum(1 for _ in loader), flush=True)


def compare(root: str, python: str, samples: int, rounds: int) -> None:
    def turn(process: subprocess.Popen[str], amount: int) -> Callable[[], None]:
        def take() -> None:
            assert process.stdin and process.stdout
            print(amount, file=process.stdin, flush=True)
            if process.stdout.readline().split() != ["loaded", str(amount // BATCH)]:
                raise SystemExit(f"{process.args!r} failed")

        return take

    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        entries = [(name, setting) for name, settings in SETTINGS.items() for setting in settings]
        amounts = [samples * (8 if "cached" in setting else 1) for _, setting in entries]
        turns = []
        for (name, setting), amount in zip(entries, amounts, strict=True):
            command = [
                python if name == "LeRobot" else sys.executable,
                __file__,
                "serve",
                *setting.split(),
                root,
                scratch,
            ]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            turns.append(turn(stack.enter_context(subprocess.Popen(command, text=True, **pipes)), amount))
        median_seconds(turns, 1)
        rates = [
            amount / seconds for amount, seconds in zip(amounts, median_seconds(turns, rounds), strict=True)
        ]
    peer = max(rate for (name, _), rate in zip(entries, rates, strict=True) if name == "LeRobot")
    print(root)
    for (name, setting), rate in zip(entries, rates, strict=True):
        print(f"  {name:<24}{setting + ' workers':<22}{rate:8,.0f} samples/s{rate / peer:7.2f}x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("datasets", nargs="+")
        parser.add_argument("--python", required=True)
        parser.add_argument("--batches", type=int, default=12, help="in each turn")
        parser.add_argument("--rounds", type=int, default=5)
        arguments = parser.parse_args()
        for dataset in arguments.datasets:
            compare(dataset, arguments.python, arguments.batches * BATCH, arguments.rounds)
