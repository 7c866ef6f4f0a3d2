import errno
import signal
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from kinoloom.runtime import interruption
from kinoloom.runtime.errors import KinoloomError, UsageError
from kinoloom.runtime.program import Program


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a function as the command `tool work`, and gives its status and what it said."""
    monkeypatch.setattr(interruption, "_RAISE_AGAIN_S", 0.01)
    program = Program("tool", "kinoloom-runtime", "A tool.", "tool", {"work": "Work."}, resumable=["work"])

    def run(work):
        module = SimpleNamespace(add_arguments=lambda parser: None, run=lambda arguments: work() or 0)
        monkeypatch.setitem(sys.modules, "tool.work", module)
        return program.main(["work"]), capsys.readouterr().err

    return run


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UsageError("bad \x1b[2J flag"), 2, r"bad \x1b[2J flag"),
        (KinoloomError("it broke"), 1, "it broke"),
        (OSError(errno.ENOENT, "", "a.txt"), 2, "a.txt: No such file or directory; check the path"),
        (MemoryError(), 1, "out of memory; ask for less, or use a larger machine"),
        (KeyboardInterrupt(), 130, "interrupted; run the command again to resume"),
    ],
)
def test_an_expected_error_is_one_line(run, error, status, message):
    assert run(lambda: fail(error)) == (status, f"tool: {message}\n")


def test_a_bug_keeps_its_traceback(run):
    with pytest.raises(KeyError):
        run(lambda: fail(KeyError()))


def terminate():
    signal.raise_signal(signal.SIGTERM)


def wrapped():
    try:
        terminate()
    except KeyboardInterrupt:
        raise ImportError("a broken install") from None


def swallowed():
    with suppress(KeyboardInterrupt):
        terminate()
    time.sleep(30)


def in_a_finalizer():
    type("Garbage", (), {"__del__": lambda self: terminate()})()
    time.sleep(30)


@pytest.mark.parametrize("work", [terminate, wrapped, swallowed, in_a_finalizer])
def test_a_signal_ends_the_command_whatever_becomes_of_its_exception(run, work):
    def state():
        handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGALRM)]
        return handlers, sys.unraisablehook, signal.getitimer(signal.ITIMER_REAL)

    before = state()
    assert run(work) == (143, "tool: stopped by SIGTERM; run the command again to resume\n")
    assert state() == before


def test_nothing_cuts_the_tidying_short(run):
    tidied = []

    def work():
        try:
            terminate()
        finally:
            terminate()
            time.sleep(0.05)
            tidied.append(True)

    assert run(work)[0] == 143 and tidied


def test_a_signal_waits_for_the_native_module_of_torch(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace())
    monkeypatch.delitem(sys.modules, "torch._C", raising=False)
    loaded = []

    def work():
        terminate()
        time.sleep(0.05)
        loaded.append(True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "torch._C", SimpleNamespace())
            time.sleep(30)

    assert run(work)[0] == 143 and loaded
