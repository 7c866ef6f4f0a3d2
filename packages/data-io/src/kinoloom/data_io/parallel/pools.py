"""The places where a shard can run at once: threads, processes, or a caller's executor."""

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

ShardResult = TypeVar("ShardResult")
ShardFunction = Callable[[Dataset, list[int]], ShardResult]
Submit = Callable[[list[int]], Future[ShardResult]]


def finished(result: ShardResult) -> Future[ShardResult]:
    future: Future[ShardResult] = Future()
    future.set_result(result)
    return future


@contextmanager
def on_executor(
    function: ShardFunction[ShardResult], dataset: Dataset, executor: Executor
) -> Iterator[Submit[ShardResult]]:
    task, unfinished = _Task(function, dataset), set[Future[ShardResult]]()

    def submit(shard: list[int]) -> Future[ShardResult]:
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
def on_threads(
    function: ShardFunction[ShardResult], dataset: Dataset, workers: int
) -> Iterator[Submit[ShardResult]]:
    with ThreadPoolExecutor(workers) as pool, on_executor(function, dataset, pool) as submit:
        yield submit


class _Task(Generic[ShardResult]):
    """Runs shards on each thread's own copy of the dataset, since readers keep caches and open files."""

    def __init__(self, function: ShardFunction[ShardResult], dataset: Dataset) -> None:
        self._function, self._dataset, self._local = function, dataset, threading.local()

    def __call__(self, shard: list[int]) -> ShardResult:
        if not hasattr(self._local, "dataset"):
            self._local.dataset = copy.deepcopy(self._dataset)
        return self._function(self._local.dataset, shard)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._function, self._dataset)  # Unpickling makes a copy already.


@contextmanager
def on_processes(
    function: ShardFunction[ShardResult], dataset: Dataset, workers: int
) -> Iterator[Submit[ShardResult]]:
    """Run shards in processes. A failed map kills them, so the caller removes what they were writing."""
    context = multiprocessing.get_context("spawn")  # A fork is unsafe beside CUDA or a process group.
    # The workers live for as long as this process holds its end, which even SIGKILL closes.
    theirs, ours = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _become_worker, (theirs, dataset))

    def submit(shard: list[int]) -> Future[ShardResult]:
        with blocking_sigint():  # Workers start here.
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
def blocking_sigint() -> Iterator[None]:
    """Processes that start within the block never see Ctrl-C, so that their parent alone answers it."""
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


def _work(function: ShardFunction[ShardResult], shard: list[int]) -> ShardResult:
    _working.set()
    try:
        return function(_dataset, shard)
    finally:
        _working.clear()
