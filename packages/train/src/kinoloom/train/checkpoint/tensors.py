"""The tensors of a checkpoint, read through `torch.distributed.checkpoint`, which reshards them."""

import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from ..distributed.world import World
from ..errors import cause_of
from ..loop.ema import Ema
from ..loop.optim import Optimizers
from .metadata import Saved, damaged
from .weights import checkpointed, trained


def contents(model: nn.Module, optimizers: Optimizers, ema: Ema | None) -> dict[str, Tensor]:
    """Only tensors are stored. The optimizer's settings come from the config."""
    tensors = {f"model.{name}": each for name, each in checkpointed(model).items()}
    for name, parameter in trained(model).items():
        moments = optimizers.state_of(parameter)
        tensors |= {f"optimizer.{name}.{moment}": each for moment, each in moments.items()}
    return tensors | {f"ema.{name}": each for name, each in (ema.weights if ema else {}).items()}


def load_weights(saved: Saved, model: nn.Module, world: World, *, ema: bool) -> None:
    """With `ema`, take the moving average where the checkpoint has one."""
    with world.together():
        reader = _TensorReader(saved.path)
    _read(reader, {reader.key(name, ema=ema): each for name, each in checkpointed(model).items()}, world)


def load_progress(
    saved: Saved, model: nn.Module, optimizers: Optimizers, ema: Ema | None, world: World
) -> None:
    """An average that the checkpoint lacks starts from its weights."""
    with world.together():
        reader = _TensorReader(saved.path)
    targets = {reader.key(name, ema=True): each for name, each in ema.weights.items()} if ema else {}
    parameters = {f"optimizer.{name}": each for name, each in trained(model).items()}
    for key, stored in reader.tensors.items():
        owner, _, moment = key.rpartition(".")
        if (parameter := parameters.get(owner)) is not None:  # One that never had a gradient has no state.
            scalar = torch.zeros((), dtype=stored.properties.dtype, device=world.device)
            targets[key] = torch.zeros_like(parameter) if stored.size else scalar
            optimizers.state_of(parameter)[moment] = targets[key]
    _read(reader, targets, world)


def read_weights(saved: Saved, *, ema: bool) -> Iterator[tuple[str, Tensor]]:
    """Whole CPU tensors by state-dict name, one at a time, in one process. Frozen ones are not among them.

    With `ema`, take the moving average where the checkpoint has one.
    """
    reader = _TensorReader(saved.path)
    for key, stored in reader.tensors.items():
        section, _, name = key.partition(".")
        if section == "model":
            tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
            _read(reader, {reader.key(name, ema=ema): tensor}, World(tensor.device))
            yield name, tensor


def _read(reader: "_TensorReader", targets: dict[str, Tensor], world: World) -> None:
    allow_one_process()
    try:
        state_dict_loader.load(
            targets, storage_reader=reader, process_group=world.control, no_dist=world.size == 1
        )
    except CheckpointException as error:
        raise damaged(reader.checkpoint, first_cause(error)) from None


def allow_one_process() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")


def first_cause(error: CheckpointException) -> str:
    """Of the failures on all ranks."""
    first = next(iter(error.failures.values()))[0]
    if isinstance(first.__context__, OSError):  # PyTorch follows a failed write with an assertion.
        return cause_of(first.__context__)
    return "a write was cut short" if "unexpected pos" in str(first) else cause_of(first)


class _TensorReader(FileSystemReader):
    """PyTorch unpickles a checkpoint's index, and any entry that is no tensor. This reader runs no code."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint / "tensors")
        try:
            with (checkpoint / "tensors" / ".metadata").open("rb") as file:
                self._index: Metadata = _IndexUnpickler(file).load()
            if not all(
                isinstance(each, TensorStorageMetadata) for each in self._index.state_dict_metadata.values()
            ):
                raise ValueError("it holds more than tensors")
        except Exception as error:  # A broken pickle can raise nearly anything.
            raise damaged(checkpoint, f"tensors/.metadata: {error}") from None
        self.checkpoint = checkpoint
        self.tensors = cast(dict[str, TensorStorageMetadata], self._index.state_dict_metadata)

    def key(self, name: str, *, ema: bool) -> str:
        return f"ema.{name}" if ema and f"ema.{name}" in self.tensors else f"model.{name}"

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED = frozenset(
        [
            *(
                f"torch.distributed.checkpoint.metadata.{name}"
                for name in (
                    "ChunkStorageMetadata",
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.serialization._get_layout",
            "torch.Size",
            "pathlib.PosixPath",
            "pathlib._local.PosixPath",
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        return Path if name == "PosixPath" else super().find_class(module, name)
