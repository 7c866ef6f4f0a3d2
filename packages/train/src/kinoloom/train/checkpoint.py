"""Weights and optimizer state through `torch.distributed.checkpoint`, which reshards them on loading."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from kinoloom.data_io.files import remove

from .config import Config
from .errors import TrainError
from .recipes.base import Assets
from .run_folder import RunFolder, Saved, damaged, digests_of
from .world import World


def save(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    assets: Assets,
    config: Config,
    world: World,
    *,
    step: int,
    position: int,
) -> None:
    """Write beside the final name and rename, so that a checkpoint is either whole or absent."""
    folder = RunFolder(config.run.dir)
    final = folder.checkpoints / f"step-{step:08d}"
    partial = final.with_name(f".{final.name}.partial")
    # Only tensors are stored. The optimizer's settings come from the config.
    state = {
        "model": get_model_state_dict(model),
        "optimizer": get_optimizer_state_dict(model, optimizer)["state"],
    }
    try:
        with _quietly():
            state_dict_saver.save(
                state, checkpoint_id=partial / "tensors", process_group=world.control, no_dist=world.size == 1
            )
    except CheckpointException as error:
        world.on_main(lambda: remove(partial))
        raise TrainError(
            f"{final} could not be written ({_cause(error)}); "
            "check the space on its disk, and run the command again to resume"
        ) from None

    def finish() -> None:
        Saved(partial, step, position, digests_of(assets)).write(config, assets)
        partial.rename(final)
        folder.keep_newest(config.checkpoint.keep)

    world.on_main(finish)


def load(saved: Saved, model: nn.Module, optimizer: torch.optim.Optimizer | None, world: World) -> None:
    state: dict[str, Any] = {"model": get_model_state_dict(model)}
    if optimizer is not None:
        moments = get_optimizer_state_dict(model, optimizer)
        state["optimizer"] = moments["state"]
    with world.together():
        reader = _TensorReader(saved.path)
    try:
        with _quietly():
            state_dict_loader.load(
                state, storage_reader=reader, process_group=world.control, no_dist=world.size == 1
            )
    except CheckpointException as error:
        raise damaged(saved.path, _cause(error)) from None
    set_model_state_dict(model, state["model"])
    if optimizer is not None:
        set_optimizer_state_dict(model, optimizer, moments | {"state": state["optimizer"]})


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def _cause(error: CheckpointException) -> str:
    first = next(iter(error.failures.values()))[0]
    return str(first).strip().partition("\n")[0] or type(first).__name__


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
