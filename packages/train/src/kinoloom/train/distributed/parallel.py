"""Spreads a plain single-device model over the ranks."""

import ctypes
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from kinoloom.runtime.errors import UsageError

from ..config import Config
from ..recipes.base import Recipe
from .compiling import allow_many_shapes
from .precision import autocast, compute_dtype
from .world import World, collective_timeout


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, in the same memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def recomputed(blocks: int, config: Config) -> list[bool]:
    """Which blocks run again in the backward pass."""
    share = config.train.activation_checkpointing
    return [math.floor((n + 1) * share + 0.5) > math.floor(n * share + 0.5) for n in range(blocks)]


def distribute(recipe: Recipe, model: nn.Module, config: Config, world: World) -> None:
    """Change the model in place, so that its parameters keep their names."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if config.train.compile and world.device.type == "cpu" and not shutil.which(compiler):
        raise UsageError(f"train.compile on the CPU needs a C++ compiler; install {compiler}, or set CXX")
    if world.context > 1:
        with world.synchronized_errors():
            recipe.split_context(model, world.context_group)
    if world.device.type == "cpu":
        _tune_malloc(recomputing=config.train.activation_checkpointing > 0)
    if config.train.compile:
        allow_many_shapes()
    blocks = list(recipe.blocks(model))
    options: dict[str, Any] = {"use_reentrant": False}
    if config.train.keep_attention:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_self_attention)
    for block, again in zip(blocks, recomputed(len(blocks), config), strict=True):
        if again:
            block.forward = partial(checkpoint, block.forward, **options)
        if config.train.compile:
            block.forward = torch.compile(block.forward)
    if world.control is None or config.parallel.strategy == "ddp":
        return
    replicas = min(config.parallel.replicas(world.nodes), world.size)
    shape = (
        {"replicate": replicas, "shard": world.size // replicas} if replicas > 1 else {"shard": world.size}
    )
    mesh = init_device_mesh(world.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    for group in mesh.get_all_groups():  # They would otherwise have PyTorch's own timeout.
        _set_pg_timeout(collective_timeout(config.parallel), group)
    for parameter in model.parameters():  # FSDP refuses other layouts, such as channels last.
        parameter.data = parameter.data.contiguous()
    halved = compute_dtype(config, world.device) == torch.bfloat16
    for module in (*blocks, model):
        # Inputs are left alone, as bfloat16 would turn timestep 999 into 1000, and so are the few weights
        # outside the blocks, which embed it.
        dtype = torch.bfloat16 if halved and (module is not model or not blocks) else None
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        fully_shard(module, mesh=mesh, mp_policy=policy)


def _keep_self_attention(context: Any, operation: Any, *args: Any, **_: Any) -> CheckpointPolicy:
    """Keep the output of any fused attention kernel that has as many keys as queries."""
    name = operation.__name__
    kept = name.startswith("_scaled_dot_product_") and "math" not in name and args[0].shape == args[1].shape
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


def _tune_malloc(*, recomputing: bool) -> None:
    """Make glibc keep a step's activations for the next, which would otherwise fault in each page again.

    But its heap seldom reuses the holes that recomputed blocks leave, so there large tensors must bypass it.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 64 << 20 if recomputing else 1 << 30)
        mallopt(mmap_threshold, 1 << 20 if recomputing else 32 << 20)  # The most that it allows.


def accumulating(model: nn.Module, *, last: bool) -> AbstractContextManager[None]:
    """The context of a micro-batch. Replicas exchange gradients only in a step's `last` one.

    The shards of one replica do in each, since holding gradients back would keep them unsharded.
    """
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(last)
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext()


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Keep the weights whole on every rank, so that calling the model needs no other rank."""
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in sharded:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    yield
    for module in sharded:
        module.set_reshard_after_forward(module is not sharded[0], recurse=False)
        module.reshard()


@contextmanager
def unsplit(recipe: Recipe, model: nn.Module, world: World) -> Iterator[None]:
    """Suspend context parallelism, for work in which the ranks need not keep in step."""
    if world.context > 1:
        recipe.split_context(model, None)
    yield
    if world.context > 1:
        recipe.split_context(model, world.context_group)


@contextmanager
def evaluating(model: nn.Module, config: Config, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]  # Frozen parts keep their own.
    model.eval()
    with torch.no_grad(), autocast(config, device):
        yield
    for module, training in modes:
        module.training = training
    if isinstance(model, FSDPModule):
        model.reshard()  # The root stays gathered after a forward pass that has no backward pass.
