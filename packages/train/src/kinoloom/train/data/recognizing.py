"""Finds the episodes that a run began with in the files as they are now, and tells repairs from changes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kinoloom.data_io.identity import marks_of
from kinoloom.data_io.sampling import History
from kinoloom.runtime.errors import UsageError

from ..config import Config
from .contents import PART, PICTURES, Contents, differences, is_mended
from .damage import OR_SKIP, blamed, fault_of
from .members import SplitDataset

_STORED_SIDES = {"held_out": "held-out", "unused": "unused"}


@dataclass(frozen=True)
class Recognized:
    source: SplitDataset
    """With the run's own episodes on their sides, in the order that they had."""
    stored: dict[str, Any]
    """What the run stores of it from now on, with the repaired episodes as they are."""
    changed: list[str]
    """A sentence about each episode that holds something else."""
    added: list[str]
    is_scored: bool
    """Whether any of the run's held-out episodes is there to be read."""

    def require_same(self, config: Config, *, resuming: bool) -> None:
        run = config.run.dir
        fault = f"{self.source.view.path} does not hold the episodes that the run in {run} began with"
        going_on = f"set train.from = {run} and another run.dir"
        if self.changed:
            more = f" ({len(self.changed):,} episodes have changed)" if self.changed[1:] else ""
            remedy = going_on if resuming else "move it, and give the new place as data.path"
            raise UsageError(
                f"{fault}: {self.changed[0]}{more}; restore them, or to use the data as it is, {remedy}"
            )
        if resuming and self.added:
            raise UsageError(
                f"{fault}: it has {len(self.added):,} more, such as {self.added[0]}; to go on from its "
                f"weights, with the old episodes on their old sides, {going_on}"
            )
        for absent in () if config.data.skip_bad else filter(None, self.source.absent.values()):
            raise UsageError(f"{absent[0]}; restore it {OR_SKIP}")


def recognize(
    source: SplitDataset,
    now: Contents,
    stored: Mapping[str, Any],
    history: History,
    skipped: Collection[str],
    *,
    resuming: bool,
    acting: bool,
) -> Recognized:
    """An evaluation minds only the held-out episodes. `skipped` has the causes of the bad samples so far."""
    then = Contents.read(stored)
    found = then.find_in(now)
    sides = np.full(len(found), "training")
    sides[stored["held_out"]], sides[stored["unused"]] = "held-out", "unused"
    if not resuming:
        then.table[:, PART] = now.table[found, PART]
    minded = (found >= 0) & (resuming | (sides == "held-out"))
    culprits = {name or number for number, name, _ in map(blamed, skipped)}
    changed: list[str] = []
    repaired = []
    for index in np.flatnonzero(minded & (then.table != now.table[found]).any(1)).tolist():
        before, after = then.table[index], now.table[number := int(found[index])]
        said = differences(before, after)
        if before[PART] == after[PART]:  # No damage moves an episode to another split.
            is_repair = (then.names[index] or index) in culprits or is_mended(before, after)
            if sides[index] == "unused" or not (said or is_repair):
                continue
            # One that is damaged now counts against data.skip_bad, or stops the run, when it is read.
            if (is_repair or not changed) and fault_of(source, number, numbers=acting):
                continue
            if is_repair:
                repaired.append(index)
                continue
        changed.append(f"{now.label(number)} has {' and '.join(said)}")

    for index, marks in zip(
        repaired, marks_of(source.view)[found[repaired]] if repaired else (), strict=True
    ):
        then.table[index] = now.table[found[index]]
        # Only now can it turn out to be a copy of one on the other side.
        if np.isin(marks, history.trained if sides[index] == "held-out" else history.held_out).any():
            sides[index] = "unused"
    if repaired:
        lists = {key: np.flatnonzero(sides == side).tolist() for key, side in _STORED_SIDES.items()}
        stored = {**stored, **lists, **then.stored()}

    training, held_out = (found[(sides == side) & (found >= 0)].tolist() for side in ("training", "held-out"))
    absent = {
        side: [
            f"the run's {then.label(index)} is no longer in {source.view.path}"
            for index in np.flatnonzero((sides == side) & (found < 0)).tolist()
        ]
        for side in ("training", "held-out")[not resuming :]
    }
    is_new = np.zeros(len(now.table), bool)
    is_new[source.training], is_new[source.held_out], is_new[found[found >= 0]] = True, True, False
    # An evaluation needs no training episode, but a recipe always has some samples.
    training = training if resuming else training or held_out
    return Recognized(
        replace(source, training=training, held_out=held_out, absent=absent),
        dict(stored),
        changed,
        [now.label(index) for index in np.flatnonzero(is_new).tolist()],
        bool(now.table[held_out, PICTURES].any()),
    )
