"""The dtype that a run computes its matrix products in."""

import importlib.util
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from kinoloom.runtime.errors import UsageError

from ..config import Config
from ..recipes.base import Recipe

_FP8_UNIT = 16


def compute_dtype(config: Config, device: torch.device, *, acting: bool = False) -> torch.dtype:
    """A CPU gains from bfloat16 only on whole batches, so it is not "native" while a policy is `acting`."""
    precision = config.train.precision
    if precision in ("auto", "native"):
        if device.type == "cpu":
            halved = precision == "native" and not acting and torch.cpu._is_avx512_bf16_supported()
        else:
            halved = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if halved else torch.float32
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def autocast(config: Config, device: torch.device, *, acting: bool = False) -> AbstractContextManager[object]:
    dtype = compute_dtype(config, device, acting=acting)
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def cast_for_inference(recipe: Recipe, model: nn.Module, config: Config, device: torch.device) -> None:
    """For a model that will not be trained: hold its blocks' matrices in the precision of their products."""
    for block in recipe.blocks(model):
        for layer in block.modules():
            if isinstance(layer, nn.Linear):
                layer.to(compute_dtype(config, device, acting=True))


def require_fp8(config: Config, device: torch.device) -> None:
    """Refuse `train.fp8` where it cannot work, before the run fills a cache."""
    if not config.train.fp8:
        return
    if importlib.util.find_spec("torchao") is None:
        raise UsageError("train.fp8 needs another library; install torchao")
    if compute_dtype(config, device) != torch.bfloat16:
        raise UsageError('train.fp8 needs bfloat16 around it; set train.precision = "bfloat16"')
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UsageError(f"the {torch.cuda.get_device_name(device)} has no float8; set train.fp8 = false")


def use_fp8(blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Swap the blocks' plain linear layers for torchao's, which keep their parameters."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def suits(layer: nn.Module, name: str = "") -> bool:
        if not isinstance(layer, nn.Linear) or not layer.weight.requires_grad:
            return False
        return layer.in_features % _FP8_UNIT == 0 and layer.out_features % _FP8_UNIT == 0

    if not any(suits(layer) for block in blocks for layer in block.modules()):
        raise UsageError(
            f"train.fp8 needs blocks that train linear layers with sides that are multiples of {_FP8_UNIT}; "
            "set train.fp8 = false"
        )
    # A weight's gradient sums over the tokens, whose number is seldom such a multiple.
    settings = Float8LinearConfig(pad_inner_dim=True, emulate=device.type != "cuda")
    for block in blocks:
        convert_to_float8_training(block, module_filter_fn=suits, config=settings)
