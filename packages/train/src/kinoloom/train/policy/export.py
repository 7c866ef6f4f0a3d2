"""A policy in one folder: `policy.json`, `config.toml`, `weights.safetensors` and `assets/`."""

import json
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from kinoloom.models.pretrained import write_tensors
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_write

from ..assets import Assets, digests_of, read_assets
from ..checkpoint.weights import renamed
from ..config import Config
from ..errors import require_version

FORMAT_VERSION = 2
"""Version 2 has other names for some parameters; see `Config.parameters_of_version_1`."""
MANIFEST = "policy.json"
_WEIGHTS = "weights.safetensors"


def write_policy(out: Path, config: Config, assets: Assets, weights: dict[str, Tensor]) -> None:
    """The stored config names no cache, as that of this machine may be out of reach on the robot's."""
    digests = digests_of(assets)
    with atomic_write(out) as partial:
        (partial / "assets").mkdir(parents=True)
        for name, content in assets.items():
            (partial / "assets" / name).write_bytes(content)
        (partial / "config.toml").write_text(config.to_toml(without="cache"), encoding="utf-8")
        (partial / MANIFEST).write_text(json.dumps({"version": FORMAT_VERSION, "assets": digests}, indent=1))
        write_tensors(partial / _WEIGHTS, weights)


def read_policy(path: Path, config: Config) -> tuple[Assets, dict[str, Tensor]]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        require_version(path, manifest["version"], FORMAT_VERSION)
        parts = config.parameters_of_version_1 if manifest["version"] == 1 else {}
        weights = {
            renamed(name, parts): each for name, each in safetensors.torch.load_file(path / _WEIGHTS).items()
        }
        return read_assets(path, manifest["assets"]), weights
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise UsageError(f"the policy {path} is damaged ({error}); copy or export it again") from None
