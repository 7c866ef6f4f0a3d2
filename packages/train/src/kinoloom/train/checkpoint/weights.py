"""Gives a model its first weights, one tensor at a time, so that no rank has to hold them all."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from .metadata import is_within

InitialWeights = Callable[[nn.Module], Iterable[tuple[str, Tensor]]]


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def checkpointed(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without the frozen parameters."""
    frozen = {name for name, each in model.named_parameters(remove_duplicate=False) if not each.requires_grad}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen}


def freeze(model: nn.Module, parts: Sequence[str]) -> None:
    """Stop training those parts. Their batch norms then use the stored statistics, and leave them alone."""
    names, parts = model.state_dict().keys(), [part.removesuffix(".") for part in parts]
    for part in parts:
        if not any(is_within(name, [part]) for name in names):
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise UsageError(f"train.freeze names {part!r}, which the model lacks; its parts are: {known}")
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_within(name, parts):
            parameter.requires_grad_(False)
    for name, _ in model.named_buffers():
        if name in names and is_within(name, parts):
            model.get_submodule(name.rpartition(".")[0]).training = False
    if not trained(model):
        raise UsageError("train.freeze leaves nothing to train; name fewer parts")


def fill_checkpointed(model: nn.Module, weights: Iterable[tuple[str, Tensor]], origin: Path) -> None:
    """Fill all that a checkpoint would hold of the model, or this rank's shards of it, from whole tensors."""

    def misfit(cause: str) -> UsageError:
        return UsageError(
            f"the weights in {origin} do not fit its settings ({cause}); "
            "restore those that it was trained with"
        )

    targets = checkpointed(model)
    for name, whole in weights:
        if (target := targets.pop(name, None)) is None:
            raise misfit(f"the model has no {name}")
        if whole.shape != target.shape:
            raise misfit(f"{name} is {list(whole.shape)} there and {list(target.shape)} in the model")
        _fill(name, target, whole)
    if targets:
        raise misfit(f"they lack {min(targets)}")


def renamed(name: str, parts: Mapping[str, str]) -> str:
    """A stored parameter's present name, where `parts` has a new name for the model's part that holds it."""
    part, dot, rest = name.partition(".")
    return parts.get(part, part) + dot + rest


def materialize(
    model: nn.Module,
    device: torch.device,
    source: InitialWeights,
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


class FrozenDigest:
    """A fingerprint of the frozen weights, which checkpoints leave out, from a sample of each tensor."""

    _ASSET = "frozen.json"
    _SAMPLES = 4096

    def __init__(self, model: nn.Module) -> None:
        frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        self._awaited = {name for name, each in frozen.items() if each.is_meta}
        self._digests = {name: self._digest(each) for name, each in frozen.items() if not each.is_meta}

    def watch(self, source: InitialWeights) -> InitialWeights:
        def watched(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
            for name, whole in source(model):
                if name in self._awaited:
                    self._digests[name] = self._digest(whole)
                yield name, whole

        return watched

    def assets(self) -> Assets:
        return {self._ASSET: json.dumps(self._digests).encode()} if self._digests else {}

    def require_same(self, assets: Assets, checkpoint: Path) -> None:
        then = json.loads(assets.get(self._ASSET, b"{}"))
        if changed := [name for name, digest in then.items() if self._digests.get(name) != digest]:
            raise UsageError(
                f"{checkpoint} was trained on other frozen weights: {len(changed)} of {len(then)} tensors "
                f"differ, such as {changed[0]}; restore the weights and run.seed that the run began with"
            )

    def _digest(self, tensor: Tensor) -> str:
        """Taken in bfloat16, so that a copy of the weights in either precision passes."""
        some = tensor.detach().flatten()[:: tensor.numel() // self._SAMPLES | 1].bfloat16().float()
        return hashlib.blake2b(some.cpu().numpy().tobytes(), digest_size=8).hexdigest()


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
