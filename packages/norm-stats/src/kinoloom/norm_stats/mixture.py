"""Statistics of a weighted mixture of datasets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from .moments import Moments
from .running import RunningStats
from .sketch import WeightedValues, weighted_quantiles
from .stats import Array, NormStats


def mix(parts: Sequence[RunningStats | NormStats], weights: Sequence[float] | None = None) -> NormStats:
    """Statistics of a row drawn by choosing a part in proportion to `weights`, then any row of that part.

    Without weights, every row is equally likely. A part of weight 0 is left out altogether.

    The result has quantiles only if every part is a `RunningStats`, or if there is just one part: those of a
    mixture do not follow from the quantiles of its parts.
    """
    if weights is None:
        if any(part.count is None for part in parts):
            raise ValueError("some of the statistics have no count; give the weights of the mixture")
        weights = [part.count or 0 for part in parts]
    shares = np.array(weights, dtype=np.float64)
    if shares.shape != (len(parts),):
        raise ValueError(f"{len(parts)} parts need {len(parts)} weights, not {shares.size}")
    if not (np.isfinite(shares).all() and (shares >= 0).all() and shares.any()):
        raise ValueError(f"weights must be finite, not negative and not all 0, but are {shares.tolist()}")
    parts = [part for part, share in zip(parts, shares, strict=True) if share]
    shares = shares[shares > 0] / shares.sum()
    if len(parts) == 1:
        return parts[0] if isinstance(parts[0], NormStats) else parts[0].statistics()

    moments = [replace(_moments(part), mass=share) for part, share in zip(parts, shares, strict=True)]
    if len(shapes := {part.pivot.shape for part in moments}) > 1:
        raise ValueError(f"cannot mix statistics of different shapes: {sorted(shapes)}")
    total = reduce(add, moments)
    stored = [part for part in parts if isinstance(part, NormStats)]
    running = [part for part in parts if isinstance(part, RunningStats)]
    masks = [part.mask for part in stored if part.mask is not None]
    if any((mask != masks[0]).any() for mask in masks):
        raise ValueError("cannot mix statistics whose masks leave different dimensions alone")
    return NormStats(
        count=_sum_if_known([part.count for part in parts]),
        mean=total.mean,
        std=total.std,
        min=None if np.isnan(total.min).any() else total.min,
        max=None if np.isnan(total.max).any() else total.max,
        quantiles={} if stored else _quantiles(running, shares, total.pivot.shape),
        mask=masks[0] if masks else None,
        episodes=None if running else _sum_if_known([part.episodes for part in stored]),
    )


def _moments(part: RunningStats | NormStats) -> Moments:
    if isinstance(part, RunningStats):
        return part._moments()
    unknown = np.full_like(part.mean, np.nan)
    low, high = (unknown if bound is None else bound for bound in (part.min, part.max))
    return Moments(1, part.mean, np.zeros_like(part.mean), part.std**2, low, high)


def _quantiles(parts: list[RunningStats], shares: Array, shape: tuple[int, ...]) -> dict[float, Array]:
    if not all(part._levels.size for part in parts):
        return {}
    levels = np.unique(np.concatenate([part._levels for part in parts]))
    steps = []
    for streams in zip(*(part._streams for part in parts), strict=True):
        rows = sum(stream.count for stream in streams)
        runs: list[WeightedValues] = [
            (run, weight * share * rows / stream.count)
            for stream, share in zip(streams, shares, strict=True)
            for run, weight in stream.runs()
        ]
        steps.append(weighted_quantiles(runs, levels))
    return dict(zip(levels.tolist(), np.stack(steps, axis=1).reshape(-1, *shape), strict=True))


def _sum_if_known(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)
