"""Spreads a plain single-device model over the ranks."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from .config import Config
from .world import World


def _compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.train.precision == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if config.train.precision == "bfloat16" else torch.float32


def autocast(config: Config, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(
        device.type, torch.bfloat16, enabled=_compute_dtype(config, device) == torch.bfloat16
    )


def distribute(model: nn.Module, blocks: Iterable[nn.Module], config: Config, world: World) -> nn.Module:
    if world.size == 1:
        return model.to(world.device)
    if config.parallel.strategy == "ddp":
        return DistributedDataParallel(model.to(world.device), gradient_as_bucket_view=True)
    copies = config.parallel.replicate
    shape = {"replicate": copies, "shard": world.size // copies} if copies > 1 else {"shard": world.size}
    mesh = init_device_mesh(world.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    # Inputs are left alone: bfloat16 would turn timestep 999 into 1000.
    policy = MixedPrecisionPolicy(
        _compute_dtype(config, world.device), torch.float32, cast_forward_inputs=False
    )
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


@contextmanager
def accumulating(model: nn.Module, *, last: bool) -> Iterator[None]:
    """Under DDP, exchange gradients only in a step's last pass.

    FSDP exchanges them in every pass, since holding them back would keep them unsharded on every rank.
    """
    if isinstance(model, DistributedDataParallel) and not last:
        with model.no_sync():
            yield
    else:
        yield


@contextmanager
def evaluating(model: nn.Module, config: Config, device: torch.device) -> Iterator[None]:
    model.eval()
    with torch.no_grad(), autocast(config, device):
        yield
    model.train()
    if isinstance(model, FSDPModule):
        model.reshard()  # The root stays gathered after a forward pass that has no backward pass.
