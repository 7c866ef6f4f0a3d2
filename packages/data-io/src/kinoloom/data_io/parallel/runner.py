"""Maps a function over shards of episodes, and merges the results in order."""

import math
import platform
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.machine import cores
from kinoloom.runtime.terminal import progress, say

from ..episode import Dataset
from ..errors import DatasetError, StorageError
from . import pools
from .pools import ShardFunction, ShardResult, Submit
from .results import Results, ResultSpec
from .slurm import Slurm

# Beyond this, workers mostly wait for the disk or the interpreter's lock, and each of them costs memory.
_MOST_DEFAULT_WORKERS = 8
_ASSUMED_EXECUTOR_WORKERS = 128


def split(episodes: NDArray[np.int64], sizes: NDArray[np.int64], target: int) -> list[list[int]]:
    """Runs of neighbouring episodes, equal in size and at most about `target` each."""
    if not len(episodes):
        return []
    before = np.cumsum(sizes) - sizes
    total = max(int(sizes.sum()), 1)
    owner = before * math.ceil(total / target) // total
    return [part.tolist() for part in np.split(episodes, np.flatnonzero(np.diff(owner)) + 1)]


@dataclass(frozen=True)
class Runner:
    """Where maps run. Leaving it as a context without an error removes the results that it has kept."""

    dataset: Dataset
    workers: int | None = None
    """How many shards run at once: by default one per core, up to 8. With an executor, more than 1 says how
    many workers it has. On Slurm, the processes of each job, by default 1."""
    executor: Executor | None = None
    show_progress: bool = False
    processes: bool = False
    """Use processes instead of threads, which start at once but take turns at the interpreter."""
    slurm: Slurm | None = None
    resume: bool = False
    """Keep the result of each shard, and use those of an earlier run."""
    _kept: list[Results] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise DatasetError(f"workers must be at least 1, not {self.workers}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            for results in self._kept:
                results.remove()

    def map(
        self,
        label: str,
        function: ShardFunction[ShardResult],
        shards: Sequence[list[int]],
        merge: Callable[[ShardResult], None],
        keep: ResultSpec | None = None,
    ) -> None:
        """Merge the results in the order of the shards, so that rounding is the same however they ran.

        Two shards per worker are under way at most. The function and its results must pickle, and the paths
        in them be absolute. Slurm and `resume` need `keep`.
        """
        runs_elsewhere = self.processes or self.executor or self.slurm
        if runs_elsewhere and self.dataset.needs_files and self.dataset.path.exists():
            function = partial(_with_files, function)
        results, pending = None, shards
        # The cache key of the results looks at every file, which a single shard would not repay.
        resumes = self.resume and len(shards) > 1 and keep is not None and keep.lasts(self.dataset)
        if keep and (self.slurm or resumes):
            self._kept.append(results := Results(self.dataset, label, keep, shards))
            pending = [shard for shard in shards if results.load(shard) is None]
            if self.show_progress and len(pending) < len(shards):
                say(f"{label}: an earlier run finished {len(shards) - len(pending)} of {len(shards)} shards")
        if self.slurm and pending:
            assert results is not None
            workers = self.workers or 1
            job = partial(_run_job, label, function, Runner(self.dataset, workers, processes=True), results)
            self.slurm.run(label, job, pending, results, workers, self.show_progress)
            pending = []  # One whose file has been damaged since is done here.

        pool, most = self._pool(function, len(pending))
        show = self.show_progress and not self.slurm
        with progress(label, sum(map(len, shards)), show=show) as advance, pool as submit:
            done = 0
            for shard, result in zip(shards, _in_order(submit, shards, most, results), strict=True):
                merge(result)
                done += len(shard)
                advance(done, "episodes")

    def _pool(
        self, function: ShardFunction[ShardResult], shards: int
    ) -> tuple[AbstractContextManager[Submit[ShardResult]], int]:
        """Where to run this many shards, and how many of them to have under way."""
        if self.executor is not None:
            workers = self.workers if self.workers and self.workers > 1 else _ASSUMED_EXECUTOR_WORKERS
            return pools.on_executor(function, self.dataset, self.executor), 2 * workers
        workers = min(self.workers or min(cores(), _MOST_DEFAULT_WORKERS), shards)
        if workers <= 1:
            return nullcontext(lambda shard: pools.finished(function(self.dataset, shard))), 1
        pool = pools.on_processes if self.processes else pools.on_threads
        return pool(function, self.dataset, workers), 2 * workers


def _with_files(function: ShardFunction[ShardResult], dataset: Dataset, shard: list[int]) -> ShardResult:
    """Run a shard, unless this worker lacks the dataset and would find each of its episodes missing."""
    if not dataset.path.exists():
        raise StorageError(
            f"a worker on {platform.node()} cannot find {dataset.path}; see that all workers have it under "
            "that path, and run it again"
        )
    return function(dataset, shard)


def _in_order(
    submit: Submit[ShardResult], shards: Sequence[list[int]], most: int, results: Results | None
) -> Iterator[ShardResult]:
    """The results in the order of the shards. Each is stored at once, even while an earlier shard runs."""
    waiting, started = iter(shards), deque[Future[ShardResult]]()
    unsaved: dict[Future[ShardResult], list[int]] = {}
    while True:
        for shard in islice(waiting, most - len(started)):
            stored = results.load(shard) if results else None
            started.append(submit(shard) if stored is None else pools.finished(stored))
            if results and stored is None:
                unsaved[started[-1]] = shard
        if not started:
            return
        while results and started[0] in unsaved:
            for future in wait(unsaved, return_when=FIRST_COMPLETED).done:
                shard = unsaved.pop(future)
                if future.exception() is None:
                    with suppress(OSError):  # Without a cache, only a rerun is slower.
                        results.save(shard, future.result())
        yield started.popleft().result()


def _run_job(
    label: str,
    function: ShardFunction[ShardResult],
    runner: Runner,
    results: Results,
    shards: list[list[int]],
) -> None:
    """One job of an array. If Slurm requeues it, it goes on where it was."""
    pending = [shard for shard in shards if results.load(shard) is None]
    runner.map(label, partial(_store, function, results), pending, lambda _: None)


def _store(
    function: ShardFunction[ShardResult], results: Results, dataset: Dataset, shard: list[int]
) -> None:
    results.save(shard, function(dataset, shard))
