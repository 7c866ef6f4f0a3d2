"""Finds where a camera is black or frozen."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..measuring.pictures import Measures
from .movement import Movement

_BLACK = 24
"""Nothing in a black picture is brighter. Video's own black is 16, where its range is misread."""
_FINE, _COARSE = (4, 0.1), (12, 0.02)
"""How far a codec may move one value of a repeated picture, and how little it changes at many steps."""
_REPEATS = 0.4
"""The share of such steps. Every second one may be a keyframe."""
_SHORTEST_SHARE, _STILL_CLIP, _WHOLE = 0.25, 0.8, 0.9
"""Shares of an episode."""
_FEWEST_STEPS = 4


@dataclass(frozen=True, slots=True)
class Outage:
    """The steps at which a camera shows nothing new."""

    kind: str
    """"black" or "frozen"."""
    start: int
    stop: int
    length: int
    """Of the episode."""

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start >= _WHOLE * self.length

    def __str__(self) -> str:
        if self.stop < self.length:
            return f"{self.kind} at steps {self.start}-{self.stop - 1}"
        return f"{self.kind} from step {self.start}" if self.start else f"{self.kind} throughout"


def lit_from(measures: Measures) -> int:
    """The first step that is not black, as a camera may be while it starts up."""
    return int(measures.steps[(measures.peak > _BLACK).argmax()])


def still_steps(measures: Measures) -> NDArray[np.bool_]:
    return measures.shift <= _FINE[0]


def find_outage(measures: Measures, length: int, second: float, movement: Movement | None) -> Outage | None:
    """The longest. A still picture counts only while the robot travels or, with none, for most of a clip."""
    steps, shortest = measures.steps, min(max(second, _FEWEST_STEPS), np.ceil(_SHORTEST_SHARE * length))
    for first, last in _runs(measures.peak <= _BLACK):
        start, stop = int(steps[first]), int(steps[last]) + 1
        if stop - start >= (shortest if start else _SHORTEST_SHARE * length):
            return Outage("black", start, stop, length)
    frozen = []
    for shift, change in (_FINE, _COARSE):
        for first, last in _runs(measures.shift <= shift):
            start, stop = int(steps[measures.earlier[first]]), int(steps[last]) + 1
            if (
                stop - start >= max(shortest, _FEWEST_STEPS)
                and np.quantile(measures.change[max(first, 1) : last + 1], _REPEATS) <= change
                and (movement.travels(start, stop) if movement else stop - start >= _STILL_CLIP * length)
            ):
                frozen.append(Outage("frozen", start, stop, length))
    return max(frozen, key=lambda outage: outage.stop - outage.start, default=None)


def _runs(flags: NDArray[np.bool_]) -> list[list[int]]:
    """The first and the last place of each run of true flags, the longest first."""
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2) - (0, 1)
    ordered: list[list[int]] = runs[np.argsort(runs[:, 0] - runs[:, 1], kind="stable")].tolist()
    return ordered
