from collections.abc import Sized

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .config import Config
from .errors import UsageError
from .recipes.base import Recipe


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    """Call it after sharding, which replaces the parameters."""
    optim = config.optim
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if optim.kind == "sgd":
        return torch.optim.SGD(trained, optim.lr, optim.momentum, weight_decay=optim.weight_decay)
    kind = torch.optim.Adam if optim.kind == "adam" else torch.optim.AdamW
    return kind(trained, optim.lr, optim.betas, weight_decay=optim.weight_decay, fused=True)


def epoch_samples(config: Config, recipe: Recipe) -> int:
    """The samples in one pass over the data, where the schedule needs that."""
    if not (config.optim.warmup_epochs or config.optim.decay_epochs):
        return 1
    if not isinstance(samples := recipe.samples(), Sized):
        raise UsageError("this recipe's samples have no epochs; use optim.warmup_steps and optim.cooldown")
    return len(samples)


def learning_rate(config: Config, step: int, epoch_samples: int = 1) -> float:
    """For steps counted from 1. It keeps no state, so a resumed run needs none."""
    optim, steps = config.optim, config.train.steps
    epoch = (step - 1) * config.train.batch_size // epoch_samples
    warmup = optim.warmup_steps or -(-optim.warmup_epochs * epoch_samples // config.train.batch_size)
    if step <= warmup:
        return optim.warmup_lr or optim.lr * step / warmup
    cuts = (epoch - optim.warmup_epochs) // optim.decay_epochs if optim.decay_epochs else 0
    falling = min(optim.cooldown * steps, steps - warmup)
    return optim.lr * optim.decay_factor**cuts * min(1.0, (steps - step + 1) / (falling + 1))


def clip_gradients(model: nn.Module, config: Config) -> float:
    """Return the norm before clipping."""
    norm = nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip_norm or float("inf"), foreach=True)
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
