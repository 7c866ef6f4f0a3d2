"""The folder of a run: its lock, its metrics, and which checkpoints it holds."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import locked, remove, write_text
from kinoloom.runtime.terminal import say

from ..checksums import sealed_toml
from ..config import Config
from .metadata import CheckpointMetadata, DamagedCheckpointError
from .verifying import verified

Step = int | Literal["best"] | None
"""Names a checkpoint: by its step, as that with the lowest held-out loss, or with None as the newest."""

_OWN_FILES = (
    "config.toml",
    "metrics.jsonl",
    "eval.json",
    "eval_tables.json",
    "evaluations.jsonl",
    "held_out.json",
    "report.html",
    "samples",
)
_LOCK_WAIT_S = 3.0
"""Long enough for the ranks of a launcher that was just killed to notice."""
_LISTED_STEPS = 10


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
        return sorted(found, key=_step_of)

    def latest(self) -> CheckpointMetadata | None:
        return CheckpointMetadata.read(found[-1]) if (found := self.checkpoint_folders()) else None

    def resumable(self, config: Config) -> CheckpointMetadata | None:
        """The newest sound checkpoint, from which training would go on. Its settings must fit `config`.

        None where the run has no checkpoint. One that has only damaged ones is refused.
        """
        if (source := config.train.source) and (
            source == self.path or source.is_relative_to(self.checkpoints)
        ):
            raise UsageError(
                f"train.from = {source} is this run itself; choose another run.dir for the new run, "
                "or remove train.from to resume"
            )
        faults: list[DamagedCheckpointError] = []
        for path in reversed(self.checkpoint_folders()):
            try:
                checkpoint = verified(CheckpointMetadata.read(path))
            except DamagedCheckpointError as fault:
                faults.append(fault)
                continue
            checkpoint.require_same(config, resuming=True)
            for each in faults:
                say(f"warning: {each.finding}, so the run goes back to step {checkpoint.step}")
            return checkpoint
        if faults:
            raise UsageError(
                f"{faults[0].finding}, and the run has no sound one; restore it, or choose another run.dir"
            )
        return None

    def trained(self, config: Config, step: Step = None, *, verify: bool = True) -> CheckpointMetadata:
        """A checkpoint for the commands that need one. A quick look ahead need not `verify` its tensors."""
        if not (found := {_step_of(path): path for path in self.checkpoint_folders()}):
            raise UsageError(f"{self.path} holds no checkpoint; train first, or name the folder of a run")
        if step == "best" and (step := _best(map(CheckpointMetadata.read, found.values()))) is None:
            raise UsageError(f"no checkpoint of {self.path} has a held-out loss; give --step a number")
        step = max(found) if step is None else step
        others = ", ".join([str(each) for each in found if each != step][-_LISTED_STEPS:])
        if step not in found:
            raise UsageError(
                f"{self.path} has no checkpoint of step {step}; its newest are of steps {others}"
            )
        try:
            checkpoint = CheckpointMetadata.read(found[step])
            checkpoint.require_same(config, resuming=False)
            return verified(checkpoint) if verify else checkpoint
        except DamagedCheckpointError as fault:
            remedy = f"resume the run, or give --step another of: {others}" if others else "or train anew"
            raise UsageError(f"{fault.finding}; restore it, {remedy}") from None

    def trained_or_first(
        self, config: Config, step: Step = None, *, verify: bool = True
    ) -> CheckpointMetadata | None:
        """As `trained`, but None for a pretrained model that has not been trained here yet."""
        from_run = config.train.source and not config.train.lora_file
        untouched = config.is_pretrained and not from_run and not self.checkpoint_folders()
        return None if untouched and not step else self.trained(config, step, verify=verify)

    def prune(self, keep: int) -> None:
        """Delete all but the `keep` newest checkpoints, the best, and those that a run finished with.

        One that cannot be read may be any of these, and stays.
        """
        if not keep:
            return
        readable = []
        for path in self.checkpoint_folders():
            with suppress(UsageError, OSError):
                readable.append(CheckpointMetadata.read(path))
        best = _best(readable)
        for each in readable[:-keep]:
            if each.step != best and not each.is_finished():  # Renamed first, so a kill leaves no half of it.
                remove(each.path.rename(each.path.with_name(f".{each.path.name}.old")))

    def start(self, config: Config, step: int) -> None:
        """Record the config, and clear the way for the steps after `step`, which may have been taken before.

        Their metrics are forgotten. Their checkpoints, which `resumable` found damaged, are set aside.
        """
        for path in self.checkpoint_folders():
            if _step_of(path) > step:
                names = (path.with_name(f"damaged-{number}-{path.name}") for number in itertools.count(1))
                aside = path.rename(next(name for name in names if not name.exists()))
                say(f"kept the damaged checkpoint as {aside}")
        kept = [row for row in self.metrics() if row["step"] <= step]
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in kept))
        write_text(self.path / "config.toml", sealed_toml(config.to_toml()))

    def list_held_out(self, episodes: list[dict[str, Any]] | None) -> None:
        if episodes is not None:
            rows = ",".join(f"\n {json.dumps(each)}" for each in episodes)
            write_text(self.path / "held_out.json", f"[{rows}\n]\n")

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
        return [row for row in rows if isinstance(row, dict) and type(row.get("step")) is int]


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _best(checkpoints: Iterable[CheckpointMetadata]) -> int | None:
    """The step with the lowest held-out loss; of equal ones, the latest."""
    losses = {each.step: each.held_out_loss for each in checkpoints if each.held_out_loss is not None}
    return min(reversed(losses), key=losses.__getitem__, default=None)
