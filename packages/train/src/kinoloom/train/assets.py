"""The `assets/` folder of a checkpoint or an exported policy."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

Assets = dict[str, bytes]
"""Small files by name, such as a fitted codec, that travel with every checkpoint."""


def digests_of(assets: Assets) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in assets.items()}


def read_assets(folder: Path, digests: Mapping[str, str]) -> Assets:
    """The assets that `digests` names. One that is missing or changed raises `ValueError`."""
    assets = {path.name: path.read_bytes() for path in folder.glob("assets/*") if path.name in digests}
    if faulty := digests.items() - digests_of(assets).items():
        raise ValueError(f"assets/{min(faulty)[0]} is missing or changed")
    return assets
