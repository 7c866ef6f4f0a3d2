"""One optimizer step, over all ranks, and what it measures.

A step waits for the device once, and besides the model's own collectives the ranks talk once.
"""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.tensors import TensorReader
from ..checkpoint.weights import trained
from ..config import Config
from ..distributed.parallel import accumulating
from ..distributed.precision import autocast
from ..distributed.world import World
from ..errors import TrainError
from ..recipes.base import Recipe, Work, generators_for
from .batches import TrainingBatches
from .ema import Ema
from .optim import Optimizers, epoch_samples, learning_rate


class TrainStep:
    def __init__(
        self,
        config: Config,
        recipe: Recipe,
        model: nn.Module,
        ema: Ema | None,
        skipped: Counter[str],
        world: World,
    ) -> None:
        """`skipped` counts the bad episodes of the run, and each step adds those that its batches name."""
        self._config, self._recipe, self._world = config, recipe, world
        self._unwrapped, self._ema, self._skipped = model, ema, skipped
        self._model = model
        """What the loss is computed with. DDP's wrapper changes the parameters' names, so it is not saved."""
        if world.control is not None and config.parallel.strategy == "ddp":
            self._model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        self.optimizers = Optimizers(config, recipe, model, world.device)
        self._dropped_in_a_row = 0
        self.position = 0
        """How many samples of the stream the steps so far have used."""
        self.sound = True
        """False in the middle of an update, and while the loss or the gradient is not finite."""
        self._epoch_samples = epoch_samples(config, recipe)

    def __call__(
        self, step: int, batches: TrainingBatches, flags: Callable[[], Sequence[bool]]
    ) -> tuple[dict[str, float], list[bool]]:
        """Return the step's row of metrics, and for each of the `flags` whether any rank has raised it."""
        config, world = self._config, self._world
        began = time.perf_counter()
        sums: dict[str, Tensor] = {}
        works: list[Work] = []
        causes: list[str] = []
        for number, (positions, batch) in enumerate(batches, 1):
            with accumulating(self._model, last=number == config.train.accumulation):
                with autocast(config, world.device):
                    generators = generators_for(config.run.seed, positions=positions)
                    losses = self._recipe.loss(self._model, batch, generators)
                # The data-parallel ranks' gradients are averaged, and we want their sum.
                (losses.sum() / config.train.batch_size * world.dp_size).backward()
            for name, values in {**self._recipe.measures(), "loss": losses}.items():
                sums[name] = values.detach().float().sum() + sums.get(name, 0)
            if world.is_context_leader:
                works += filter(None, [self._recipe.work(batch)])
                causes += filter(None, batch.get("skipped", ()))
        on_device = torch.stack([self.optimizers.clip_gradients().float(), *sums.values()])
        waited = batches.load_next()

        norm, *totals = on_device.tolist()
        counts = sum(work.tokens for work in works), sum(work.flops for work in works), len(causes)
        peaks, waits, *rest = world.exchange(peak_bytes(world.device), waited, *counts, *totals, *flags())
        tokens, flops, skipped, *summed = map(sum, rest)
        totals, raised = summed[: len(sums)], summed[len(sums) :]
        means = {
            name: total / world.context / config.train.batch_size
            for name, total in zip(sums, totals, strict=True)
        }
        loss, rate = means.pop("loss"), learning_rate(config, step, self._epoch_samples, self.position)
        if skipped:  # Before the update, so that a step which ends the run counts for nothing.
            more = Counter(cause for some in world.gather(causes) for cause in some)
            with world.synchronized_errors():
                self._recipe.check_skipped(dict(self._skipped + more))
            self._skipped.update(more)
        applied = self._update(step, rate, loss, norm)
        self.position += config.train.batch_size
        seconds = time.perf_counter() - began
        row = {
            "step": step,
            **({"loss": loss, "grad_norm": norm} if applied else {"dropped": 1}),
            "lr": rate,
            "step_s": round(seconds, 5),
            "data_wait": round(min(sum(waits) / world.size / seconds, 1.0), 4),
            "peak_memory_gb": round(max(peaks) / 1e9, 3),
        }
        row |= {name: mean for name, mean in means.items() if math.isfinite(mean)}
        if tokens:
            row |= {"tokens_per_s": round(tokens / seconds, 2), "flops_per_s": round(flops / seconds)}
        if skipped or "skipped" in batch:
            row["skipped"] = round(skipped)
        return row, [bool(count) for count in raised]

    def state(self, names: Sequence[str]) -> dict[str, Tensor]:
        """What a checkpoint stores: the weights of those names, the optimizers' moments and the average."""
        weights = self._unwrapped.state_dict()
        tensors = {f"model.{name}": weights[name] for name in names}
        for name, parameter in trained(self._unwrapped).items():
            moments = self.optimizers.state_of(parameter)
            tensors |= {f"optimizer.{name}.{moment}": each for moment, each in moments.items()}
        if self._ema:
            tensors |= {f"ema.{name}": each for name, each in self._ema.weights.items()}
        return tensors

    def load_state(self, checkpoint: CheckpointMetadata) -> None:
        """Load all but the weights. An average that the checkpoint lacks starts from its weights."""
        world, ema, self.position = self._world, self._ema, checkpoint.position
        with world.synchronized_errors():
            reader = TensorReader(checkpoint)
        targets = {reader.key(name, ema=True): each for name, each in ema.weights.items()} if ema else {}
        parameters = {f"optimizer.{name}": each for name, each in trained(self._unwrapped).items()}
        for key, stored in reader.tensors.items():
            owner, _, moment = key.rpartition(".")
            if (parameter := parameters.get(owner)) is not None:  # One that never had a gradient has none.
                scalar = torch.zeros((), dtype=stored.properties.dtype, device=world.device)
                targets[key] = torch.zeros_like(parameter) if stored.size else scalar
                self.optimizers.state_of(parameter)[moment] = targets[key]
        reader.load(targets, world)

    def _update(self, step: int, rate: float, loss: float, norm: float) -> bool:
        config, finite = self._config, math.isfinite(loss) and math.isfinite(norm)
        self.sound = False
        self._dropped_in_a_row = 0 if finite else self._dropped_in_a_row + 1
        if self._dropped_in_a_row > config.train.drop_non_finite:
            raise TrainError(
                f"step {step} has loss {loss:.4g} and gradient norm {norm:.4g}, so it was not applied; "
                "lower optim.lr or raise train.drop_non_finite, and run again to resume from the last "
                f"checkpoint in {config.run.dir}"
            )
        if finite:
            self.optimizers.step(rate)
            if self._ema:
                self._ema.update(step)
        self.optimizers.zero_grad()
        self.sound = finite
        return finite


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
