"""Finds where one shot ends and the next begins. Dissolves are not found."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..episode import Episode
from .pictures import Measures, measure

_LEAST_CHANGE, _CONTRAST = 8.0, 3.0
"""A cut changes the picture by this many levels, and this many times as much as the steps around it do."""
_GREAT_CHANGE, _LEAST_CONTRAST = 30.0, 2.0
"""Amid fast motion even another picture differs little more, so a great change needs less contrast."""
_AROUND = 4
_GROWTH = 0.7
"""A picture's change grows as this power of the time that passes."""


def find_cuts(episode: Episode, camera: str, measures: Measures) -> list[int]:
    """The first step of each shot but the first. Steps that were skipped are read only beside a suspect."""
    steps, change = measures.steps, measures.change
    if len(steps) < 3:
        return []
    usual = _usual(change / np.diff(steps, prepend=steps[0] - 1) ** _GROWTH)
    suspects = np.flatnonzero(change >= np.maximum(_LEAST_CHANGE, _LEAST_CONTRAST * usual))
    # After a flash the earlier picture comes back, and neither of its two changes is a cut.
    is_flash = np.zeros(len(steps), bool)
    for place in suspects[measures.drift[suspects] < change[suspects] / 2]:
        is_flash[measures.earlier[place] + 1 : place + 1] = True
    cuts = []
    for place in suspects[~is_flash[suspects]]:
        step, largest = steps[place], change[place]
        if step - steps[place - 1] > 1:
            closer = measure(episode, camera, np.arange(steps[place - 1], step + 1))
            step, largest = closer.steps[closer.change.argmax()], closer.change.max()
        contrast = _CONTRAST if largest < _GREAT_CHANGE else _LEAST_CONTRAST
        if largest >= max(_LEAST_CHANGE, contrast * usual[place]):
            cuts.append(int(step))
    return cuts


def _usual(change: NDArray[np.float64]) -> NDArray[np.float64]:
    """The second largest change around each step. The largest may be a cut, and most may be repeats."""
    windows = sliding_window_view(np.pad(change, _AROUND), 2 * _AROUND + 1)
    usual: NDArray[np.float64] = np.sort(np.delete(windows, _AROUND, 1))[:, -2]
    return usual
