"""Sets up a model, and takes its steps, with the logs, evaluations and checkpoints between them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

from kinoloom.runtime.files import atomic_write, write_text
from kinoloom.runtime.terminal import progress, say

from ..assets import Assets
from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.run_folder import RunFolder
from ..checkpoint.saver import Saver
from ..checkpoint.stored import StoredModel
from ..checkpoint.tensors import load_weights
from ..checkpoint.weights import FrozenDigest, checkpointed, fill_checkpointed, freeze, materialize
from ..config import Config
from ..distributed.parallel import distribute, evaluating
from ..distributed.precision import cast_for_inference, use_fp8
from ..distributed.stopping import StopRequest, catching
from ..distributed.world import World
from ..errors import EXPECTED
from ..recipes.base import Evaluation, Figure, Recipe
from ..report.run import Report
from .batches import RankSpread, TrainingBatches
from .ema import Ema
from .trackers import tracking
from .train_step import TrainStep


def set_up_model(
    config: Config,
    recipe: Recipe,
    assets: Assets,
    world: World,
    checkpoint: CheckpointMetadata | None,
    *,
    ema: bool,
    first: StoredModel | None = None,
    for_inference: bool = False,
) -> nn.Module:
    """The recipe's model, spread over the ranks, with the weights of `checkpoint`, of `first`, or its own.

    For a new run it adds a digest of the frozen weights to `assets`; later they must match it.
    """
    torch.manual_seed(config.run.seed)  # Every rank must start from the same weights.
    with world.synchronized_errors():
        recipe.load_assets(assets, world.device)
        model = recipe.build_model(assets, world.device)
    frozen = FrozenDigest(model)
    if for_inference:
        cast_for_inference(recipe, model, config, world.device)
    elif config.train.fp8:
        use_fp8(list(recipe.blocks(model)), world.device)
    distribute(recipe, model, config, world)
    origin = checkpoint or first
    with world.synchronized_errors():
        materialize(model, world.device, frozen.watch(recipe.initial_weights), restoring=origin is not None)
        if origin is None:
            assets.update(frozen.assets())
        else:
            frozen.require_same(assets, origin.path)
        if first is not None:
            fill_checkpointed(model, first.weights(ema=True), first.path)
    if checkpoint is not None:
        load_weights(checkpoint, model, world, ema=ema and config.ema.decay > 0)
    return model


class Trainer:
    def __init__(
        self,
        config: Config,
        recipe: Recipe,
        assets: Assets,
        world: World,
        checkpoint: CheckpointMetadata | None,
        *,
        training: bool,
        first: StoredModel | None = None,
    ) -> None:
        """A new run, which has no `checkpoint`, may take its weights from a `first` model."""
        self.config, self.recipe, self.assets, self.world = config, recipe, assets, world
        self.model = set_up_model(config, recipe, assets, world, checkpoint, ema=not training, first=first)
        self._stored = list(
            checkpointed(self.model)
        )  # Unlike the recipe's frozen weights, these have no source.
        if training and config.train.freeze:
            freeze(self.model, config.train.freeze)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.spread = RankSpread(config, world, recipe, self.model)
        self.skipped = Counter(checkpoint.skipped if checkpoint else {})
        self.step = checkpoint.step if checkpoint else 0
        self.report = Report(config, self.parameters, self.skipped)
        self.checkpoint, self.first = checkpoint, first
        self._ema = Ema(self.model, config.ema.decay) if training and config.ema.decay else None

    def fit(self, stop: StopRequest) -> str:
        """Take the steps that remain. If any rank is asked to stop, save first, and return the reason."""
        config, world, folder = self.config, self.world, RunFolder(self.config.run.dir)
        train_step = TrainStep(config, self.recipe, self.model, self._ema, self.skipped, world)
        if self.checkpoint is not None:
            train_step.load_state(self.checkpoint)
        position, last = self.checkpoint.position if self.checkpoint else 0, config.train.steps
        if self.step >= last:
            return ""
        world.on_main(self.recipe.check_evaluation)

        def due(every: int) -> bool:
            return self.step == last or (every > 0 and self.step % every == 0)

        videos_every = -(-last // 4) if config.eval.videos_every is None else config.eval.videos_every
        with catching(stop.note), ExitStack() as stack:
            with world.synchronized_errors():
                if world.is_main:
                    folder.start(config, self.step)
                    track = stack.enter_context(tracking(config, self.step))
                    stack.enter_context(self.report.live(self.step))
                self.recipe.load_encoders()
                samples = self.recipe.samples()
            if videos_every and self.step == 0:
                self._make_videos()
            batches = stack.enter_context(
                closing(TrainingBatches(samples, config, world, position, last - self.step))
            )
            saver = stack.enter_context(Saver(config, self.assets, world))
            advance = stack.enter_context(progress("training", last, start=self.step, show=world.is_main))
            if world.device.type == "cuda":  # The cache's encoders are gone, and are no part of training.
                torch.cuda.reset_peak_memory_stats(world.device)
            shown: dict[str, float] = {}
            # A rank keeps a fault to itself until the ranks next talk, so a sound step needs no more talk.
            log_failure: Exception | None = None

            def flags() -> tuple[bool, bool]:
                return bool(stop.reason), bool(batches.failure or saver.failed or log_failure)

            def raise_any_failure(failure: Exception | None) -> None:
                with world.synchronized_errors():
                    if failure is not None:
                        raise failure

            raise_any_failure(batches.failure)
            stopping = False
            while self.step < last and not stopping:
                self.step += 1
                position += config.train.batch_size
                profiling = world.is_main and self.step == config.log.profile_step
                with _profiled(folder.path, world.device) if profiling else nullcontext():
                    row, (stopping, failed) = train_step(self.step, batches, flags)
                if (self.step == 1 or due(config.eval.every)) and (loss := self._held_out_loss()) is not None:
                    row["held_out_loss"] = loss
                saving = stopping or due(config.checkpoint.every)
                if world.is_main and log_failure is None:
                    try:
                        folder.log(row, sync=saving)  # First, so that a checkpoint never lacks its rows.
                    except EXPECTED as error:
                        log_failure = error
                    track(row)
                    self.report.refresh(self.step)
                    if "dropped" in row:
                        say(f"step {self.step} was dropped, as its loss or gradient is not finite")
                if saving or failed:
                    raise_any_failure(log_failure)
                if saving:
                    ending = stopping or self.step == last
                    saver.save(
                        train_step.state(self._stored), self.step, position, dict(self.skipped), last=ending
                    )
                if failed:
                    saver.wait()
                    raise_any_failure(None if stopping else batches.failure)
                if videos_every and due(videos_every) and not stopping:
                    self._make_videos()
                shown |= row
                advance(self.step, _note(shown))
            return next(filter(None, world.gather(stop.reason)), "") if stopping else ""

    def _make_videos(self) -> None:
        with closing(self.spread.spool):
            with self._evaluating():
                videos = self.recipe.progress_videos(self.model, self.spread)
            self.world.on_main(lambda: self.report.add_videos(self.step, videos))

    def evaluate(self) -> Evaluation:
        with self._evaluating():
            evaluation = self.recipe.evaluate(self.model, self.spread)
        if (loss := self._held_out_loss()) is not None:
            evaluation.figures["held_out_loss"] = Figure(
                loss, "The training loss on held-out samples, with any noise fixed."
            )
        return evaluation

    def _held_out_loss(self) -> float | None:
        with self._evaluating():
            return self.recipe.held_out_loss(self.model, self.spread)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        averaged = self._ema.applied() if self._ema else nullcontext()
        with averaged, evaluating(self.model, self.config, self.world.device):
            yield


@contextmanager
def _profiled(folder: Path, device: torch.device) -> Iterator[None]:
    """Profile the block, and write a table of the slowest operations and a trace that Perfetto opens."""
    with torch.profiler.profile() as profile:
        yield
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    write_text(
        folder / "profile.txt", profile.key_averages().table(order, row_limit=40, max_name_column_width=80)
    )
    with atomic_write(folder / "profile.json.gz") as partial:
        profile.export_chrome_trace(str(partial))


def _note(row: dict[str, float]) -> str:
    forms = {
        "loss": "loss {:.4f}",
        "held_out_loss": "held out {:.4f}",
        "tokens_per_s": "{:,.0f} tokens/s",
        "data_wait": "data wait {:.0%}",
    }
    return ", ".join(form.format(row[key]) for key, form in forms.items() if key in row)
