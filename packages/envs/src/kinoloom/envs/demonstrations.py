"""Lets a benchmark's scripted experts demonstrate its tasks."""

from collections.abc import Generator
from contextlib import closing
from functools import partial

from kinoloom.runtime.errors import UsageError, suggest
from kinoloom.runtime.machine import cores

from .benchmarks import BENCHMARKS, Benchmark, Demonstration
from .workers import Here, Workers


def scripted_benchmark(name: str) -> Benchmark:
    """The benchmark of that name, if it has scripted experts and is installed."""
    scripted = [key for key, benchmark in BENCHMARKS.items() if benchmark.scripted]
    if name not in scripted:
        raise UsageError(f"{name} is no benchmark with scripted experts; {suggest(name, scripted)}")
    BENCHMARKS[name].require()
    return BENCHMARKS[name]


def demonstrate(
    name: str, episodes: int, size: int, seed: int = 0, *, jolts: float = 0.0, workers: int | None = None
) -> Generator[Demonstration, None, None]:
    """`episodes` successes of the expert of each task in turn, in scenes that no evaluation has.

    They do not depend on `workers`, the number of processes: by default one for each core, and 0 for none.
    """
    benchmark = scripted_benchmark(name)
    if episodes < 1 or seed < 0 or not 8 <= size <= 2048:
        raise UsageError(
            f"{name} cannot be demonstrated {episodes} times at size {size} with seed {seed}; "
            "use at least 1 episode, a size from 8 to 2048, and a seed of at least 0"
        )
    wanted = [(task, repeat, seed, jolts) for task in range(benchmark.tasks) for repeat in range(episodes)]
    workers = min(cores() if workers is None else workers, episodes)
    make, step = partial(benchmark.make, size=size), max(workers, 1)
    with closing(Workers(make, workers) if workers else Here(make)) as envs:
        for start in range(0, len(wanted), step):
            yield from envs.call("demonstrate", dict(enumerate(wanted[start : start + step]))).values()
