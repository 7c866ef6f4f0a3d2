"""What each command does inside a rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from kinoloom.data_io import write_video
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say, show

from .assets import Assets
from .checkpoint.metadata import CheckpointMetadata
from .checkpoint.run_folder import RunFolder, Step
from .checkpoint.stored import StoredModel, first_model
from .checkpoint.weights import trained
from .config import Config
from .distributed.consistency import require_one_config, require_one_folder
from .distributed.parallel import evaluating
from .distributed.precision import compute_dtype, require_fp8
from .distributed.stopping import StopRequest
from .distributed.world import World, join_world, local_device, require_usable_gpu
from .errors import TrainError
from .loop.model import set_up_model
from .loop.trackers import require_trackers
from .loop.trainer import Trainer
from .plan.capacity import require_capacity
from .recipes.base import Prompt, Recipe

_NO_MEMORY = "the machine has run out of memory; ask `train plan` which settings fit"
_UNTRAINED = "{} holds no checkpoint, so these are the pretrained weights, without any training"


@contextmanager
def explaining_pytorch() -> Iterator[None]:
    """Turn those of PyTorch's failures that a setting can mend into messages."""
    try:
        yield
    except MemoryError:
        raise TrainError(_NO_MEMORY) from None
    except torch.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:3]).rstrip(".")
        raise TrainError(
            f"{cause}; see that nothing else uses the GPU, and ask `train plan` which settings fit"
        ) from None
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):
            raise TrainError(_NO_MEMORY) from None
        # A kill while compiling can leave a cut file in PyTorch's cache, on which every resume would fail.
        from torch._dynamo.exc import ShortenTraceback
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        if not isinstance(error, ShortenTraceback):
            raise
        cause = str(error).strip().partition("\n\n")[0].replace("\n", " ")
        raise TrainError(
            f"torch.compile failed ({cause}); delete its cache, {cache_dir()}, or set train.compile = false"
        ) from None


@explaining_pytorch()
def train(config: Config) -> None:
    """Train, or resume the run in `run.dir`, and then evaluate it."""
    folder, stop = RunFolder(config.run.dir), StopRequest(config.train.max_minutes)
    with join_world(config.parallel) as world, ExitStack() as stack:

        def claim() -> CheckpointMetadata | None:
            require_trackers(config)
            stack.enter_context(folder.claimed())
            return folder.resumable(config)

        trainer = _trainer(config, world, claim, training=True)
        world.on_main(lambda: _announce(trainer))
        if not (reason := trainer.fit(stop)):
            _report(trainer)
        elif world.is_main:
            say(f"stopped by {reason} and saved step {trainer.step}; run the command again to resume")


@explaining_pytorch()
def evaluate(config: Config, step: Step = None) -> None:
    """Evaluate a checkpoint, or the pretrained weights of a fine-tune that has none."""
    folder = RunFolder(config.run.dir)
    with join_world(config.parallel) as world, ExitStack() as stack:

        def chosen() -> CheckpointMetadata | None:
            if (checkpoint := folder.trained_or_first(config, step)) is None:
                stack.enter_context(folder.claimed())
                folder.start(config, 0)
                say(_UNTRAINED.format(config.run.dir))
            return checkpoint

        _report(_trainer(config, world, chosen, training=False))


def cache(config: Config) -> None:
    """Fill the cache. A run that has begun keeps its encoders, so those of its checkpoint are used."""
    with join_world(config.parallel.model_copy(update={"context": 1})) as world:
        require_one_config(config, world)
        checkpoint = world.on_main(lambda: RunFolder(config.run.dir).resumable(config))
        _recipe(config, world, checkpoint, training=True, caching=True)
        if world.is_main:
            say("the cache is complete")


@explaining_pytorch()
def sample(config: Config, prompt: Prompt, out: Path, step: Step = None) -> None:
    checkpoint, world = RunFolder(config.run.dir).trained_or_first(config, step), World(local_device())
    require_usable_gpu()
    recipe, assets = sampling_recipe(config, world, checkpoint)
    model = set_up_model(config, recipe, assets, world, checkpoint, ema=True, for_inference=True)
    with evaluating(model, config, world.device):
        video, fps = recipe.sample(model, prompt)
    write_video(out, video, fps)
    say(f"wrote {out}" + (f", with the weights of step {checkpoint.step}" if checkpoint else ""))


def sampling_recipe(
    config: Config, world: World, checkpoint: CheckpointMetadata | None, *, quiet: bool = False
) -> tuple[Recipe, Assets]:
    """The recipe and its assets, for a `world` of one process that makes videos."""
    recipe = config.build()
    # Only a recipe that makes videos has to be able to build its model with no data open.
    if type(recipe).sample is Recipe.sample:
        raise UsageError(f"the recipe {config.recipe} makes no videos; see what it learned with `train eval`")
    require_capacity(config, recipe, world, training=False)
    if checkpoint:
        return recipe, checkpoint.assets()
    if not quiet:
        say(_UNTRAINED.format(config.run.dir))
    _start_from_lora(config, recipe, quiet=quiet)
    return recipe, recipe.untrained_assets()


def _start_from_lora(config: Config, recipe: Recipe, *, quiet: bool) -> None:
    lines = recipe.start_from_lora(file) if (file := config.train.lora_file) else ()
    for line in () if quiet else lines:
        say(line)


def _trainer(
    config: Config, world: World, find: Callable[[], CheckpointMetadata | None], *, training: bool
) -> Trainer:
    """A trainer at the checkpoint that `find` gives on rank 0, once the ranks are known to agree."""
    require_one_config(config, world)
    checkpoint = world.on_main(find)
    require_one_folder(config.run.dir, "run.dir", world)
    recipe, assets, first = _recipe(config, world, checkpoint, training=training)
    trainer = Trainer(config, recipe, assets, world, checkpoint, training=training, first=first)
    if training or checkpoint is None:
        world.on_main(lambda: RunFolder(config.run.dir).list_held_out(recipe.held_out_episodes()))
    return trainer


def _recipe(
    config: Config,
    world: World,
    checkpoint: CheckpointMetadata | None,
    *,
    training: bool,
    caching: bool = False,
) -> tuple[Recipe, Assets, StoredModel | None]:
    """The recipe with its data checked and its cache filled, its assets, and a new run's `train.from`."""
    part = slice(world.rank, None, world.size)
    if world.is_main:
        say(f"{_layout(config, world)}, in {str(compute_dtype(config, world.device)).removeprefix('torch.')}")
    first = None if checkpoint else world.on_main(lambda: first_model(config))
    origin = checkpoint or first
    stored = world.on_main(origin.assets) if origin else {}
    with world.synchronized_errors():
        require_fp8(config, world.device)
        recipe = config.build()
        if config.eval.prompts and not recipe.takes_prompts:
            raise UsageError(
                f"the recipe {config.recipe} makes no video from a prompt alone; remove eval.prompts"
            )
        if config.eval.network and not recipe.takes_network:
            raise UsageError(f"the recipe {config.recipe} scores no videos; remove eval.network")
        if not caching:
            require_capacity(config, recipe, world, training=training)
        if checkpoint is None:
            _start_from_lora(config, recipe, quiet=not world.is_main)
        recipe.open_data(part)
        if first:
            recipe.start_from(stored)
        elif checkpoint:
            recipe.check_data(stored, resuming=training)
    if (shared := recipe.cache_folder(asked=caching)) is not None:
        require_one_folder(shared, "cache.latents_dir", world)
    prepare = partial(recipe.prepare_from, stored) if first else recipe.prepare
    assets = stored if checkpoint else world.on_main(prepare)
    step, start = (checkpoint.step, checkpoint.position) if checkpoint else (0, 0)
    left = (config.train.steps - step) * config.train.batch_size if training else 0
    with world.synchronized_errors():
        recipe.fill_cache(assets, world.device, part, range(start, start + left), asked=caching)
    return recipe, assets, first


def _announce(trainer: Trainer) -> None:
    config, checkpoint = trainer.config, trainer.checkpoint
    if checkpoint and checkpoint.step >= config.train.steps:
        say(
            f"{config.run.dir} has finished, at step {checkpoint.step}; "
            "to train more, raise train.steps or choose another run.dir"
        )
        return
    start = f", resuming after step {checkpoint.step}" if checkpoint else ""
    start += f", starting from {trainer.first.path}" if trainer.first else ""
    training = sum(each.numel() for each in trained(trainer.model).values())
    share = f" ({training:,} of them train)" if config.train.freeze else ""
    say(f"{config.recipe}: {trainer.parameters:,} parameters{share}{start}")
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
    other = trainer.recipe.other_data()
    out = RunFolder(config.run.dir / "evaluations" / other if other else config.run.dir)
    if world.is_main:
        say(f"evaluating step {step}" + (" on other data, apart from the run's own results" if other else ""))
    with closing(trainer.spread.spool):
        evaluation = trainer.evaluate()
        world.on_main(lambda: trainer.report.finish(step, evaluation, out.path))
    if other:
        world.on_main(lambda: out.list_held_out(trainer.recipe.held_out_episodes()))
    if world.is_main:
        width = max([26, *map(len, evaluation.figures)])
        for name, figure in evaluation.figures.items():
            show(f"{name:<{width}} {figure.value:.4g}")
        if not evaluation.figures:
            say("nothing is held out; that takes two episodes, and data.held_out above 0")
        say(f"wrote {out.path / 'report.html'}")
