"""Starts the ranks of one machine through torchrun, and turns their failure into one message."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from kinoloom.data_io.files import discard_unfinished
from kinoloom.data_io.shards import cores

from .config import Config
from .errors import LostRankError, TrainError, UsageError
from .nodes import ONE_NODE, Nodes
from .stopping import SIGNALS, catching

_LAUNCHER = "KINOLOOM_LAUNCHER"
"""Set for the ranks that we start: the launcher's process id, a colon, and a folder for notes."""

_POLL_S = 0.05


def inside_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def count_ranks(requested: int | None) -> int:
    if inside_torchrun():
        if requested not in (None, int(os.environ.get("LOCAL_WORLD_SIZE", requested or 1))):
            raise UsageError(
                f"--nproc {requested} contradicts torchrun, which has started the ranks; leave it out"
            )
        return int(os.environ["WORLD_SIZE"])
    if requested is not None:
        return requested
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 1


def check_ranks(config: Config, ranks: int, *, training: bool) -> None:
    train, parallel = config.train, config.parallel
    fits = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
    if ranks > 1 and ranks % parallel.context:
        raise UsageError(
            f"parallel.context = {parallel.context} does not divide {ranks} ranks; use one of: {fits}"
        )
    least = max(ranks // parallel.context, 1) * train.accumulation
    if training and train.batch_size < least:
        raise UsageError(
            f"train.batch_size = {train.batch_size} is too small for {ranks} ranks with train.accumulation = "
            f"{train.accumulation}; use at least {least}"
        )
    if ranks > 1 and parallel.strategy == "fsdp" and ranks % (parallel.replicate or 1):
        raise UsageError(
            f"parallel.replicate = {parallel.replicate} does not divide {ranks} ranks; use one of: {fits}"
        )


def launch(argv: Sequence[str], ranks: int, nodes: Nodes = ONE_NODE) -> None:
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
    """torchrun gets a thread of its own. In the main one it would take over our signals, give the ranks 30
    seconds to save, and be deaf while it waits for other machines.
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

    os.environ[_LAUNCHER] = f"{os.getpid()}:{folder}"
    logging.disable(logging.ERROR)  # We say in one line what torchrun says in many.
    thread = threading.Thread(target=run, daemon=True)
    try:
        with catching(pass_on):
            thread.start()
            while not outcome.done() and (not received or (folder / "started").exists()):
                wait([outcome], _POLL_S)
        if received and not outcome.done():
            raise _stopped(received[0])
        outcome.result()
    finally:
        if not outcome.done():
            (folder / "abandoned").touch()
            wait([outcome], 30 if nodes.count == 1 else 2)  # It may be waiting for other machines.
        del os.environ[_LAUNCHER]
        if outcome.done():
            logging.disable(logging.NOTSET)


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


def follow_launcher() -> None:
    """Take this rank's signals from its launcher, and end with it, or it would train on after a SIGKILL."""
    if _LAUNCHER not in os.environ:
        return
    launcher, _, name = os.environ[_LAUNCHER].partition(":")
    folder, awaited = Path(name), set(SIGNALS)

    def watch() -> None:
        while os.getppid() == int(launcher) and not (folder / "abandoned").exists():
            for each in [each for each in awaited if (folder / each.name).exists()]:
                awaited.remove(each)
                if signal.getsignal(each) == signal.SIG_DFL:
                    discard_unfinished()
                os.kill(os.getpid(), each)
            time.sleep(_POLL_S)
        discard_unfinished()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The launcher reports an interrupt, once.
    try:
        (folder / "started").touch()
    except FileNotFoundError:  # The launcher gave up while this rank was starting.
        os._exit(1)
    threading.Thread(target=watch, daemon=True).start()


def hand_to_launcher(error: TrainError) -> bool:
    """Leave an error for our launcher to print. False where there is none, or it cannot be reached."""
    if _LAUNCHER not in os.environ:
        return False
    folder = Path(os.environ[_LAUNCHER].partition(":")[2])
    try:
        note = folder / f"rank-{os.getpid()}"
        note.write_text(f"{error.status}\n{error}", encoding="utf-8", errors="replace")
        lost = isinstance(error, LostRankError)
        note.rename(folder / (f"lost-{os.environ['RANK']}" if lost else f"error-{time.time_ns()}"))
    except OSError:
        return False
    return True
