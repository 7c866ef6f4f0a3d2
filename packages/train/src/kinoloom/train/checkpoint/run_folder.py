"""The folder of a run: its lock, its metrics, and which checkpoints it holds."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import locked, remove, write_text

from ..config import Config
from .metadata import CheckpointMetadata

_OWN_FILES = ("config.toml", "metrics.jsonl", "eval.json", "eval_tables.json", "report.html", "samples")
_LOCK_WAIT_S = 3.0
"""Long enough for the ranks of a launcher that was just killed to notice."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._metrics = path / "metrics.jsonl"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, and clear away what a killed one was writing."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"run.dir = {self.path} is a file; choose a folder")
        if not self.checkpoint_folders():
            for name in _OWN_FILES:
                if (self.path / name).exists() and not (self.path / ".lock").exists():
                    raise UsageError(
                        f"{self.path} is no run folder, and a run would replace its {name}; "
                        "choose another run.dir"
                    )
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".lock", wait_s=_LOCK_WAIT_S))
            except TimeoutError:
                raise UsageError(
                    f"another run is using {self.path}; stop it, or choose another run.dir"
                ) from None
            self.checkpoints.mkdir(exist_ok=True)
            for leftover in (*self.checkpoints.glob(".step-*"), *self.path.glob(".*.partial-*")):
                remove(leftover)
            yield

    def tidy(self) -> None:
        """Clear away what a run that has just ended was writing."""
        if (self.path / ".lock").exists():
            with suppress(UsageError, OSError), self.claimed():
                pass

    def checkpoint_folders(self) -> list[Path]:
        """The complete checkpoints, oldest first."""
        found = [path for path in self.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def latest(self) -> CheckpointMetadata | None:
        return CheckpointMetadata.read(found[-1]) if (found := self.checkpoint_folders()) else None

    def resumable(self, config: Config) -> CheckpointMetadata | None:
        """The checkpoint that training would go on from, if there is one. Its settings must fit `config`."""
        if (source := config.train.source) and (
            source == self.path or source.is_relative_to(self.checkpoints)
        ):
            raise UsageError(
                f"train.from = {source} is this run itself; choose another run.dir for the new run, "
                "or remove train.from to resume"
            )
        if (latest := self.latest()) is not None:
            latest.require_same(config, resuming=True)
        return latest

    def trained(self, config: Config) -> CheckpointMetadata:
        """The newest checkpoint, for commands that need one."""
        if (latest := self.latest()) is None:
            raise UsageError(f"{self.path} holds no checkpoint; train first, or name the folder of a run")
        latest.require_same(config, resuming=False)
        return latest

    def newest_or_first(self, config: Config) -> CheckpointMetadata | None:
        """The newest checkpoint, or None for a pretrained model that has not been trained here yet."""
        untouched = config.is_pretrained and not config.train.source and not self.checkpoint_folders()
        return None if untouched else self.trained(config)

    def keep_newest(self, count: int) -> None:
        """Delete the older checkpoints, each after a rename, so that a kill leaves no half of one."""
        for path in self.checkpoint_folders()[:-count]:  # With a count of 0, all are kept.
            remove(path.rename(path.with_name(f".{path.name}.old")))

    def start(self, config: Config, step: int) -> None:
        """Record the config, and forget the metrics of the steps that will be taken again."""
        kept = [row for row in self.metrics() if row["step"] <= step]
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in kept))
        write_text(self.path / "config.toml", config.to_toml())

    def log(self, row: dict[str, float], *, sync: bool) -> None:
        row = {key: value for key, value in row.items() if math.isfinite(value)}  # JSON has no NaN.
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            error.filename = str(self._metrics)
            raise

    def metrics(self) -> list[dict[str, Any]]:
        if not self._metrics.exists():
            return []
        rows = []
        for line in self._metrics.read_bytes().splitlines():
            with suppress(ValueError):  # A kill can cut the last line short.
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]
