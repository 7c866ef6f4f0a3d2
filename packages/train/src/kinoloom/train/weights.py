"""Gives a model its first weights, one tensor at a time, so that no rank has to hold them all."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .errors import UsageError


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def checkpointed(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without the frozen parameters."""
    frozen = {name for name, each in model.named_parameters(remove_duplicate=False) if not each.requires_grad}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen}


def materialize(
    model: nn.Module,
    device: torch.device,
    source: Callable[[nn.Module], Iterable[tuple[str, Tensor]]],
    *,
    restoring: bool,
) -> None:
    """Move the model to `device`, and fill what was on the meta device from `source`.

    When `restoring`, what a checkpoint holds is left empty.
    """
    empty = {name for name, tensor in _tensors(model).items() if tensor.is_meta}
    model._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device))
    if restoring:
        empty -= checkpointed(model).keys()
    if not empty:
        return
    targets = _tensors(model)
    for name, whole in source(model):
        if name not in targets:
            raise UsageError(f"the first weights hold {name}, which the model lacks; check its settings")
        if name in empty:
            _fill(name, targets[name], whole)
            empty.remove(name)
    if empty:
        more = f" and {len(empty) - 1} more" if len(empty) > 1 else ""
        raise UsageError(f"the first weights lack {min(empty)}{more}; check the model's settings")


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


@torch.no_grad()
def _fill(name: str, target: Tensor, whole: Tensor) -> None:
    if whole.shape != target.shape:
        raise UsageError(
            f"{name} is {list(whole.shape)} in the first weights and {list(target.shape)} in the model; "
            "check the model's settings"
        )
    if isinstance(target, DTensor):  # Each rank cuts out its own shard, and none waits for another.
        whole = distribute_tensor(whole.detach(), target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)
