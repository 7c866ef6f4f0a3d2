"""The tensors of a run under way: the weights, the optimizers' moments and the moving average."""

import torch
from torch import Tensor, nn

from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.tensors import TensorReader
from ..checkpoint.weights import checkpointed, trained
from ..distributed.world import World
from .ema import Ema
from .optim import Optimizers


def training_state(model: nn.Module, optimizers: Optimizers, ema: Ema | None) -> dict[str, Tensor]:
    """What a checkpoint stores. The optimizer's settings come from the config."""
    tensors = {f"model.{name}": each for name, each in checkpointed(model).items()}
    for name, parameter in trained(model).items():
        moments = optimizers.state_of(parameter)
        tensors |= {f"optimizer.{name}.{moment}": each for moment, each in moments.items()}
    return tensors | {f"ema.{name}": each for name, each in (ema.weights if ema else {}).items()}


def load_training_state(
    checkpoint: CheckpointMetadata, model: nn.Module, optimizers: Optimizers, ema: Ema | None, world: World
) -> None:
    """Load all but the weights. An average that the checkpoint lacks starts from its weights."""
    with world.synchronized_errors():
        reader = TensorReader(checkpoint)
    targets = {reader.key(name, ema=True): each for name, each in ema.weights.items()} if ema else {}
    parameters = {f"optimizer.{name}": each for name, each in trained(model).items()}
    for key, stored in reader.tensors.items():
        owner, _, moment = key.rpartition(".")
        if (parameter := parameters.get(owner)) is not None:  # One that never had a gradient has no state.
            scalar = torch.zeros((), dtype=stored.properties.dtype, device=world.device)
            targets[key] = torch.zeros_like(parameter) if stored.size else scalar
            optimizers.state_of(parameter)[moment] = targets[key]
    reader.load(targets, world)
