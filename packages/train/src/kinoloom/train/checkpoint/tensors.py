"""The tensors of a checkpoint, read through `torch.distributed.checkpoint`, which reshards them."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from ..checksums import lost_as_damage
from ..distributed.world import World
from ..errors import cause_of
from .metadata import CheckpointMetadata, damaged
from .weights import checkpointed, renamed


def load_weights(checkpoint: CheckpointMetadata, model: nn.Module, world: World, *, ema: bool) -> None:
    """Fill the model from a checkpoint: with `ema`, from its moving average where it has one."""
    with world.synchronized_errors():
        reader = TensorReader(checkpoint)
    reader.load({reader.key(name, ema=ema): each for name, each in checkpointed(model).items()}, world)


def read_weights(checkpoint: CheckpointMetadata, *, ema: bool) -> Iterator[tuple[str, Tensor]]:
    """Whole CPU tensors by state-dict name, one at a time, in one process. Frozen ones are not among them.

    With `ema`, take the moving average where the checkpoint has one.
    """
    reader = TensorReader(checkpoint)
    for key, stored in reader.tensors.items():
        section, _, name = key.partition(".")
        if section == "model":
            tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
            reader.load({reader.key(name, ema=ema): tensor}, World(tensor.device))
            yield name, tensor


def allow_one_process() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")


def first_cause(error: CheckpointException) -> str:
    """The cause of the first of the ranks' failures, in one line."""
    first = next(iter(error.failures.values()))[0]
    if isinstance(first.__context__, OSError):  # PyTorch follows a failed write with an assertion.
        return cause_of(first.__context__)
    return "a write was cut short" if "unexpected pos" in str(first) else cause_of(first)


class TensorReader(FileSystemReader):
    """PyTorch unpickles a checkpoint's index, and any entry that is no tensor. This reader runs no code."""

    def __init__(self, checkpoint: CheckpointMetadata) -> None:
        self._checkpoint_path = checkpoint.path
        super().__init__(checkpoint.path / "tensors")
        try:
            with (checkpoint.path / "tensors" / ".metadata").open("rb") as file:
                self._index: Metadata = _IndexUnpickler(file).load()
            if not all(
                isinstance(each, TensorStorageMetadata) for each in self._index.state_dict_metadata.values()
            ):
                raise ValueError("it holds more than tensors")
        except PermissionError:
            raise
        except Exception as error:  # A broken pickle can raise nearly anything.
            raise damaged(checkpoint.path, f"tensors/.metadata: {error}") from None
        if checkpoint.version == 1:
            self._rename(checkpoint.config().parameters_of_version_1)
        self.tensors = cast(dict[str, TensorStorageMetadata], self._index.state_dict_metadata)

    def load(self, targets: dict[str, Tensor], world: World) -> None:
        """Fill each of `targets` with the stored tensor of its key, or with this rank's shard of that."""
        allow_one_process()
        try:
            state_dict_loader.load(
                targets, storage_reader=self, process_group=world.control, no_dist=world.size == 1
            )
        except CheckpointException as error:
            raise damaged(self._checkpoint_path, first_cause(error)) from None

    def verify_archives(self) -> None:
        """In place of checksums: each tensor is a zip archive, whose CRCs PyTorch does not check.

        Damage raises `ValueError`.
        """
        for place in self._index.storage_data.values():
            name = f"tensors/{place.relative_path}"
            with lost_as_damage(name), (self._checkpoint_path / name).open("rb") as file:
                file.seek(place.offset)
                content = io.BytesIO(file.read(place.length))
            try:
                sound = zipfile.ZipFile(content).testzip() is None
            except Exception:  # A broken archive can raise nearly anything.
                sound = False
            if not sound:
                raise ValueError(f"{name} is changed")

    def _rename(self, parts: Mapping[str, str]) -> None:
        def new(key: str) -> str:
            section, _, name = key.partition(".")
            return f"{section}.{renamed(name, parts)}"

        index = self._index
        index.state_dict_metadata = {new(key): each for key, each in index.state_dict_metadata.items()}
        index.storage_data = {
            MetadataIndex(new(place.fqn), place.offset, place.index): each
            for place, each in index.storage_data.items()
        }

    def key(self, name: str, *, ema: bool) -> str:
        return f"ema.{name}" if ema and f"ema.{name}" in self.tensors else f"model.{name}"

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED = (
        "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
        "torch.distributed.checkpoint.metadata.Metadata",
        "torch.distributed.checkpoint.metadata.MetadataIndex",
        "torch.distributed.checkpoint.metadata.StorageMeta",
        "torch.distributed.checkpoint.metadata.TensorProperties",
        "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.serialization._get_layout",
        "torch.Size",
        "pathlib.PosixPath",
        "pathlib._local.PosixPath",
    )

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        return Path if name == "PosixPath" else super().find_class(module, name)
