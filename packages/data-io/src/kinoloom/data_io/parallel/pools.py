"""The places where a shard can run at once: this thread, other threads, processes, or a caller's executor."""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from ..episode import Dataset

Result = TypeVar("Result")
Work = Callable[[Dataset, list[int]], Result]
Submit = Callable[[list[int]], Future[Result]]


def finished(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future


@contextmanager
def in_this_thread(function: Work[Result], dataset: Dataset) -> Iterator[Submit[Result]]:
    yield lambda shard: finished(function(dataset, shard))


@contextmanager
def on_executor(function: Work[Result], dataset: Dataset, executor: Executor) -> Iterator[Submit[Result]]:
    task, unfinished = _Task(function, dataset), set[Future[Result]]()

    def submit(shard: list[int]) -> Future[Result]:
        unfinished.add(future := executor.submit(task, shard))
        future.add_done_callback(unfinished.discard)
        return future

    try:
        yield submit
    except BaseException as error:
        running = [future for future in unfinished.copy() if not future.cancel()]
        if isinstance(error, Exception):  # The caller is about to tidy the folders that they write in.
            futures.wait(running)
        raise


@contextmanager
def on_threads(function: Work[Result], dataset: Dataset, workers: int) -> Iterator[Submit[Result]]:
    with ThreadPoolExecutor(workers) as pool, on_executor(function, dataset, pool) as submit:
        yield submit


class _Task(Generic[Result]):
    """Readers keep caches and open files, so no two threads may share a dataset."""

    def __init__(self, function: Work[Result], dataset: Dataset) -> None:
        self._function, self._dataset, self._local = function, dataset, threading.local()

    def __call__(self, shard: list[int]) -> Result:
        if not hasattr(self._local, "dataset"):
            self._local.dataset = copy.deepcopy(self._dataset)
        return self._function(self._local.dataset, shard)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._function, self._dataset)  # Unpickling makes a copy already.


@contextmanager
def on_processes(function: Work[Result], dataset: Dataset, workers: int) -> Iterator[Submit[Result]]:
    """They are ended abruptly when the map fails, so the caller removes whatever they were writing."""
    context = multiprocessing.get_context("spawn")  # A fork is unsafe beside CUDA or a process group.
    # The workers live for as long as this process holds its end, which even SIGKILL closes.
    theirs, ours = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _become_worker, (theirs, dataset))

    def submit(shard: list[int]) -> Future[Result]:
        with children_deaf_to_ctrl_c():  # Workers start here.
            return pool.submit(_work, function, shard)

    try:
        yield submit
        pool.shutdown()
    except BrokenExecutor:
        raise ChildProcessError(
            "a worker died, perhaps for lack of memory; run the command again with fewer --workers to go on"
        ) from None
    finally:
        ours.close()
        pool.shutdown()
        theirs.close()


@contextmanager
def children_deaf_to_ctrl_c() -> Iterator[None]:
    """Processes that start meanwhile inherit the mask, so that this one alone answers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_dataset: Dataset
_working = threading.Event()


def _become_worker(lifeline: Connection, dataset: Dataset) -> None:
    global _dataset
    _dataset = dataset

    def watch() -> None:
        wait([lifeline])
        _working.wait(1)  # Half a result in the pipe would leave the pool waiting for the rest.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _work(function: Work[Result], shard: list[int]) -> Result:
    _working.set()
    try:
        return function(_dataset, shard)
    finally:
        _working.clear()
