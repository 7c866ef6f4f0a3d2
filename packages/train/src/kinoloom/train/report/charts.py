"""Lays out curves for the page's SVG template."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 56, 464, 10, 190
_MOST_POINTS = 300

Rows = list[dict[str, Any]]

_LOSSES = {"loss": ("Loss", True), "held_out_loss": ("Held-out loss", True)}
_OF_THE_TRAINER = {
    "lr": ("Learning rate", False),
    "grad_norm": ("Gradient norm", True),
    "data_wait": ("Share of a step spent waiting for data", False),
    "tokens_per_s": ("Tokens per second", False),
    "flops_per_s": ("Model FLOP/s", False),
    "peak_memory_gb": ("Peak memory of a rank, in GB", False),
}
_UNCHARTED = ("step", "step_s", "dropped", "skipped")


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[tuple[str, list[tuple[float, float]]]]
    """A label and its points, if it has any, in the coordinates of the picture."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    box: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)


def titles_of(rows: Rows) -> dict[str, tuple[str, bool]]:
    """For each metric, its chart's title and whether that is logarithmic. A recipe's follow the losses."""
    known = {*_LOSSES, *_OF_THE_TRAINER, *_UNCHARTED}
    measures = {name: None for row in rows for name in row if name not in known}
    return (
        _LOSSES | {name: (name.replace("_", " ").capitalize(), False) for name in measures} | _OF_THE_TRAINER
    )


def chart(title: str, lines: dict[str, tuple[Rows, str]], *, log: bool = False) -> Chart | None:
    """Under each label, draw a metric of some rows against the step. Long curves are averaged in groups."""
    series = {}
    for label, (rows, key) in lines.items():
        points = np.array([(row["step"], row[key]) for row in rows if key in row], float).reshape(-1, 2)
        points = points[np.isfinite(points[:, 1]) & ((points[:, 1] > 0) | (not log))]
        if len(points):
            series[label] = np.stack(
                [g.mean(0) for g in np.array_split(points, min(len(points), _MOST_POINTS))]
            )
    if not series:
        return None
    values = np.concatenate([points[:, 1] for points in series.values()])
    if log:
        low, high = values.min() / 1.1, values.max() * 1.1
    elif values.any():
        low, high = min(0.0, values.min() * 1.05), max(0.0, values.max() * 1.05)
    else:
        low, high = 0.0, 1.0
    last = max(row["step"] for rows, _ in lines.values() for row in rows)
    x, y = _scale(0, last, LEFT, RIGHT, float), _scale(low, high, BOTTOM, TOP, math.log if log else float)
    y_ticks = _log_ticks(low, high) if log and high > 5 * low else _even_ticks(low, high)
    return Chart(
        title,
        [(label, [(x(step), y(value)) for step, value in series.get(label, ())]) for label in lines],
        [(x(tick), f"{tick:,.0f}") for tick in _even_ticks(0, last) if tick == round(tick)],
        [(y(tick), f"{tick:.3g}") for tick in y_ticks],
    )


def _scale(
    low: float, high: float, start: int, end: int, transform: Callable[[float], float]
) -> Callable[[float], float]:
    """A map from the values between `low` and `high` to the coordinates between `start` and `end`."""
    span = transform(high) - transform(low)
    return lambda value: round(start + (end - start) * (transform(value) - transform(low)) / span, 1)


def _even_ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6.001)
    return [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    ticks = [f * 10.0**p for p in powers for f in ((1, 2, 5) if len(powers) <= 3 else (1,))]
    return [tick for tick in ticks if low <= tick <= high]
