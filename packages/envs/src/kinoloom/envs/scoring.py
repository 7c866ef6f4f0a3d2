"""The intervals of results, and the check that they rest on."""

import math
import statistics
from collections.abc import Iterable, Sequence

from .closed_loop import Rollout

_Z_95 = 1.959964


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """The 95% score interval of a success rate."""
    spread = _Z_95 * math.sqrt(successes * (count - successes) / count + _Z_95**2 / 4)
    low, high = ((successes + _Z_95**2 / 2 + sign * spread) / (count + _Z_95**2) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean of two or more values, by the normal approximation."""
    mean, spread = statistics.fmean(values), _Z_95 * statistics.stdev(values) / math.sqrt(len(values))
    return mean - spread, mean + spread


def require_distinct_scenes(rollouts: Iterable[Rollout]) -> None:
    """Raise `ValueError` if two episodes began alike, since an interval would count both."""
    seeds: dict[bytes, int] = {}
    for rollout in rollouts:
        if (other := seeds.setdefault(rollout.scene, rollout.seed)) != rollout.seed:
            raise ValueError(
                f"the seeds {other} and {rollout.seed} give the same first observation, so its episodes are "
                "not separate trials; make its reset follow the seed, or run fewer episodes"
            )
