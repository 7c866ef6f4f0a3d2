"""Finds the episodes that a run began with in the files as they are now, and tells repairs from changes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kinoloom.data_io.identity import marks_of
from kinoloom.data_io.sampling import History

from .contents import PICTURES, RATE, STATE, Contents, differences, instruction_digest
from .damage import blamed, fault_of
from .members import SplitDataset


@dataclass(frozen=True)
class Recognized:
    source: SplitDataset
    """With the run's own episodes on their sides, in the order that they had."""
    stored: dict[str, Any]
    """What the run stores of it from now on, with the repaired episodes as they are."""
    changed: dict[str, list[str]]
    """By side, a sentence about each episode that holds something else."""
    added: list[str]
    intact: int
    """How many held-out episodes are as they were."""


def recognize(
    source: SplitDataset,
    now: Contents,
    stored: Mapping[str, Any],
    history: History,
    skipped: Collection[str],
    *,
    skips: bool,
    acting: bool,
) -> Recognized:
    """`skipped` holds the causes that the run has met. A run that `skips` lives with new damage."""
    then = Contents.read(stored)
    found = then.find_in(now)
    sides = np.full(len(found), "training")
    sides[stored["held_out"]], sides[stored["unused"]] = "held-out", "unused"
    culprits = {name or number for number, name, _ in map(blamed, skipped)}
    instructions = dict(stored["instructions"])
    reworded = {
        index
        for index, digest in zip(map(int, instructions), instructions.values(), strict=True)
        if found[index] >= 0 and instruction_digest(source.view, found[index]) not in (0, digest)
    }
    differing = (found >= 0) & (then.table != now.table[found]).any(1)
    changed: dict[str, list[str]] = {"training": [], "held-out": [], "unused": []}
    repaired = []
    for index in sorted({*np.flatnonzero(differing).tolist(), *reworded}):
        number, side = int(found[index]), str(sides[index])
        before, after = then.table[index], now.table[number]
        said = differences(before, after) + ["another instruction"] * (index in reworded)
        if before[-1] == after[-1]:  # No damage moves an episode to another split.
            if side == "unused" or (said and skips and fault_of(source, number, numbers=acting)):
                continue
            was_read, is_read = (np.count_nonzero(row[STATE:RATE]) for row in (before, after))
            if said and (then.names[index] or index) in culprits:
                repaired.append(index)
                continue
            if not said and is_read > was_read and not fault_of(source, number, numbers=False):
                repaired.append(index)
                continue
        if said:
            changed[side].append(f"{now.label(number)} has {' and '.join(said)}")

    marks = marks_of(source.view)[found[repaired]] if repaired else ()
    for index, own in zip(repaired, marks, strict=True):
        then.table[index] = now.table[found[index]]
        instructions.pop(str(index), None)
        # Only now can it turn out to be a copy of one on the other side.
        if np.isin(own, history.trained if sides[index] == "held-out" else history.held_out).any():
            sides[index] = "unused"

    present, absent = {}, {}
    for side in ("training", "held-out"):
        present[side] = found[(sides == side) & (found >= 0)].tolist()
        lost = np.flatnonzero((sides == side) & (found < 0)).tolist()
        absent[side] = [f"the run's {then.label(index)} is no longer in {source.view.path}" for index in lost]
    is_new = np.zeros(len(now.table), bool)
    is_new[source.training], is_new[source.held_out], is_new[found[found >= 0]] = True, True, False
    is_intact = (sides == "held-out") & (found >= 0) & ~differing & (then.table[:, PICTURES] != 0)
    decided = {
        name: np.flatnonzero(sides == name.replace("_", "-")).tolist() for name in ("held_out", "unused")
    }
    return Recognized(
        replace(source, training=present["training"], held_out=present["held-out"], absent=absent),
        {**stored, **decided, **then.stored(), "instructions": instructions} if repaired else dict(stored),
        changed,
        [now.label(index) for index in np.flatnonzero(is_new).tolist()],
        int(is_intact.sum()),
    )
