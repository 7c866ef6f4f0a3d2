"""Takes a model's steps, with the logs, evaluations and checkpoints between them."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

import torch

from kinoloom.runtime.terminal import progress, say

from ..assets import Assets
from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.run_folder import RunFolder
from ..checkpoint.saver import Saver
from ..checkpoint.stored import StoredModel
from ..checkpoint.weights import checkpointed, freeze
from ..config import Config
from ..distributed.parallel import evaluating
from ..distributed.stopping import StopRequest, catching
from ..distributed.world import World
from ..errors import EXPECTED
from ..recipes.base import Evaluation, Figure, Recipe
from ..report.run import Report
from .batches import RankSpread, TrainingBatches
from .ema import Ema
from .model import set_up_model
from .profiling import profiled
from .trackers import tracking
from .train_step import TrainStep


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
        # Unlike the recipe's frozen weights, those of train.freeze have no source.
        self._stored = list(checkpointed(self.model))
        if training and config.train.freeze:
            freeze(self.model, config.train.freeze)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.spread = RankSpread(config, world, recipe, self.model)
        self.skipped = Counter(checkpoint.skipped if checkpoint else {})
        self.step = checkpoint.step if checkpoint else 0
        self._saved = self.step
        """The step of the newest checkpoint that was begun."""
        trained_with, self._history = config, checkpoint.history_with(config) if checkpoint else []
        if checkpoint and not (training and self.step < config.train.steps):
            trained_with, self._history = checkpoint.config(), list(checkpoint.history)
        self.report = Report(config, trained_with, self._history, self.parameters, self.skipped)
        self.checkpoint, self.first = checkpoint, first
        self._ema = Ema(self.model, config.ema.decay) if training and config.ema.decay else None

    def fit(self, stop: StopRequest) -> str:
        """Take the steps that remain. If any rank is asked to stop, save first, and return the reason.

        Before an error ends the run, weights that are sound are saved.
        """
        config, world, folder = self.config, self.world, RunFolder(self.config.run.dir)
        train_step = TrainStep(config, self.recipe, self.model, self._ema, self.skipped, world)
        if self.checkpoint is not None:
            train_step.load_state(self.checkpoint)
        last = config.train.steps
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
                closing(TrainingBatches(samples, config, world, train_step.position, last - self.step))
            )
            saver = stack.enter_context(Saver(config, self.assets, world, self._history))
            stack.enter_context(world.stepping())
            stack.enter_context(self._saving_on_error(saver, train_step))
            advance = stack.enter_context(progress("training", last, start=self.step, show=world.is_main))
            if world.device.type == "cuda":  # The cache's encoders are gone, and are no part of training.
                torch.cuda.reset_peak_memory_stats(world.device)
            shown: dict[str, float] = {}
            # A rank keeps a fault to itself until the ranks next talk, so a sound step needs no more talk.
            log_failure: Exception | None = None

            def flags() -> tuple[bool, bool]:
                return bool(stop.reason), bool(batches.failure or saver.failed or log_failure)

            def log(row: dict[str, float], *, sync: bool) -> None:
                nonlocal log_failure
                if world.is_main and log_failure is None:
                    try:
                        folder.log(row, sync=sync)
                    except EXPECTED as error:
                        log_failure = error
                    track(row)
                    self.report.refresh(self.step)
                    if "dropped" in row:
                        say(f"step {self.step} was dropped, as its loss or gradient is not finite")

            def raise_any_failure(failure: Exception | None) -> None:
                with world.synchronized_errors():
                    if failure is not None:
                        raise failure

            raise_any_failure(batches.failure)
            stopping = False
            while self.step < last and not stopping:
                profiling = world.is_main and self.step + 1 == config.log.profile_step
                with profiled(folder.path, world.device) if profiling else nullcontext():
                    row, (stopping, failed) = train_step(self.step + 1, batches, flags)
                    self.step += 1
                saving = stopping or due(config.checkpoint.every)
                try:
                    measuring = self.step == 1 or due(config.eval.every)
                    if (loss := self._held_out_loss() if measuring else None) is not None:
                        row["held_out_loss"] = loss
                finally:
                    log(row, sync=saving)  # Even after an error, so that a checkpoint never lacks its rows.
                if saving or failed:
                    raise_any_failure(log_failure)
                if saving:
                    self._save(saver, train_step, loss, last=stopping or self.step == last)
                if failed:
                    saver.wait()
                    raise_any_failure(None if stopping else batches.failure)
                if videos_every and due(videos_every) and not stopping:
                    self._make_videos()
                shown |= row
                advance(self.step, _note(shown))
            return next(filter(None, world.gather(stop.reason)), "") if stopping else ""

    def _save(
        self, saver: Saver, train_step: TrainStep, loss: float | None, *, last: bool, prune: bool = True
    ) -> None:
        saver.wait()
        self._saved, tensors = self.step, train_step.state(self._stored)
        loss = loss if loss is not None and math.isfinite(loss) else None
        saver.save(tensors, self.step, train_step.position, dict(self.skipped), loss, last=last, prune=prune)

    @contextmanager
    def _saving_on_error(self, saver: Saver, train_step: TrainStep) -> Iterator[None]:
        """Save the steps that an error would lose. It takes all ranks, so all must have met the error.

        The first step is a trial, after which any setting may still be changed. Nothing is pruned, in case
        the weights are to blame.
        """
        try:
            yield
        except Exception as error:
            if train_step.sound and self.step > max(self._saved, 1) and self.world.all_raised(error):
                with suppress(*EXPECTED):
                    saver.wait()
                with suppress(*EXPECTED, RuntimeError):  # The first failure is the one to report.
                    self._save(saver, train_step, None, last=True, prune=False)
                    if self.world.is_main:
                        say(f"saved step {self.step} before stopping")
            raise

    def _make_videos(self) -> None:
        with closing(self.spread.spool):
            with self._evaluating():
                videos = self.recipe.progress_videos(self.model, self.spread)
            self.world.on_main(lambda: self.report.add_videos(self.step, videos))

    def evaluate(self) -> Evaluation:
        with self._evaluating():
            evaluation = self.recipe.evaluate(self.model, self.spread)
        before = self.spread.items
        if (loss := self._held_out_loss()) is not None:
            evaluation.counts["held_out_samples"] = self.spread.items - before
            evaluation.figures["held_out_loss"] = Figure(
                loss, "The training loss on held-out samples, with any noise fixed."
            )
        self.recipe.describe_held_out(evaluation)
        return evaluation

    def _held_out_loss(self) -> float | None:
        with self._evaluating():
            return self.recipe.held_out_loss(self.model, self.spread)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        averaged = self._ema.applied() if self._ema else nullcontext()
        with averaged, evaluating(self.model, self.config, self.world.device):
            yield


def _note(row: dict[str, float]) -> str:
    forms = {
        "loss": "loss {:.4f}",
        "held_out_loss": "held out {:.4f}",
        "tokens_per_s": "{:,.0f} tokens/s",
        "data_wait": "data wait {:.0%}",
    }
    return ", ".join(form.format(row[key]) for key, form in forms.items() if key in row)
