"""What a checkpoint holds besides its tensors: its step, its config and its assets."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kinoloom.runtime.errors import UsageError

from ..assets import Assets, read_assets
from ..config import Config, load_config
from ..errors import require_version

CHECKPOINT_VERSION = 2
"""Version 2 has other names for some parameters; see `Config.parameters_of_version_1`."""

_STREAM_KEYS = ("run.seed", "data", "optim.kind")
_FREE_KEYS = re.compile(r"data\.(path|root|mix\..*\.path|allow_outside|skip_bad|workers|statistics)")
"""The keys of `data` that a resumed run may change. A dataset is known by its contents, so it may move."""


@dataclass(frozen=True)
class CheckpointMetadata:
    """Where a checkpoint is, and what its `checkpoint.json` says."""

    path: Path
    step: int
    position: int
    """How many samples of the stream were used."""
    digests: dict[str, str]
    """The SHA-256 of each asset."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many samples were replaced so far, by episode and cause."""
    version: int = CHECKPOINT_VERSION

    @classmethod
    def read(cls, path: Path) -> "CheckpointMetadata":
        try:
            state = json.loads((path / "checkpoint.json").read_bytes())
            require_version(path, state["version"], CHECKPOINT_VERSION)
            skipped = {cause: int(count) for cause, count in dict(state.get("skipped", {})).items()}
            return cls(
                path,
                int(state["step"]),
                int(state["position"]),
                dict(state["assets"]),
                skipped,
                state["version"],
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise damaged(path, f"checkpoint.json: {error}") from None

    def write(self, config: Config, assets: Assets) -> None:
        state = {
            "version": self.version,
            "step": self.step,
            "position": self.position,
            "assets": self.digests,
            "skipped": self.skipped,
        }
        files = {f"assets/{name}": content for name, content in assets.items()}
        files |= {"config.toml": config.to_toml().encode(), "checkpoint.json": json.dumps(state).encode()}
        (self.path / "assets").mkdir()
        for name, content in files.items():
            with (self.path / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

    def assets(self) -> Assets:
        try:
            return read_assets(self.path, self.digests)
        except ValueError as error:
            raise damaged(self.path, str(error)) from None

    def config(self) -> Config:
        return load_config(self.path / "config.toml")

    def changes(self, config: Config) -> dict[str, str]:
        """A description of each setting that differs from the checkpoint's."""
        return changed_settings(self.config(), config)

    def require_same(self, config: Config, *, resuming: bool) -> None:
        """Refuse settings that the weights, or for resuming the stream of samples, do not fit."""
        then, fixed = self.config(), [*config.model_keys, *(_STREAM_KEYS if resuming else ())]
        began_from = then.train.source
        if resuming and config.train.source and (began_from is None or began_from.exists()):  # It may move.
            fixed.append("train.from")
        changed = changed_settings(then, config, fixed)
        changes = [change for key, change in changed.items() if not _FREE_KEYS.fullmatch(key)]
        if changes:
            remedy = f"use --config {self.path.parents[1] / 'config.toml'}"
            remedy += ", or choose another run.dir for a new run" if resuming else ""
            raise UsageError(
                f"{config.run.dir} holds a run with other settings: {', '.join(changes)}; "
                f"restore them, or {remedy}"
            )


def changed_settings(before: Config, after: Config, among: Sequence[str] | None = None) -> dict[str, str]:
    """A description of each setting that differs, by key. `among` names the keys and sections to look at."""
    then, now = before.flat(), after.flat()
    return {
        key: f"{key} was {_show(then.get(key))} and is now {_show(now.get(key))}"
        for key in now | then
        if then.get(key) != now.get(key) and (among is None or is_within(key, among))
    }


def is_within(name: str, parts: Sequence[str]) -> bool:
    """Whether a dotted name is one of `parts`, or lies within one."""
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def damaged(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"the checkpoint {path} is damaged ({cause}); restore it, or delete it to use the one before"
    )


def _show(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
