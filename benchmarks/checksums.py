"""What checksums add to saving a checkpoint, and how long it takes to check one.

    uv run python benchmarks/checksums.py [--folder DIR]

The trainer's own `Saver` writes the same tensors with and without checksums, in turns, through to the disk.
The exit status is 1 if they add more than a tenth to the processor time. Both wait alike for the disk.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.checkpoint.filesystem import FileSystem

from kinoloom.runtime.files import remove
from kinoloom.train.checkpoint import metadata, saver
from kinoloom.train.checkpoint.verifying import verified
from kinoloom.train.config import load_config
from kinoloom.train.distributed.world import World

MOST_ADDED = 0.1
CONFIG = Path(__file__).parents[1] / "wan_i2v.toml"
MODELS = {"a small model": (128, 512, 4), "Wan 1.3B's blocks": (1536, 8960, 1)}
"""The width, the width of the feed-forward layers, and the number of blocks."""


def state_of(dim: int, ffn_dim: int, blocks: int) -> dict[str, torch.Tensor]:
    """The linear layers of such blocks, with Adam's two moments."""
    matrices = [(dim, dim)] * 8 + [(ffn_dim, dim), (dim, ffn_dim)]
    shapes = [shape for matrix in matrices for shape in (matrix, matrix[:1])] * blocks * 3
    return {f"model.{number}": torch.rand(shape) for number, shape in enumerate(shapes)}


def measure(tensors: dict[str, torch.Tensor], folder: Path, rounds: int) -> dict[str, list[float]]:
    """For each job, the median processor and elapsed seconds."""
    config, steps = load_config(CONFIG, [f"run.dir={folder}"]), itertools.count(1)
    seconds: dict[str, list[tuple[float, float]]] = {"plain": [], "with checksums": [], "check": []}

    def timed(job: str, work: Callable[[], object]) -> None:
        began = time.process_time(), time.perf_counter()
        work()
        seconds[job].append((time.process_time() - began[0], time.perf_counter() - began[1]))

    with saver.Saver(config, {}, World(torch.device("cpu"))) as writer:
        for number in range(rounds):
            for job in ("plain", "with checksums")[:: -1 if number % 2 else 1]:
                step = next(steps)
                with ExitStack() as stack:
                    if job == "plain":
                        stack.enter_context(
                            patch.object(saver._SummingFileSystem, "create_stream", FileSystem.create_stream)
                        )
                        stack.enter_context(patch.object(metadata, "checksums_of", lambda *_: {}))
                    timed(job, partial(writer.save, tensors, step, 0, {}, last=True))
                (saved,) = folder.glob("checkpoints/step-*")
                if job != "plain":
                    timed("check", partial(verified, metadata.CheckpointMetadata.read(saved)))
                remove(saved)
    return {
        job: [statistics.median(each) for each in zip(*pairs, strict=True)] for job, pairs in seconds.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", help="on the disk to measure (default: that of temporary files)")
    parser.add_argument("--rounds", type=int, default=11)
    arguments, added = parser.parse_args(), []
    for name, sizes in MODELS.items():
        tensors = state_of(*sizes)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            medians = measure(tensors, Path(folder), arguments.rounds)
        print(f"{name}: {len(tensors)} tensors, {sum(each.nbytes for each in tensors.values()) / 1e6:.0f} MB")
        for clock, plain, summed, check in zip(("processor", "elapsed"), *medians.values(), strict=True):
            saves = f"save {plain:.3f} s, with checksums {summed:.3f} s ({summed / plain - 1:+.1%})"
            print(f"  {clock}: {saves}, check {check:.3f} s")
        added.append(medians["with checksums"][0] / medians["plain"][0] - 1)
    raise SystemExit(max(added) > MOST_ADDED)
