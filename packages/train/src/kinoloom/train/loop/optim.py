from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from kinoloom.runtime.errors import UsageError

from ..config import Config
from ..distributed.precision import compute_dtype
from ..recipes.base import ParameterGroup, Recipe
from .muon import Muon


class Optimizers:
    """An optimizer for each group of parameters. Build them after sharding, which replaces those."""

    def __init__(self, config: Config, recipe: Recipe, model: nn.Module, device: torch.device) -> None:
        self._clip_norm = config.optim.clip_norm or float("inf")
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = list(recipe.parameter_groups(model))
        if config.optim.kind == "muon":
            matrices = [
                each
                for block in recipe.blocks(model)
                for name, each in block.named_parameters()
                if each.ndim == 2 or (each.ndim > 2 and name.endswith("weight"))  # Kernels, and no tables.
            ]
            if not any(each.requires_grad for each in matrices):
                raise UsageError(
                    'optim.kind = "muon" needs a recipe whose blocks train matrices; use "adamw"'
                )
            groups.append(ParameterGroup(matrices, "muon", config.optim.muon_lr / config.optim.lr))
        usual = "adamw" if config.optim.kind == "muon" else config.optim.kind
        self._scaled: list[tuple[torch.optim.Optimizer, float]] = []
        self._of: dict[Tensor, torch.optim.Optimizer] = {}
        for group in (*groups, ParameterGroup(self.parameters)):  # The first that names a parameter has it.
            suited = [each for each in group.parameters if group.kind != "muon" or each.ndim >= 2]
            if own := [each for each in suited if each.requires_grad and each not in self._of]:
                optimizer = _build(group.kind or usual, own, config, device)
                self._scaled.append((optimizer, group.lr_scale))
                self._of |= dict.fromkeys(own, optimizer)

    def state_of(self, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self._of[parameter].state[parameter]
        return state

    def clip_gradients(self) -> Tensor:
        """Return the norm before clipping, on the device."""
        norm = nn.utils.clip_grad_norm_(self.parameters, self._clip_norm, foreach=True)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def step(self, lr: float) -> None:
        for optimizer, scale in self._scaled:
            optimizer.param_groups[0]["lr"] = lr * scale
            optimizer.step()

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _build(
    kind: str, parameters: list[Tensor], config: Config, device: torch.device
) -> torch.optim.Optimizer:
    optim = config.optim
    if kind == "muon":
        return Muon(parameters, optim.lr, optim.weight_decay, compute_dtype(config, device))
    if kind == "sgd":
        return torch.optim.SGD(parameters, optim.lr, optim.momentum, weight_decay=optim.weight_decay)
    adam = torch.optim.Adam if kind == "adam" else torch.optim.AdamW
    return adam(parameters, optim.lr, optim.betas, weight_decay=optim.weight_decay, fused=True)


def epoch_samples(config: Config, recipe: Recipe) -> int:
    """The samples in one pass over the data, where the schedule needs that."""
    if not (config.optim.warmup_epochs or config.optim.decay_epochs):
        return 1
    if not isinstance(samples := recipe.samples(), Sized):
        raise UsageError("this recipe's samples have no epochs; use optim.warmup_steps and optim.cooldown")
    return len(samples)


def learning_rate(config: Config, step: int, epoch_samples: int, seen: int | None = None) -> float:
    """The rate of a step, counted from 1. It keeps no state, so a resumed run needs none.

    Epochs follow the samples `seen` before the step; by default, all steps had the present batch size.
    """
    optim, steps, batch_size = config.optim, config.train.steps, config.train.batch_size
    seen = (step - 1) * batch_size if seen is None else seen
    if optim.warmup_epochs:  # As many steps of this batch size as its samples take.
        warmup, reached = -(-optim.warmup_epochs * epoch_samples // batch_size), seen // batch_size + 1
        warming = seen < optim.warmup_epochs * epoch_samples
    else:
        warmup, reached, warming = optim.warmup_steps, step, step <= optim.warmup_steps
    if warming:
        return optim.warmup_lr or optim.lr * reached / warmup
    cuts = (seen // epoch_samples - optim.warmup_epochs) // optim.decay_epochs if optim.decay_epochs else 0
    after_warmup = steps - step + max(reached - warmup, 1)
    falling = min(optim.cooldown * steps, after_warmup)
    return optim.lr * optim.decay_factor**cuts * min(1.0, (steps - step + 1) / (falling + 1))
