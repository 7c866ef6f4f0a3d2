"""A policy in one folder: `policy.json`, `config.toml`, `weights.safetensors` and `assets/`."""

import json
from pathlib import Path

from torch import Tensor

from kinoloom.models.pretrained import write_tensors
from kinoloom.runtime.files import atomic_output

from ..assets import Assets, digests_of
from ..checkpoint.stored import EXPORT_MANIFEST, EXPORT_VERSION, EXPORT_WEIGHTS
from ..checksums import checksums_of, sealed, sealed_toml
from ..config import Config


def write_policy(out: Path, config: Config, assets: Assets, weights: dict[str, Tensor]) -> None:
    """The stored config names no cache, as that of this machine may be out of reach on the robot's."""
    with atomic_output(out) as partial:
        (partial / "assets").mkdir(parents=True)
        for name, content in assets.items():
            (partial / "assets" / name).write_bytes(content)
        write_tensors(partial / EXPORT_WEIGHTS, weights)
        manifest = {
            "version": EXPORT_VERSION,
            "assets": digests_of(assets),
            "files": checksums_of(partial, {}),
        }
        (partial / EXPORT_MANIFEST).write_text(json.dumps(sealed(manifest), indent=1))
        # It holds its own checksum, so that its owner can change it.
        (partial / "config.toml").write_text(sealed_toml(config.to_toml(without="cache")), encoding="utf-8")
