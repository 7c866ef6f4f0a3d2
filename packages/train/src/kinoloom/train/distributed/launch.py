"""Starts the ranks of one machine through torchrun, and turns their failure into one message."""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.machine import cores

from ..errors import LostRankError, TrainError
from .launcher_link import LAUNCHER, POLL_S
from .nodes import Nodes
from .stopping import SIGNALS, catching


def launch(argv: Sequence[str], ranks: int, nodes: Nodes) -> None:
    """Run this same command in `ranks` ranks on this machine, and pass on requests to stop."""
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores() // ranks, 1)))
    if nodes.local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory(prefix="kinoloom-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        options = [f"--nproc-per-node={ranks}", *nodes.torchrun_options(), f"--log-dir={folder}"]
        arguments = torchrun.parse_args([*options, "-m", "kinoloom.train"])
        arguments.training_script_args = list(argv)  # Parsed, our --nproc would pass for one of its options.
        try:
            _supervise(lambda: torchrun.run(arguments), folder, nodes)
        except ChildFailedError as error:
            raise _first_cause(error.failures, folder) from None
        except DistError as error:
            raise nodes.failure(error) from None


def _supervise(torchrun: Callable[[], object], folder: Path, nodes: Nodes) -> None:
    """Run torchrun in a thread of its own, and pass signals on to the ranks.

    In the main thread it would take over our signals, give the ranks 30 seconds to save, and be deaf while
    it waits for other machines.
    """
    outcome: Future[object] = Future()
    received: list[signal.Signals] = []

    def run() -> None:
        try:
            outcome.set_result(torchrun())
        except BaseException as error:
            outcome.set_exception(error)

    def pass_on(each: signal.Signals) -> None:
        received.append(each)
        (folder / each.name).touch()
        _signal_ranks(folder, signal.SIGCONT)  # One that was stopped could not save.

    os.environ[LAUNCHER] = f"{os.getpid()}:{folder}"
    logging.disable(logging.ERROR)  # We say in one line what torchrun says in many.
    thread = threading.Thread(target=run, daemon=True)
    try:
        with catching(pass_on):
            thread.start()
            while not outcome.done() and (not received or (folder / "started").exists()):
                wait([outcome], POLL_S)
                if (folder / "hung").exists():  # torchrun would ask it to end, and wait.
                    _signal_ranks(folder, signal.SIGKILL)
        if received and not outcome.done():
            raise _stopped(received[0])
        outcome.result()
    finally:
        if not outcome.done():
            (folder / "abandoned").touch()
            _signal_ranks(folder, signal.SIGCONT)
            wait([outcome], 30 if nodes.count == 1 else 2)  # It may be waiting for other machines.
        del os.environ[LAUNCHER]
        if outcome.done():
            logging.disable(logging.NOTSET)


def _signal_ranks(folder: Path, number: signal.Signals) -> None:
    for note in folder.glob("pid-*"):
        with suppress(ProcessLookupError):
            os.kill(int(note.name.removeprefix("pid-")), number)
        if number == signal.SIGKILL:
            note.unlink()


def _first_cause(failures: Mapping[int, Any], folder: Path) -> TrainError:
    for path in sorted(folder.glob("error-*")):
        status, _, message = path.read_text(encoding="utf-8").partition("\n")
        return (UsageError if status == str(UsageError.status) else TrainError)(message)
    for each in SIGNALS:
        if (folder / each.name).exists() and any(end.exitcode == -each for end in failures.values()):
            return _stopped(each)
    # torchrun ends the other ranks with SIGTERM, so that is the least likely cause.
    for rank, end in sorted(failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM):
        lost_contact = end.exitcode == -signal.SIGTERM and any(folder.glob("lost-*"))
        if not (folder / f"lost-{rank}").exists() and not lost_contact:
            cause = end.signal_name() if end.exitcode < 0 else f"exit status {end.exitcode}"
            return TrainError(f"rank {rank} ended with {cause}; run the command again to resume")
    return LostRankError()


def _stopped(by: signal.Signals) -> TrainError:
    return TrainError(f"stopped by {by.name}, with no steps to save; run the command again to resume")
