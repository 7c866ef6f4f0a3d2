"""Builds a recipe's model, spreads it over the ranks, and gives it its weights."""

import torch
from torch import nn

from ..assets import Assets
from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.stored import StoredModel
from ..checkpoint.tensors import load_weights
from ..checkpoint.weights import FrozenDigest, fill_checkpointed, materialize
from ..config import Config
from ..distributed.parallel import distribute
from ..distributed.precision import cast_for_inference, use_fp8
from ..distributed.world import World
from ..recipes.base import Recipe


def set_up_model(
    config: Config,
    recipe: Recipe,
    assets: Assets,
    world: World,
    checkpoint: CheckpointMetadata | None,
    *,
    ema: bool,
    first: StoredModel | None = None,
    for_inference: bool = False,
) -> nn.Module:
    """The recipe's model, spread over the ranks, with the weights of `checkpoint`, of `first`, or its own.

    For a new run it adds a digest of the frozen weights to `assets`; later they must match it.
    """
    torch.manual_seed(config.run.seed)  # Every rank must start from the same weights.
    with world.synchronized_errors():
        recipe.load_assets(assets, world.device)
        model = recipe.build_model(assets, world.device)
    frozen = FrozenDigest(model)
    if for_inference:
        cast_for_inference(recipe, model, config, world.device)
    elif config.train.fp8:
        use_fp8(list(recipe.blocks(model)), world.device)
    distribute(recipe, model, config, world)
    origin = checkpoint or first
    with world.synchronized_errors():
        materialize(model, world.device, frozen.watch(recipe.initial_weights), restoring=origin is not None)
        if origin is None:
            assets.update(frozen.assets())
        else:
            frozen.require_same(assets, origin.path)
        if first is not None:
            fill_checkpointed(model, first.weights(ema=True), first.path)
    if checkpoint is not None:
        load_weights(checkpoint, model, world, ema=ema and config.ema.decay > 0)
    return model
