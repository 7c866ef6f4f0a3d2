"""A rank's side of `launch.py`. The two talk through files in a temporary folder."""

import os
import signal
import threading
import time
from pathlib import Path

from kinoloom.runtime.files import discard_unfinished

from ..errors import HungRankError, LostRankError, TrainError
from .stopping import SIGNALS

LAUNCHER = "KINOLOOM_LAUNCHER"
"""Set for the ranks that we start: the launcher's process id, a colon, and a folder for notes."""

POLL_S = 0.05


def link_to_launcher() -> None:
    """Take this rank's signals from its launcher, and end with it, or it would train on after a SIGKILL."""
    if LAUNCHER not in os.environ:
        return
    launcher, _, name = os.environ[LAUNCHER].partition(":")
    folder, awaited = Path(name), set(SIGNALS)

    def watch() -> None:
        while os.getppid() == int(launcher) and not (folder / "abandoned").exists():
            for each in [each for each in awaited if (folder / each.name).exists()]:
                awaited.remove(each)
                if signal.getsignal(each) == signal.SIG_DFL:
                    discard_unfinished()
                os.kill(os.getpid(), each)
            time.sleep(POLL_S)
        discard_unfinished()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The launcher reports an interrupt, once.
    try:
        (folder / f"pid-{os.getpid()}").touch()
        (folder / "started").touch()
    except FileNotFoundError:  # The launcher gave up while this rank was starting.
        os._exit(1)
    threading.Thread(target=watch, daemon=True).start()


def hand_to_launcher(error: TrainError) -> bool:
    """Leave an error for our launcher to print. False where there is none, or it cannot be reached."""
    if LAUNCHER not in os.environ:
        return False
    folder = Path(os.environ[LAUNCHER].partition(":")[2])
    try:
        note = folder / f"rank-{os.getpid()}"
        note.write_text(f"{error.status}\n{error}", encoding="utf-8", errors="replace")
        lost = isinstance(error, LostRankError)
        note.rename(folder / (f"lost-{os.environ['RANK']}" if lost else f"error-{time.time_ns()}"))
        if isinstance(error, HungRankError):
            (folder / "hung").touch()
    except OSError:
        return False
    return True
