"""The config of a run that is named by its folder."""

from collections.abc import Sequence
from pathlib import Path

import tomli_w

from kinoloom.runtime.errors import UsageError

from ..config import Config, load_config
from .run_folder import RunFolder


def run_config(path: Path, overrides: Sequence[str]) -> Config:
    require_run_folder(path)
    here = "run." + tomli_w.dumps({"dir": str(path)})  # The folder may have been moved.
    return load_config(path / "config.toml", [here, *overrides])


def require_run_folder(path: Path) -> None:
    if not path.exists():
        raise UsageError(f"{path} does not exist; give the run.dir of a run")
    if not (path / "config.toml").is_file():
        if stored := RunFolder(path).checkpoint_folders():
            raise UsageError(f"{path} has lost its config.toml; copy {stored[-1] / 'config.toml'} into it")
        raise UsageError(f"{path} is not a run folder, as it has no config.toml; give the run.dir of a run")
