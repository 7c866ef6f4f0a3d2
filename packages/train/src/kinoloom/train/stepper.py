"""One optimizer step, over all ranks, and what it measures."""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .config import Config
from .ema import Ema
from .errors import TrainError
from .optim import build_optimizer, clip_gradients, epoch_samples, learning_rate
from .parallel import accumulating, for_training
from .precision import autocast
from .recipes.base import Batch, Recipe, Work, generators_for
from .world import World


class Stepper:
    def __init__(
        self,
        config: Config,
        recipe: Recipe,
        model: nn.Module,
        ema: Ema | None,
        skipped: Counter[str],
        world: World,
    ) -> None:
        """It adds to `skipped` the bad episodes that its batches name."""
        self._config, self._recipe, self._world = config, recipe, world
        self._model, self._ema, self._skipped = for_training(model, config, world), ema, skipped
        self.optimizer = build_optimizer(model, config)
        self._dropped_in_a_row = 0
        self._epoch_samples = epoch_samples(config, recipe)

    def __call__(self, step: int, batches: Iterator[tuple[list[int], Batch]]) -> dict[str, float]:
        """Return the step's row of metrics."""
        config, world = self._config, self._world
        began, waited = time.perf_counter(), 0.0
        total = torch.zeros((), device=world.device)
        works: list[Work] = []
        causes: list[str] = []
        measures: dict[str, Tensor] = {}
        for number in range(1, config.train.accumulation + 1):
            asked = time.perf_counter()
            positions, batch = next(batches)
            waited += time.perf_counter() - asked
            with accumulating(self._model, last=number == config.train.accumulation):
                with autocast(config, world.device):
                    generators = generators_for(config.run.seed, positions=positions)
                    losses = self._recipe.loss(self._model, batch, generators)
                part = losses.sum() / config.train.batch_size
                (part * world.teams).backward()  # The teams' gradients are averaged, and we want their sum.
            total += part.detach()
            for name, values in self._recipe.measures().items():
                measures[name] = values.detach().float().sum() + measures.get(name, 0)
            if world.leads_team:
                works += filter(None, [self._recipe.work(batch)])
                causes += filter(None, batch.get("skipped", ()))

        norm = clip_gradients(self._model, config)
        loss, all_waited, tokens, flops, skipped, *sums = world.sum(
            total.item() / world.context,
            waited,
            sum(work.tokens for work in works),
            sum(work.flops for work in works),
            len(causes),
            *(each.item() / world.context / config.train.batch_size for each in measures.values()),
        )
        rate = learning_rate(config, step, self._epoch_samples)
        applied = self._update(step, rate, loss, norm)
        (peak,) = world.max(peak_bytes(world.device))
        seconds = time.perf_counter() - began
        row = {
            "step": step,
            **({"loss": loss, "grad_norm": norm} if applied else {"dropped": 1}),
            "lr": rate,
            "step_s": round(seconds, 5),
            "data_wait": round(min(all_waited / world.size / seconds, 1.0), 4),
            "peak_memory_gb": round(peak / 1e9, 3),
        }
        row |= {name: mean for name, mean in zip(measures, sums, strict=True) if math.isfinite(mean)}
        if tokens:
            row |= {"tokens_per_s": round(tokens / seconds, 2), "flops_per_s": round(flops / seconds)}
        if skipped or "skipped" in batch:
            row["skipped"] = round(skipped)
        if skipped:
            self._skipped.update(cause for some in world.gather(causes) for cause in some)
            with world.together():
                self._recipe.check_skipped(dict(self._skipped))
        return row

    def _update(self, step: int, rate: float, loss: float, norm: float) -> bool:
        config, finite = self._config, math.isfinite(loss) and math.isfinite(norm)
        self._dropped_in_a_row = 0 if finite else self._dropped_in_a_row + 1
        if self._dropped_in_a_row > config.train.drop_non_finite:
            raise TrainError(
                f"step {step} has loss {loss:.4g} and gradient norm {norm:.4g}, so it was not applied; "
                "lower optim.lr or raise train.drop_non_finite, and run again to resume from the last "
                f"checkpoint in {config.run.dir}"
            )
        if finite:
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
            if self._ema:
                self._ema.update(step)
        self.optimizer.zero_grad()
        return finite


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
