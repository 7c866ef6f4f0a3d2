"""What each command does inside a rank."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io import write_video
from kinoloom.data_io.terminal import say

from .config import Config
from .parallel import evaluating
from .report import write_results
from .run_folder import RunFolder, Saved
from .trainer import Trainer, set_up_model
from .world import World, join_world, local_device


def train(config: Config) -> None:
    """Train, or resume the run in `run.dir`, and then evaluate it."""
    folder = RunFolder(config.run.dir)
    with join_world(config.parallel.context) as world, ExitStack() as stack:

        def claim() -> Saved | None:
            stack.enter_context(folder.claimed())
            if (saved := folder.latest()) is not None:
                saved.require_same(config, resuming=True)
            return saved

        saved = world.on_main(claim)
        trainer = _trainer(config, world, saved, resuming=True)
        world.on_main(lambda: _announce(trainer, saved))
        _report(trainer, trainer.fit(saved))


def evaluate(config: Config) -> None:
    with join_world(config.parallel.context) as world:
        saved = world.on_main(lambda: RunFolder(config.run.dir).trained(config))
        trainer = _trainer(config, world, saved, resuming=False)
        _report(trainer, saved.step)


def sample(config: Config, image: NDArray[np.uint8], instruction: str, seed: int, out: Path) -> None:
    saved, world = RunFolder(config.run.dir).trained(config), World(local_device())
    recipe = config.build()
    model = set_up_model(config, recipe, saved.assets(), world, saved, ema=True)
    with evaluating(model, config, world.device):
        write_video(out, *recipe.imagine(model, image, instruction, seed))
    say(f"wrote {out}")


def _trainer(config: Config, world: World, saved: Saved | None, *, resuming: bool) -> Trainer:
    assets = world.on_main(saved.assets) if saved else None
    with world.together():
        recipe = config.build()
        recipe.open_data(slice(world.rank, None, world.size))
        if assets is not None:
            recipe.check_data(assets, resuming=resuming)
    if assets is None:
        assets = world.on_main(recipe.prepare)
    return Trainer(config, recipe, assets, world, saved, training=resuming)


def _announce(trainer: Trainer, saved: Saved | None) -> None:
    config, world = trainer.config, trainer.world
    if saved and saved.step >= config.train.steps:
        say(
            f"{config.run.dir} has finished, at step {saved.step}; "
            "to train more, raise train.steps or choose another run.dir"
        )
        return
    ranks = f"{world.size} ranks with {config.parallel.strategy}" if world.size > 1 else "1 process"
    start = f", resuming after step {saved.step}" if saved else ""
    say(f"{config.recipe}: {trainer.parameters:,} parameters, {ranks} on {world.device.type}{start}")
    for change in saved.changes(config).values() if saved else ():
        say(f"  {change}")


def _report(trainer: Trainer, step: int) -> None:
    config, world = trainer.config, trainer.world
    if world.is_main:
        say(f"evaluating step {step}")
    evaluation = trainer.evaluate()
    world.on_main(lambda: write_results(config, evaluation, step, trainer.parameters, trainer.skipped))
    if world.is_main:
        for name, figure in evaluation.figures.items():
            print(f"{name:<22}{figure.value:.4g}")
        if not evaluation.figures:
            say("nothing is held out; that takes two episodes, and data.held_out above 0")
        say(f"wrote {config.run.dir / 'report.html'}")
