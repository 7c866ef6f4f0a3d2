"""Work on a whole dataset: a map over shards of episodes, and a merge in their order."""

import copy
import math
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .episode import Dataset
from .errors import DatasetError
from .terminal import progress

Result = TypeVar("Result")
Work = Callable[[Dataset, list[int]], Result]
Submit = Callable[[list[int]], Future[Result]]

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
    dataset: Dataset
    workers: int | None = None
    """By default one per core, up to 8. With an executor, more than 1 says how many workers it has."""
    executor: Executor | None = None
    show_progress: bool = False
    processes: bool = False
    """Use processes instead of threads, for work that holds the interpreter's lock. They are ended
    abruptly when the map fails, so the caller removes whatever they were writing."""

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise DatasetError(f"workers must be at least 1, not {self.workers}")

    def map(
        self, label: str, function: Work[Result], shards: Sequence[list[int]], merge: Callable[[Result], None]
    ) -> None:
        """Merge the results in the order of the shards, so that rounding is the same however they ran.

        Two shards per worker are under way at most. For processes, the function and its results must pickle.
        """
        with ExitStack() as stack:
            advance = stack.enter_context(progress(label, sum(map(len, shards)), show=self.show_progress))
            done = 0
            for shard, result in zip(shards, self._start(function, shards, stack), strict=True):
                merge(result)
                done += len(shard)
                advance(done, "episodes")

    def _start(
        self, function: Work[Result], shards: Sequence[list[int]], stack: ExitStack
    ) -> Iterator[Result]:
        submit: Submit[Result]
        if (executor := self.executor) is not None:
            workers = self.workers if self.workers and self.workers > 1 else _ASSUMED_EXECUTOR_WORKERS
            submit = partial(_submit, executor, partial(function, self.dataset))
        else:
            workers = min(self.workers or min(cores(), _MOST_DEFAULT_WORKERS), len(shards))
            if workers <= 1:
                return map(partial(function, self.dataset), shards)
            pool = _processes if self.processes else _threads
            submit = stack.enter_context(pool(function, self.dataset, workers))
        started: deque[Future[Result]] = deque()
        if self.executor or not self.processes:  # A pool whose processes end fails on a cancelled future.
            stack.callback(lambda: [future.cancel() for future in started])
        return _in_order(submit, iter(shards), started, 2 * workers)


def _submit(executor: Executor, job: Callable[[list[int]], Result], shard: list[int]) -> Future[Result]:
    return executor.submit(job, shard)


def _in_order(
    submit: Submit[Result], waiting: Iterator[list[int]], started: deque[Future[Result]], most: int
) -> Iterator[Result]:
    while True:
        started.extend(map(submit, islice(waiting, most - len(started))))
        if not started:
            return
        yield started.popleft().result()


@contextmanager
def _threads(function: Work[Result], dataset: Dataset, workers: int) -> Iterator[Submit[Result]]:
    local = threading.local()

    def run(shard: list[int]) -> Result:
        if not hasattr(local, "dataset"):  # Readers keep caches and open files, so each thread has a copy.
            local.dataset = copy.deepcopy(dataset)
        return function(local.dataset, shard)

    with ThreadPoolExecutor(workers) as pool:
        yield partial(_submit, pool, run)


@contextmanager
def _processes(function: Work[Result], dataset: Dataset, workers: int) -> Iterator[Submit[Result]]:
    context = multiprocessing.get_context("spawn")  # A fork is unsafe beside CUDA or a process group.
    # The workers live for as long as this process holds its end, which even SIGKILL closes.
    theirs, ours = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _become_worker, (theirs, function, dataset))

    def submit(shard: list[int]) -> Future[Result]:
        # Workers start here and inherit the mask, so that Ctrl-C is answered by this process alone.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            return pool.submit(_work, shard)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        yield submit
        pool.shutdown()
    except BrokenExecutor:
        raise ChildProcessError(
            "a worker died, perhaps for lack of memory; try again with fewer --workers"
        ) from None
    finally:
        ours.close()
        pool.shutdown()
        theirs.close()


_job: Callable[[list[int]], Any]
_working = threading.Event()


def _become_worker(lifeline: Connection, function: Work[Any], dataset: Dataset) -> None:
    global _job
    _job = partial(function, dataset)

    def watch() -> None:
        wait([lifeline])
        _working.wait(1)  # Half a result in the pipe would leave the pool waiting for the rest.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _work(shard: list[int]) -> Any:
    _working.set()
    try:
        return _job(shard)
    finally:
        _working.clear()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
