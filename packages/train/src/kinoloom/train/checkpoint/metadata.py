"""What a checkpoint holds besides its tensors: its step, its config, its assets and its checksums."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kinoloom.runtime.errors import UsageError

from ..assets import Assets, read_assets
from ..checksums import Checksums, checksums_of, read_manifest, sealed, verify_files
from ..config import Config, load_config

CHECKPOINT_VERSION = 2
"""Version 2 has checksums, and other names for some parameters; see `Config.parameters_of_version_1`."""

BOOKKEEPING = ("run.dir", "log", "checkpoint", "cache.dir", "cache.latents_dir", "train.max_minutes")
"""The keys and sections that say where and when things are written, and change no result."""

_STREAM_KEYS = ("run.seed", "data", "optim.kind")
_FREE_KEYS = re.compile(r"data\.(path|root|mix\..*\.path|allow_outside|skip_bad|workers|statistics)")
"""The keys of `data` that a resumed run may change. A dataset is known by its contents, so it may move."""


class DamagedCheckpointError(UsageError):
    """A checkpoint has a file that is missing or changed."""

    @property
    def finding(self) -> str:
        """The message without its remedy."""
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.finding}; restore it, or use another"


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
    held_out_loss: float | None = None
    """That of this step, if it was measured."""
    history: Sequence[str] = ()
    """Each setting that a resume has changed so far, with its step, in words."""
    files: Checksums = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "CheckpointMetadata":
        """Read `checkpoint.json` and check the config. `verify` checks the large files too."""
        with as_damage(path):
            state = read_manifest(path / "checkpoint.json", CHECKPOINT_VERSION)
            verify_files(path, {name: each for name, each in state["files"].items() if name == "config.toml"})
            skipped = {cause: int(count) for cause, count in dict(state.get("skipped", {})).items()}
            return cls(
                path,
                int(state["step"]),
                int(state["position"]),
                dict(state["assets"]),
                skipped,
                state["version"],
                state.get("held_out_loss"),
                state.get("history", ()),
                state["files"],
            )

    def write(self, config: Config, assets: Assets, known: Mapping[Path, str]) -> None:
        """Write all but the tensors, whose files are there already and have the `known` checksums."""
        (self.path / "assets").mkdir()
        for name, content in assets.items():
            _write_through(self.path / "assets" / name, content)
        _write_through(self.path / "config.toml", config.to_toml().encode())
        state = {
            "version": self.version,
            "step": self.step,
            "position": self.position,
            "assets": self.digests,
            "skipped": self.skipped,
            "held_out_loss": self.held_out_loss,
            "history": self.history,
            "files": checksums_of(self.path, known),
        }
        _write_through(self.path / "checkpoint.json", json.dumps(sealed(state)).encode())

    def assets(self) -> Assets:
        with as_damage(self.path):
            return read_assets(self.path, self.digests)

    def config(self) -> Config:
        return load_config(self.path / "config.toml")

    def is_finished(self) -> bool:
        """Whether it is of the last step that the run had then, or may be, for all that can be read."""
        try:
            return self.step >= self.config().train.steps
        except UsageError:
            return True

    def history_with(self, config: Config) -> list[str]:
        """The `history` of a run that goes on from here with `config`."""
        changed = [change for key, change in self.changes(config).items() if not is_within(key, BOOKKEEPING)]
        return [*self.history, *(f"after step {self.step}, {change}" for change in changed)]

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
        if not resuming:
            config.require_trained_as(then)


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
    return DamagedCheckpointError(f"the checkpoint {path} is damaged ({cause})")


@contextmanager
def as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise damaged(path, f"checkpoint.json: {error}") from None
    except ValueError as error:
        raise damaged(path, str(error)) from None


def _write_through(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _show(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
