"""Runs a function on each shard of a dataset."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ..episode import Dataset
from ..errors import DatasetError
from ..terminal import progress

Result = TypeVar("Result")

# Beyond this, threads mostly wait for the interpreter's lock, and each of them costs memory.
_MOST_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Runner:
    dataset: Dataset
    workers: int | None = None
    executor: Executor | None = None
    show_progress: bool = False

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise DatasetError(f"workers must be at least 1, not {self.workers}")

    def map(
        self,
        label: str,
        function: Callable[[Dataset, list[int]], Result],
        shards: Sequence[list[int]],
        merge: Callable[[Result], None],
    ) -> None:
        """Merge the results in the order of the shards, so that rounding is the same however they ran."""
        with ExitStack() as stack:
            advance = stack.enter_context(progress(label, sum(map(len, shards)), show=self.show_progress))
            done = 0
            for shard, result in zip(shards, self._start(function, shards, stack), strict=True):
                merge(result)
                done += len(shard)
                advance(done, "episodes")

    def _start(
        self, function: Callable[[Dataset, list[int]], Result], shards: Sequence[list[int]], stack: ExitStack
    ) -> Iterator[Result]:
        if self.executor is not None:
            return self.executor.map(partial(function, self.dataset), shards)
        workers = min(self.workers or min(_cores(), _MOST_DEFAULT_WORKERS), len(shards))
        if workers == 1:
            return map(partial(function, self.dataset), shards)

        # Threads, since a fork is unsafe beside CUDA or a process group; Arrow and numpy release the lock.
        # Readers keep caches and open files, so each thread has its own copy.
        local = threading.local()

        def run(shard: list[int]) -> Result:
            if not hasattr(local, "dataset"):
                local.dataset = copy.deepcopy(self.dataset)
            return function(local.dataset, shard)

        pool = ThreadPoolExecutor(workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        return pool.map(run, shards)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
