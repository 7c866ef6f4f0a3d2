"""Starts the ranks of one machine through torchrun, and turns their failure into one message."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from .config import Config
from .errors import TrainError, UsageError

_LAUNCHER = "KINOLOOM_LAUNCHER"
"""Set for the ranks that we start: the launcher's process id, a colon, and a folder for their errors."""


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


def launch(argv: Sequence[str], ranks: int) -> None:
    """Run this same command in each rank."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // ranks, 1)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="kinoloom-") as folder:
        os.environ[_LAUNCHER] = f"{os.getpid()}:{folder}"
        options = (
            f"--nproc-per-node={ranks} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
        )
        arguments = torchrun.parse_args([*options.split(), f"--log-dir={folder}", "-m", "kinoloom.train"])
        arguments.training_script_args = list(argv)  # Parsed, our --nproc would pass for one of its options.
        try:
            torchrun.run(arguments)
        except SignalException as error:
            if error.sigval == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise TrainError(f"stopped by {error.sigval.name}; run the command again to resume") from None
        except ChildFailedError as error:
            for path in sorted(Path(folder).glob("error-*")):
                status, _, message = path.read_text(encoding="utf-8").partition("\n")
                raise (UsageError if status == str(UsageError.status) else TrainError)(message) from None
            rank, failure = error.get_first_failure()
            cause = failure.signal_name() if failure.exitcode < 0 else f"exit status {failure.exitcode}"
            raise TrainError(f"rank {rank} ended with {cause}; run the command again to resume") from None
        finally:
            del os.environ[_LAUNCHER]


def follow_launcher() -> None:
    """End this rank when its launcher is gone. Otherwise it would outlive a SIGKILL, and train on unseen."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.05)
        os._exit(1)

    if _LAUNCHER in os.environ:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # The launcher reports an interrupt, once.
        threading.Thread(
            target=watch, args=(int(os.environ[_LAUNCHER].partition(":")[0]),), daemon=True
        ).start()


def hand_to_launcher(error: TrainError) -> bool:
    """Leave an error for our launcher to print. False where there is none, or it cannot be reached."""
    if _LAUNCHER not in os.environ:
        return False
    folder = Path(os.environ[_LAUNCHER].partition(":")[2])
    try:
        note = folder / f"rank-{os.getpid()}"
        note.write_text(f"{error.status}\n{error}", encoding="utf-8", errors="replace")
        note.rename(folder / f"error-{time.time_ns()}")
    except OSError:
        return False
    return True
