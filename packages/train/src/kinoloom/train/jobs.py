"""What each command does inside a rank."""

from contextlib import ExitStack, closing
from pathlib import Path

import torch

from kinoloom.data_io import write_video
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say, show

from .assets import Assets
from .checkpoint.metadata import CheckpointMetadata
from .checkpoint.run_folder import RunFolder
from .checkpoint.tensors import read_weights
from .config import Config
from .distributed.consistency import require_one_config, require_one_folder
from .distributed.parallel import evaluating
from .distributed.precision import compute_dtype, require_fp8
from .distributed.stopping import StopRequest
from .distributed.world import World, join_world, local_device, require_usable_gpu
from .loop.torch_errors import explaining_pytorch
from .loop.trackers import require_trackers
from .loop.trainer import Trainer, set_up_model
from .recipes.base import Prompt, Recipe

_UNTRAINED = "{} holds no checkpoint, so these are the pretrained weights, without any training"


@explaining_pytorch()
def train(config: Config) -> None:
    """Train, or resume the run in `run.dir`, and then evaluate it."""
    folder, stop = RunFolder(config.run.dir), StopRequest(config.train.max_minutes)
    with join_world(config.parallel) as world, ExitStack() as stack:

        def claim() -> CheckpointMetadata | None:
            require_trackers(config)
            stack.enter_context(folder.claimed())
            if (checkpoint := folder.latest()) is not None:
                checkpoint.require_same(config, resuming=True)
            return checkpoint

        require_one_config(config, world)
        checkpoint = world.on_main(claim)
        require_one_folder(config.run.dir, "run.dir", world)
        trainer = _trainer(config, world, checkpoint, resuming=True)
        world.on_main(lambda: _announce(trainer, checkpoint))
        if not (reason := trainer.fit(stop)):
            _report(trainer)
        elif world.is_main:
            say(f"stopped by {reason} and saved step {trainer.step}; run the command again to resume")


@explaining_pytorch()
def evaluate(config: Config) -> None:
    """Before a fine-tune has a checkpoint, this evaluates the pretrained weights."""
    folder = RunFolder(config.run.dir)
    with join_world(config.parallel) as world, ExitStack() as stack:

        def newest() -> CheckpointMetadata | None:
            if (checkpoint := folder.newest_or_first(config)) is None:
                stack.enter_context(folder.claimed())
                folder.start(config, 0)
                say(_UNTRAINED.format(config.run.dir))
            return checkpoint

        require_one_config(config, world)
        checkpoint = world.on_main(newest)
        require_one_folder(config.run.dir, "run.dir", world)
        _report(_trainer(config, world, checkpoint, resuming=False))


def cache(config: Config) -> None:
    """A run that has begun keeps its encoders, so the cache is made with those of its checkpoint."""

    def begun() -> CheckpointMetadata | None:
        if (checkpoint := RunFolder(config.run.dir).latest()) is not None:
            checkpoint.require_same(config, resuming=True)
        return checkpoint

    with join_world(config.parallel.model_copy(update={"context": 1})) as world:
        require_one_config(config, world)
        _recipe(config, world, world.on_main(begun), resuming=True, caching=True)
        if world.is_main:
            say("the cache is complete")


def export(config: Config, out: Path, layout: str | None, dtype: str) -> None:
    checkpoint = RunFolder(config.run.dir).trained(config)
    weights = read_weights(checkpoint, ema=config.ema.decay > 0)
    config.build().export(checkpoint.assets(), weights, out, layout, getattr(torch, dtype))
    say(f"wrote step {checkpoint.step} to {out}")


@explaining_pytorch()
def sample(config: Config, prompt: Prompt, out: Path) -> None:
    checkpoint, world = RunFolder(config.run.dir).newest_or_first(config), World(local_device())
    require_usable_gpu()
    recipe = config.build()
    # Only a recipe that makes videos has to be able to build its model with no data open.
    if type(recipe).sample is Recipe.sample:
        raise UsageError(f"the recipe {config.recipe} makes no videos; see what it learned with `train eval`")
    if checkpoint is None:
        say(_UNTRAINED.format(config.run.dir))
    assets = checkpoint.assets() if checkpoint else recipe.untrained_assets()
    model = set_up_model(config, recipe, assets, world, checkpoint, ema=True, for_inference=True)
    with evaluating(model, config, world.device):
        write_video(out, *recipe.sample(model, prompt))
    say(f"wrote {out}")


def _trainer(
    config: Config, world: World, checkpoint: CheckpointMetadata | None, *, resuming: bool
) -> Trainer:
    recipe, assets = _recipe(config, world, checkpoint, resuming=resuming)
    return Trainer(config, recipe, assets, world, checkpoint, training=resuming)


def _recipe(
    config: Config,
    world: World,
    checkpoint: CheckpointMetadata | None,
    *,
    resuming: bool,
    caching: bool = False,
) -> tuple[Recipe, Assets]:
    """With its data open and checked, and its cache filled."""
    part = slice(world.rank, None, world.size)
    if world.is_main:
        say(f"{_layout(config, world)}, in {str(compute_dtype(config, world.device)).removeprefix('torch.')}")
    assets = world.on_main(checkpoint.assets) if checkpoint else None
    with world.synchronized_errors():
        require_fp8(config, world.device)
        recipe = config.build()
        if config.eval.prompts and not recipe.takes_prompts:
            raise UsageError(
                f"the recipe {config.recipe} makes no video from a prompt alone; remove eval.prompts"
            )
        recipe.open_data(part)
        if assets is not None:
            recipe.check_data(assets, resuming=resuming)
    if (shared := recipe.cache_folder(asked=caching)) is not None:
        require_one_folder(shared, "cache.latents_dir", world)
    if assets is None:
        assets = world.on_main(recipe.prepare)
    step, start = (checkpoint.step, checkpoint.position) if checkpoint else (0, 0)
    left = (config.train.steps - step) * config.train.batch_size if resuming else 0
    with world.synchronized_errors():
        recipe.fill_cache(assets, world.device, part, range(start, start + left), asked=caching)
    return recipe, assets


def _announce(trainer: Trainer, checkpoint: CheckpointMetadata | None) -> None:
    config = trainer.config
    if checkpoint and checkpoint.step >= config.train.steps:
        say(
            f"{config.run.dir} has finished, at step {checkpoint.step}; "
            "to train more, raise train.steps or choose another run.dir"
        )
        return
    start = f", resuming after step {checkpoint.step}" if checkpoint else ""
    say(f"{config.recipe}: {trainer.parameters:,} parameters{start}")
    say(f"watch it in {config.run.dir / 'report.html'}")
    for change in checkpoint.changes(config).values() if checkpoint else ():
        say(f"  {change}")


def _layout(config: Config, world: World) -> str:
    parallel, device = config.parallel, world.device.type
    device += f" ({torch.cuda.get_device_name(world.device)})" if device == "cuda" else ""
    if world.control is None:
        unused = parallel.context > 1 or parallel.replicas(1) > 1
        return f"1 process on {device}" + (" (which has no use for [parallel])" if unused else "")
    replicas = parallel.replicas(world.nodes) if parallel.strategy == "fsdp" else 1
    details = {
        f"{world.nodes} nodes": world.nodes > 1,
        f"{replicas} copies": replicas > 1,
        f"context {world.context}": world.context > 1,
    }
    layout = f"{world.size} rank{'s' * (world.size > 1)} with {parallel.strategy} on {device}"
    return ", ".join([layout, *(text for text, applies in details.items() if applies)])


def _report(trainer: Trainer) -> None:
    config, world, step = trainer.config, trainer.world, trainer.step
    if world.is_main:
        say(f"evaluating step {step}")
    with closing(trainer.spread.spool):
        evaluation = trainer.evaluate()
        world.on_main(lambda: trainer.report.finish(step, evaluation))
    if world.is_main:
        for name, figure in evaluation.figures.items():
            show(f"{name:<26} {figure.value:.4g}")
        if not evaluation.figures:
            say("nothing is held out; that takes two episodes, and data.held_out above 0")
        say(f"wrote {config.run.dir / 'report.html'}")
