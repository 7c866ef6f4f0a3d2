"""The dtype that a run computes its matrix products in."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from .config import Config
from .recipes.base import Recipe


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.train.precision == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if config.train.precision == "bfloat16" else torch.float32


def autocast(config: Config, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(
        device.type, torch.bfloat16, enabled=compute_dtype(config, device) == torch.bfloat16
    )


def make_compact(recipe: Recipe, model: nn.Module, config: Config, device: torch.device) -> None:
    """For a model that will not be trained: hold its blocks' matrices in the precision of their products."""
    for block in recipe.blocks(model):
        for layer in block.modules():
            if isinstance(layer, nn.Linear):
                layer.to(compute_dtype(config, device))
