"""The training loop. It knows no recipe, and a recipe knows nothing of what happens here."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from kinoloom.data_io.terminal import progress

from . import checkpoint
from .batches import RankSpread, training_batches
from .config import Config
from .ema import Ema
from .errors import TrainError
from .optim import build_optimizer, clip_gradients, learning_rate
from .parallel import accumulating, autocast, distribute, evaluating, for_training
from .recipes.base import Assets, Batch, Evaluation, Figure, Recipe, generators_for
from .run_folder import RunFolder, Saved
from .weights import materialize
from .world import World


def set_up_model(
    config: Config, recipe: Recipe, assets: Assets, world: World, saved: Saved | None, *, ema: bool
) -> nn.Module:
    """The recipe's model, spread over the ranks, with its first weights or those of `saved`."""
    torch.manual_seed(config.run.seed)  # Every rank must start from the same weights.
    with world.together():
        model = recipe.build_model(assets, world.device)
    distribute(recipe, model, config, world)
    with world.together():
        materialize(model, world.device, recipe.initial_weights, restoring=saved is not None)
    if saved is not None:
        checkpoint.load_weights(saved, model, world, ema=ema and config.ema.decay > 0)
    return model


class Trainer:
    def __init__(
        self,
        config: Config,
        recipe: Recipe,
        assets: Assets,
        world: World,
        saved: Saved | None,
        *,
        training: bool,
    ) -> None:
        self.config, self.recipe, self.assets, self.world = config, recipe, assets, world
        self.model = set_up_model(config, recipe, assets, world, saved, ema=not training)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.spread = RankSpread(config, world)
        self.skipped = Counter(saved.skipped if saved else {})
        self._ema = Ema(self.model, config.ema.decay) if training and config.ema.decay else None

    def fit(self, saved: Saved | None) -> int:
        """Take the steps that remain after `saved`, and return the number of the last."""
        config, world, folder = self.config, self.world, RunFolder(self.config.run.dir)
        self._wrapped = for_training(self.model, config, world)
        optimizer = build_optimizer(self.model, config)
        done, position, last = 0, 0, config.train.steps
        if saved is not None:
            checkpoint.load_progress(saved, self.model, optimizer, self._ema, world)
            done, position = saved.step, saved.position
        if done >= last:
            return done
        world.on_main(lambda: folder.start(config, done))

        def due(step: int, every: int) -> bool:
            return step == last or (every > 0 and step % every == 0)

        batches = training_batches(self.recipe.samples(), config, world, position, last - done)
        held_out = ""
        with progress("training", last, start=done, show=world.is_main) as advance:
            for step in range(done + 1, last + 1):
                row = self._step(step, optimizer, batches)
                position += config.train.batch_size
                if (step == 1 or due(step, config.eval.every)) and (
                    loss := self._held_out_loss()
                ) is not None:
                    row["held_out_loss"], held_out = loss, f", held out {loss:.4f}"
                saving = due(step, config.checkpoint.every)
                with world.together():
                    if world.is_main:
                        folder.log(row, sync=saving)  # First, so that a checkpoint never lacks its rows.
                if saving:
                    checkpoint.save(
                        self.model,
                        optimizer,
                        self._ema,
                        self.assets,
                        config,
                        world,
                        step=step,
                        position=position,
                        skipped=dict(self.skipped),
                    )
                advance(step, f"loss {row['loss']:.4f}{held_out}, data wait {row['data_wait']:.0%}")
        return last

    def evaluate(self) -> Evaluation:
        with self._evaluating():
            evaluation = self.recipe.evaluate(self.model, self.spread)
        if (loss := self._held_out_loss()) is not None:
            evaluation.figures["held_out_loss"] = Figure(
                loss, "The training loss on held-out clips, at fixed noise."
            )
        return evaluation

    def _step(
        self, step: int, optimizer: torch.optim.Optimizer, batches: Iterator[tuple[list[int], Batch]]
    ) -> dict[str, float]:
        config, world = self.config, self.world
        began, waited = time.perf_counter(), 0.0
        total = torch.zeros((), device=world.device)
        causes: list[str] = []
        for number in range(1, config.train.accumulation + 1):
            asked = time.perf_counter()
            positions, batch = next(batches)
            waited += time.perf_counter() - asked
            with accumulating(self._wrapped, last=number == config.train.accumulation):
                with autocast(config, world.device):
                    losses = self.recipe.loss(
                        self._wrapped, batch, generators_for(config.run.seed, positions=positions)
                    )
                part = losses.sum() / config.train.batch_size
                (part * world.teams).backward()  # The teams' gradients are averaged, and we want their sum.
            total += part.detach()
            causes += filter(None, batch.get("skipped", ()) if world.leads_team else ())

        norm = clip_gradients(self.model, config)
        loss, all_waited, skipped = world.sum(total.item() / world.context, waited, len(causes))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise TrainError(
                f"step {step} has loss {loss:.4g} and gradient norm {norm:.4g}, so it was not applied; "
                f"lower optim.lr, and run again to resume from the last checkpoint in {config.run.dir}"
            )
        rate = learning_rate(config, step)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        if self._ema:
            self._ema.update(step)
        if skipped:
            self.skipped.update(cause for some in world.gather(causes) for cause in some)
            with world.together():
                self.recipe.check_skipped(dict(self.skipped))
        seconds = time.perf_counter() - began
        wait = min(all_waited / world.size / seconds, 1.0)
        return {
            "step": step,
            "loss": loss,
            "lr": rate,
            "grad_norm": norm,
            "step_s": round(seconds, 5),
            "data_wait": round(wait, 4),
        } | ({"skipped": round(skipped)} if "skipped" in batch else {})

    def _held_out_loss(self) -> float | None:
        with self._evaluating():
            return self.recipe.held_out_loss(self.model, self.spread)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with (
            self._ema.applied() if self._ema else nullcontext(),
            evaluating(self.model, self.config, self.world.device),
        ):
            yield
