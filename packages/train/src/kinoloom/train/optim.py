import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .config import Config


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    """Call it after sharding, which replaces the parameters."""
    optim = config.optim
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, optim.lr, optim.betas, weight_decay=optim.weight_decay, fused=True)


def learning_rate(config: Config, step: int) -> float:
    """For steps counted from 1. It keeps no state, so a resumed run needs none."""
    optim, steps = config.optim, config.train.steps
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    falling = min(optim.cooldown * steps, steps - optim.warmup_steps)
    return optim.lr * min(1.0, (steps - step + 1) / (falling + 1))


def clip_gradients(model: nn.Module, config: Config) -> float:
    """Return the norm before clipping."""
    norm = nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip_norm or float("inf"), foreach=True)
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
