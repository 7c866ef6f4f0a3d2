"""Turns Ctrl-C, SIGTERM and a closed terminal into one `KeyboardInterrupt`, so that a command tidies up."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_S = 0.02

_PATIENCE_S = 3.0
"""A signal repeated sooner would only cut the tidying short. A later one is a way out of a hang."""


class Interruption:
    """Only the main thread can catch signals; in another this does nothing."""

    def __init__(self, signals: Sequence[signal.Signals] = SIGNALS) -> None:
        self._signals = signals
        self.by: signal.Signals | None = None
        self._since = 0.0
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        self._unraisable = sys.unraisablehook
        if threading.current_thread() is threading.main_thread():
            sys.unraisablehook = self._lost
            for each in self._signals:
                if signal.getsignal(each) not in (signal.SIG_IGN, None):  # As under nohup.
                    self._catch(each, self._received)
        return self

    def __exit__(self, *_: object) -> None:
        if signal.SIGALRM in self._handlers:
            signal.setitimer(signal.ITIMER_REAL, 0)
        sys.unraisablehook = self._unraisable
        for each, handler in self._handlers.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)

    def _catch(self, number: signal.Signals, handler: Callable[[int, FrameType | None], None]) -> None:
        self._handlers.setdefault(number, signal.signal(number, handler))

    def _received(self, number: int, frame: FrameType | None) -> None:
        if self.by is None:
            self.by, self._since = signal.Signals(number), time.monotonic()
            self._raise(number, frame)
        elif time.monotonic() - self._since > _PATIENCE_S:
            self._since = time.monotonic()
            raise KeyboardInterrupt

    def _raise(self, number: int, frame: FrameType | None) -> None:
        """An import is left to end: numpy would report a broken install, and torch abort the process."""
        if any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
            self._retry()
        else:
            self._since = time.monotonic()
            raise KeyboardInterrupt

    def _retry(self) -> None:
        self._catch(signal.SIGALRM, self._raise)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_S)

    def _lost(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python prints and forgets what is raised inside a finalizer."""
        if self.by is None:
            self._unraisable(unraisable)
        elif unraisable.exc_type is KeyboardInterrupt:
            self._retry()
