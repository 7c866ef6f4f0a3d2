"""The processor time of a step of `train`, beside that of a bare loop over tensors in memory.

    uv run python benchmarks/train_step.py --config configs/pusht.toml --set data.path=ZARR

The two take turns in one process, each on a model of its own. `train` is charged with all that it does:
loading, generators, metrics, the report, held-out losses and checkpoints. The bare loop has the same loss,
clipping, optimizers and average, and goes round a few batches and generators that were made beforehand.
"""

import argparse
import tempfile
import time
from itertools import cycle
from unittest.mock import patch

import torch

from kinoloom.train.config import Config, load_config
from kinoloom.train.distributed.precision import autocast
from kinoloom.train.distributed.stopping import StopRequest
from kinoloom.train.distributed.world import World
from kinoloom.train.loop.batches import collated
from kinoloom.train.loop.ema import Ema
from kinoloom.train.loop.model import set_up_model
from kinoloom.train.loop.optim import Optimizers, learning_rate
from kinoloom.train.loop.train_step import TrainStep
from kinoloom.train.loop.trainer import Trainer
from kinoloom.train.recipes.base import Assets, Recipe, generators_for

TURN, BATCHES = 25, 8
"""The steps in a turn, and the batches that the bare loop has."""
CPU = World(torch.device("cpu"))


class BareLoop:
    def __init__(self, config: Config, recipe: Recipe, assets: Assets) -> None:
        self.config, self.recipe, self.steps = config, recipe, 0
        self.model = set_up_model(config, recipe, assets, CPU, None, ema=False)
        self.optimizers = Optimizers(config, recipe, self.model, CPU.device)
        self.ema = Ema(self.model, config.ema.decay) if config.ema.decay else None
        size, samples = config.train.batch_size, recipe.samples()
        self.batches = cycle(
            [collated(samples, list(range(n * size, (n + 1) * size))) for n in range(BATCHES)]
        )
        self.generators = generators_for("bare", positions=range(size))

    def step(self) -> None:
        self.steps += 1
        with autocast(self.config, CPU.device):
            losses = self.recipe.loss(self.model, next(self.batches), self.generators)
        losses.mean().backward()
        self.optimizers.clip_gradients()
        self.optimizers.step(learning_rate(self.config, self.steps, 1))
        self.optimizers.zero_grad()
        if self.ema:
            self.ema.update(self.steps)


class Measured(Exception):
    """Ends the run."""


def measure(config: Config, warmup: int, steps: int) -> tuple[float, float]:
    """The seconds of a step of `train` and of the bare loop, over the `steps` that follow the `warmup`."""
    recipe = config.build()
    recipe.open_data(slice(0, None, 1))
    assets = recipe.prepare()
    trainer = Trainer(config, recipe, assets, CPU, None, training=True)
    bare, take_step = BareLoop(config, recipe, assets), TrainStep.__call__
    turns: list[tuple[float, float]] = []

    def in_turns(self: TrainStep, step: int, *rest: object) -> object:
        if step > warmup and (step - warmup - 1) % TURN == 0:
            began = time.process_time()
            for _ in range(TURN):
                bare.step()
            turns.append((began, time.process_time()))
            if step > warmup + steps:
                raise Measured
        return take_step(self, step, *rest)

    try:
        with patch.object(TrainStep, "__call__", in_turns):
            trainer.fit(StopRequest(None))
    except Measured:
        taken = (len(turns) - 1) * TURN
        of_bare = sum(end - began for began, end in turns[1:])  # Its first turn is its warm-up.
        return (turns[-1][1] - turns[0][1] - of_bare) / taken, of_bare / taken
    raise SystemExit(f"the run ended too soon; set train.steps above {warmup + steps + TURN}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--warmup", type=int, default=500, help="steps that are not timed, and fill caches")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Work in other processes would not be counted, and that of other threads might fall in a bare turn.
        own = [f"run.dir={folder}/run", "data.workers=0", "checkpoint.asynchronous=false"]
        ours, bare = measure(
            load_config(arguments.config, arguments.set + own), arguments.warmup, arguments.steps
        )
    print(f"processor time for a step, on {torch.get_num_threads()} threads")
    print(f"train {ours * 1e3:.2f} ms, bare loop {bare * 1e3:.2f} ms, ratio {ours / bare:.3f}")
