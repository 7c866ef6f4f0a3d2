"""Refuses a run that is far too large for this machine, before it has opened data or allocated weights."""

import torch

from kinoloom.runtime.errors import UsageError

from ..config import Config
from ..distributed.precision import compute_dtype
from ..distributed.world import World
from ..recipes.base import Recipe
from ..recipes.footprint import Footprint
from .cluster import Cluster, installed_memory
from .memory import Plan

_GPU_MARGIN = 2.0
_CPU_MARGIN = 1.1
"""How far an estimate may exceed the memory. A full GPU only raises an error, but a full machine stalls."""


def footprint_of(recipe: Recipe) -> Footprint:
    with torch.device("meta"):
        return recipe.footprint()


def require_capacity(config: Config, recipe: Recipe, world: World, *, training: bool) -> None:
    """A recipe that cannot tell its size beforehand is let through."""
    try:
        footprint = footprint_of(recipe)
    except UsageError:
        return
    per_node, gpus = world.size // world.nodes, world.device.type == "cuda"
    host = installed_memory() / per_node
    memory = torch.cuda.get_device_properties(world.device).total_memory if gpus else host
    precision = str(compute_dtype(config, world.device)).removeprefix("torch.")
    named = config.model_copy(update={"train": config.train.model_copy(update={"precision": precision})})
    plan = Plan(named, Cluster(world.nodes, per_node, gpus, memory), footprint)
    needs = [
        (plan.total if training else plan.least_to_evaluate, memory, _GPU_MARGIN if gpus else _CPU_MARGIN)
    ]
    if training:  # All of a step's samples are loaded before it.
        needs.append(
            (plan.micro_batch_size * config.train.accumulation * footprint.sample, host, _CPU_MARGIN)
        )
    for needed, available, margin in needs:
        if needed > margin * available:
            parameters = sum(part.trained + part.frozen for part in plan.parts)
            raise UsageError(
                f"a rank would need about {needed / 1e9:,.0f} GB of memory and has {available / 1e9:,.0f}; "
                f"make the model ({parameters:,} parameters), train.batch_size, data.frames or data.size "
                "smaller, or ask `train plan` which settings fit"
            )
