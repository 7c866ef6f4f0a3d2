"""Keeps numbered objects in other processes, or in this one, and calls a method of many at once."""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from kinoloom.runtime.errors import KinoloomError

Calls = Mapping[int, tuple[Any, ...]]
"""The arguments for each object, by its number."""

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve(int(sys.argv[1]))"
_PATIENCE_S = 2


class Here:
    """The objects of one process. Each is made when it is first called."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._objects = make, dict[int, Any]()

    def call(self, method: str, calls: Calls) -> dict[int, Any]:
        for number in sorted(calls.keys() - self._objects.keys()):
            self._objects[number] = self._make()
        return {number: getattr(self._objects[number], method)(*each) for number, each in calls.items()}

    def close(self) -> None:
        while self._objects:
            self._objects.popitem()[1].close()


class Workers:
    """As `Here`, with object n in process n mod `count`. `make` must pickle.

    The processes are new programs, since a fork is unsafe beside CUDA and OpenGL, and multiprocessing would
    run the caller's script again. Ctrl-C does not reach them; they end when this process closes its pipes.
    """

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        self._workers: list[tuple[Connection, subprocess.Popen[bytes]]] = []
        for _ in range(count):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # What a simulator prints is no result of the command.
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ONE_THREAD,
                    process_group=0,
                )
            self._workers.append((ours, process))
            ours.send(make)

    def call(self, method: str, calls: Calls) -> dict[int, Any]:
        shares: dict[Connection, dict[int, tuple[Any, ...]]] = {}
        for number, arguments in calls.items():
            shares.setdefault(self._workers[number % len(self._workers)][0], {})[number] = arguments
        try:
            for pipe, share in shares.items():
                pipe.send((method, share))
            answers = [pipe.recv() for pipe in shares]
        except (EOFError, ConnectionError):
            raise KinoloomError(
                "a simulator's process died, perhaps for lack of memory; run fewer environments at once"
            ) from None
        results: dict[int, Any] = {}
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
            results |= answer
        return {number: results[number] for number in calls}

    def close(self) -> None:
        for pipe, _ in self._workers:
            pipe.close()
        for _, process in self._workers:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE_S)
            process.kill()
            process.wait()


def serve(descriptor: int) -> None:
    """The program of a worker."""
    pipe = Connection(descriptor)
    with suppress(EOFError, ConnectionError), closing(Here(pipe.recv())) as objects:
        while True:
            method, calls = pipe.recv()
            try:
                answer = pickle.dumps(objects.call(method, calls))
            except Exception as error:
                answer = _pickled(error)
            pipe.send_bytes(answer)


def _pickled(error: Exception) -> bytes:
    where = "In a simulator's process:\n" + "".join(traceback.format_exception(error))
    try:
        error.add_note(where)
        pickle.loads(message := pickle.dumps(error))
    except Exception:  # Not every library's errors can travel.
        return pickle.dumps(RuntimeError(where))
    return message
