"""How the robot moves in one episode, in units of how it moves in the dataset."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..errors import DatasetError

Values = NDArray[np.float64]

_AT_REST, _UNMOVED, _TRAVELLED = 0.02, 0.05, 0.25
"""Shares of a number's usual range."""
_NOISE, _MOST_NOISE = 4, 0.05
"""Noise is this many times a number's jitter, but at most this share of the largest range in its column."""
_SPIKE_RANGES, _SPIKE_JOLTS, _SPIKE_EDGES, _LEAP_RANGES = 0.5, 8, 1.5, 20
_DOUBT_AT_ENDS = 4
"""Nothing shows that a number which moves in the last steps would have come back."""
_LIVE = 1e-3
"""A number moves if its range is this share of the largest in its column."""
_PAUSE_PACES = 5
_TURNS = (2 * np.pi, 360.0)


@dataclass(frozen=True)
class Scale:
    """What is usual for each number of the state and the action, side by side."""

    columns: tuple[str, ...]
    widths: tuple[int, ...]
    is_state: NDArray[np.bool_]
    range: Values
    """How far it moves in an episode. Three quarters of the episodes have no more."""
    jolt: Values
    """Likewise its largest departure from the steps around."""
    edge: Values
    """The largest step, in any episode, after which it stays: a gripper's, say."""

    @classmethod
    def of(cls, dataset: Dataset, episodes: Iterable[int]) -> Self | None:
        """Judged from those episodes. None if they have no numbers that can be read."""
        columns, seen = tuple(dict.fromkeys((*dataset.state_columns, *dataset.action_columns))), []
        for index in episodes if columns else ():
            with suppress(DatasetError):
                widths, values = _read(dataset[index], columns)
                smooth = _smoothed(values)
                edge = abs(np.diff(smooth, axis=0)).max(0, initial=0)
                seen.append((widths, np.ptp(smooth, axis=0), abs(values - smooth).max(0), edge))
        if not seen:
            return None
        widths = Counter(each[0] for each in seen).most_common(1)[0][0]
        ranges, jolts, edges = np.array([each[1:] for each in seen if each[0] == widths]).swapaxes(0, 1)
        is_state = np.repeat([name in dataset.state_columns for name in columns], widths)
        usual = np.quantile(ranges, 0.75, 0, method="higher"), np.quantile(jolts, 0.75, 0, method="lower")
        return cls(columns, widths, is_state, *usual, edges.max(0))

    def in_column(self, values: Values, quantile: float) -> Values:
        """For each number, a quantile of the values of those in its column that move."""
        bounds, found = np.cumsum(self.widths)[:-1], []
        for own, ranges in zip(np.split(values, bounds), np.split(self.range, bounds), strict=True):
            found.append(np.quantile(own[ranges >= _LIVE * ranges.max()], quantile) if own.size else 0)
        return np.repeat(found, self.widths)

    def name(self, number: int, dataset: Dataset) -> str:
        place = int(np.cumsum(self.widths).searchsorted(number, "right"))
        column, own = self.columns[place], number - sum(self.widths[:place])
        labels = dataset.labels.get(column, ())
        return f"{column}[{own}]" + (f" ({labels[own]})" if len(labels) == self.widths[place] else "")


class Movement:
    """Raises `DatasetError` for an episode whose numbers are unfit to be judged."""

    def __init__(self, episode: Episode, scale: Scale) -> None:
        widths, self._values = _read(episode, scale.columns)
        if widths != scale.widths:
            raise DatasetError(f"its columns have {list(widths)} numbers, and others {list(scale.widths)}")
        self._scale, self._smooth, self._dataset = scale, _smoothed(self._values), episode.dataset
        self._jolts = abs(self._values - self._smooth)
        jitter = np.sort(self._jolts, 0)[-3:][0]
        noise = np.minimum(_NOISE * jitter, _MOST_NOISE * scale.in_column(scale.range, 1))
        self._slack = np.maximum(_AT_REST * scale.range, noise)
        self.has_state = bool(scale.range[scale.is_state].any())
        """Without one, an action that stays the same may be a steady speed."""

    def standstill(self) -> str | None:
        """Why the robot seems not to move at all, if it does."""
        scale = self._scale
        moves = np.ptp(self._smooth, axis=0) > np.maximum(self._slack, _UNMOVED * scale.range)
        if not moves.any():
            return "the robot never moves"
        commanded = moves[~scale.is_state & (scale.range > 0)]
        if self.has_state and not moves[scale.is_state].any() and 2 * commanded.sum() > len(commanded):
            return "the robot never moves, though its actions do"
        return None

    def pauses(self) -> tuple[int, int]:
        """For how many steps the robot rests at the start and at the end. A slow motion is no rest."""
        smooth, slack = self._smooth, np.maximum(self._slack, np.finfo(np.float32).tiny)
        way = np.minimum(abs(np.diff(smooth, axis=0)) / slack, 1).max(1).sum()
        rests = [int((abs(run - run[0]) > slack).any(1).argmax()) for run in (smooth, smooth[::-1])]
        pace = (len(smooth) - sum(rests)) / max(way, 1)
        first, last = (rest if rest >= _PAUSE_PACES * pace else 0 for rest in rests)
        return first, last

    def travels(self, start: int, stop: int) -> bool:
        """Whether two of the robot's main joints go far between those steps."""
        scale = self._scale
        main = (scale.range > 0) & (2 * scale.range >= scale.in_column(scale.range, 0.75))
        main &= scale.is_state == self.has_state
        far = np.ptp(self._smooth[start:stop], axis=0) > np.maximum(_TRAVELLED * scale.range, self._slack)
        return bool(np.count_nonzero(far & main) >= np.clip(np.count_nonzero(main) - 1, 1, 2))

    def spike(self) -> str | None:
        """Where a number leaves its path for a step or two, or leaps further than anything moves."""
        scale, values = self._scale, self._values
        if not scale.range.any():
            return None
        ranges, jolts = (np.maximum(it, scale.in_column(it, 0.5)) for it in (scale.range, scale.jolt))
        limit = np.max([_SPIKE_RANGES * ranges, _SPIKE_JOLTS * jolts, _SPIKE_EDGES * scale.edge], 0)
        from_ends = np.minimum(np.arange(len(values)), np.arange(len(values))[::-1])
        limit = limit * np.where(from_ends < 2, _DOUBT_AT_ENDS, 1)[:, None]
        # Of a number that seldom moves, such as a second gripper, nobody knows how far it may go at once.
        leap = _LEAP_RANGES * ranges * (scale.range >= _LIVE * scale.in_column(scale.range, 1))
        before = np.concatenate([values[:1], values[:-1]])
        for around, most in ((self._smooth, limit), (before, leap)):
            steps, numbers = np.nonzero((abs(values - around) > most) & (most > 0))
            odd, usual = values[steps, numbers], around[steps, numbers]
            if (found := np.flatnonzero(~_means_the_same(odd, usual))).size:
                at = found[abs(odd - usual)[found].argmax()]
                name = scale.name(int(numbers[at]), self._dataset)
                return f"{name} jumps from {usual[at]:.4g} to {odd[at]:.4g} at step {steps[at]}"
        return None


def _means_the_same(one: Values, other: Values) -> NDArray[np.bool_]:
    """Whether a jump is that of a switch, of a quaternion's sign, or of an angle that wraps around."""
    harmless = np.isin(one, (-1, 0, 1)) & np.isin(other, (-1, 0, 1))
    harmless |= (abs(one) <= 1) & (abs(one + other) <= 0.1 * abs(one))
    for turn in _TURNS:
        harmless |= (abs(abs(one - other) / turn - 1) <= 0.05) & (np.maximum(abs(one), abs(other)) <= turn)
    return np.asarray(harmless)


def _read(episode: Episode, columns: tuple[str, ...]) -> tuple[tuple[int, ...], Values]:
    """The columns' widths, and their values side by side. Filler gives way to the nearest real action."""
    dataset, length, parts = episode.dataset, len(episode), []
    filler = dataset.fact("filler").value
    first, last = sum(step >= 0 for step in filler), length - 1 - sum(step < 0 for step in filler)
    for name in columns:
        if len(values := episode.column(name)) != length or not length:
            raise DatasetError(f"it has {len(values)} rows of {name} for {length} steps")
        values = values.reshape(length, -1).astype(np.float64)
        if name in dataset.action_columns and first <= last:
            values = values[np.arange(length).clip(first, last)]
        if (bad := ~(abs(values) < 1e150).all(1)).any():
            raise DatasetError(f"{name} is no finite number at step {bad.argmax()}")
        parts.append(values)
    return tuple(each.shape[1] for each in parts), np.concatenate(parts, 1)


def _smoothed(values: Values) -> Values:
    """The median of every five steps, which keeps edges and loses spikes."""
    padded = np.pad(values, ((2, 2), (0, 0)), "reflect")
    smooth: Values = np.sort([padded[start : start + len(values)] for start in range(5)], 0)[2]
    return smooth
