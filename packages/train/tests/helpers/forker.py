"""Runs the `train` command in processes forked from one that has imported torch, which saves seconds each."""

import ctypes
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress

PATIENCE_S = 600
_SET_PARENT_DEATH_SIGNAL = 1


def until(condition, *running):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        for each in running:
            assert each.poll() is None or condition(), each.output
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    """It leads a process group, as a shell's job does."""

    def __init__(self, forker, pid, log):
        self._forker, self.pid, self._log, self._status = forker, pid, log, None

    @property
    def output(self):
        """Its stderr so far."""
        return self._log.read_text()

    def poll(self):
        if self._status is None:
            self._status = self._forker.ask(poll=self.pid)
        return self._status

    def wait(self):
        until(lambda: self.poll() is not None)
        return self._status

    def signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)


class Forker:
    def __init__(self, folder, modules=()):
        """`modules` are imported beforehand too."""
        self._folder, self._running, self._count = folder, [], 0
        # The ranks that a launcher starts are not forked, but they can use the bytecode.
        self.environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        if sys.dont_write_bytecode:
            self.environment.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
        self._parent = subprocess.Popen(
            [sys.executable, __file__, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
            text=True,
        )

    def ask(self, **request):
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        return json.loads(self._parent.stdout.readline())

    def start(self, words, *, first="", **environment):
        """`first` is Python code that the process runs before the command."""
        self._count += 1
        log = self._folder / f"{self._count}.log"
        log.touch()
        pid = self.ask(words=words, first=first, environment=environment, log=str(log))
        self._running.append(Process(self, pid, log))
        return self._running[-1]

    def ranks(self, count, words, *, last_words=(), last_first=""):
        """Start ranks as a scheduler would. The last one can be given more words, and code to run."""
        world = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        others = [self.start(words, RANK=str(rank), **world) for rank in range(count - 1)]
        return [*others, self.start([*words, *last_words], first=last_first, RANK=str(count - 1), **world)]

    def run(self, count, words):
        """Return what rank 0 said."""
        ranks = self.ranks(count, words)
        until(lambda: any(each.poll() for each in ranks) or all(each.poll() == 0 for each in ranks))
        assert not any(each.poll() for each in ranks), [each.output for each in ranks]
        return ranks[0].output

    def end_all(self):
        while self._running:
            self._running[-1].signal(signal.SIGKILL)
            self._running.pop().wait()

    def close(self):
        self._parent.communicate(timeout=PATIENCE_S)


def _be_the_command(words, first, environment, log):
    from kinoloom.train.cli import main

    status = 1
    try:
        if sys.platform == "linux":  # An endless run must not outlive tests that were killed.
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.update(environment)
        exec(first, {})
        status = main(words)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _serve():
    import torch._dynamo
    import torch.distributed.run  # noqa: F401
    import toy_recipe

    import kinoloom.train.jobs
    import kinoloom.train.recipes.wan.video

    kinoloom.train.config.registry.RECIPES["toy"] = toy_recipe.NAME
    for name in sys.argv[1:]:
        importlib.import_module(name)
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            _be_the_command(**request)
        else:
            os.setpgid(answer, answer)  # Before anything can be sent to the group.
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
