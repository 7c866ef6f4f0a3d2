"""A trained model, wherever it is kept: in a run's checkpoint, or in a policy's export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kinoloom.runtime.errors import UsageError

from ..assets import Assets, read_assets
from ..checksums import read_manifest, verify_files
from ..config import Config, load_config
from .metadata import CheckpointMetadata, changed_settings
from .run_folder import RunFolder
from .tensors import read_weights
from .verifying import verified
from .weights import renamed

EXPORT_VERSION = 2
"""Version 2 has checksums, and other names for some parameters; see `Config.parameters_of_version_1`."""
EXPORT_MANIFEST, EXPORT_WEIGHTS = "policy.json", "weights.safetensors"


@dataclass(frozen=True)
class StoredModel:
    """The folder of a checkpoint, or else of an export."""

    path: Path
    checkpoint: CheckpointMetadata | None

    @classmethod
    def at(cls, path: Path) -> "StoredModel":
        """The model in that folder, once all its files are known to be as they were written."""
        if (path / "checkpoint.json").exists() or (path / "tensors").is_dir():
            return cls(path, verified(CheckpointMetadata.read(path)))
        stored = cls(path, None)
        with stored._manifest() as manifest:
            verify_files(path, manifest["files"])
        return stored

    def config(self) -> Config:
        return load_config(self.path / "config.toml")

    def assets(self) -> Assets:
        if self.checkpoint:
            return self.checkpoint.assets()
        with self._manifest() as manifest:
            return read_assets(self.path, manifest["assets"])

    def weights(self, *, ema: bool) -> Iterator[tuple[str, Tensor]]:
        """Whole CPU tensors by state-dict name, one at a time. With `ema`, a checkpoint gives its average."""
        if self.checkpoint:
            yield from read_weights(self.checkpoint, ema=ema)
            return
        with self._manifest() as manifest, safe_open(self.path / EXPORT_WEIGHTS, "pt") as file:
            parts = self.config().parameters_of_version_1 if manifest["version"] == 1 else {}
            for name in file.offset_keys():
                yield renamed(name, parts), file.get_tensor(name)

    @contextmanager
    def _manifest(self) -> Iterator[dict[str, Any]]:
        """What an export's `policy.json` says. A fault within the block is taken for damage."""
        try:
            yield read_manifest(self.path / EXPORT_MANIFEST, EXPORT_VERSION)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise UsageError(
                f"the policy {self.path} is damaged ({error}); copy or export it again"
            ) from None


def first_model(config: Config) -> StoredModel | None:
    """The model that `train.from` names, unless that is a LoRA file. Its weights must fit `config`."""
    if (path := config.train.source) is None or config.train.lora_file:
        return None
    setting = f"train.from = {path}"
    remedy = "give a run folder, a checkpoint's folder, a policy's export or a LoRA file"
    if not path.exists():
        raise UsageError(f"{setting} does not exist; {remedy}")
    if found := RunFolder(path).checkpoint_folders():
        path = found[-1]
    elif not any((path / name).exists() for name in ("checkpoint.json", EXPORT_MANIFEST)):
        if (path / "model_index.json").exists():
            remedy = "a pipeline goes in pretrained.path"
        raise UsageError(f"{setting} holds no checkpoint and no exported policy; {remedy}")
    stored = StoredModel.at(path)
    changes = changed_settings(stored.config(), config, config.model_keys)
    if changes:
        named = changes.get("recipe") or ", ".join(changes.values())
        raise UsageError(f"the weights of {setting} do not fit this run: {named}; use their settings")
    return stored
