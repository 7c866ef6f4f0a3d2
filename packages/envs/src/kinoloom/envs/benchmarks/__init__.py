"""Benchmarks that others wrote, each by its published protocol. A simulator is imported when it is used."""

from .base import Benchmark, BenchmarkEnv, Demonstration
from .metaworld_tasks import INSTRUCTIONS, MT10

__all__ = ["BENCHMARKS", "Benchmark", "BenchmarkEnv", "Demonstration"]


def _libero(suite: str, tasks: int, max_steps: int) -> Benchmark:
    name, episodes = f"libero-{suite}", 50 * tasks
    return Benchmark(name, "libero", "libero", tasks, episodes, max_steps, limited=True, mirrors=True)


BENCHMARKS: dict[str, Benchmark] = {
    each.name: each
    for each in (
        Benchmark("pusht", "pusht", "gym_pusht", 1, 500, 300, scored=True),
        Benchmark("metaworld-mt10", "metaworld", "metaworld", len(MT10), 100, 500, scripted=True),
        Benchmark("metaworld-mt50", "metaworld", "metaworld", len(INSTRUCTIONS), 500, 500, scripted=True),
        _libero("spatial", 10, 220),
        _libero("object", 10, 280),
        _libero("goal", 10, 300),
        _libero("10", 10, 520),
        _libero("90", 90, 400),
    )
}
"""The benchmarks, by name."""
