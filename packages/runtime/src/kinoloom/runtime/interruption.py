"""Turns Ctrl-C, SIGTERM and a closed terminal into one `KeyboardInterrupt`, so that a command tidies up."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader
from types import FrameType
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_S, _FORGOTTEN_S = 0.02, 0.5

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
        stack = [each for each, _ in traceback.walk_stack(frame)]
        importing = [each for each in stack if "importlib._bootstrap" in each.f_code.co_filename]
        if any(isinstance(each.f_locals.get("self"), ExtensionFileLoader) for each in importing):
            self._later(self._raise, _RETRY_S)  # Torch would abort the process while it sets itself up.
            return
        if importing:
            self._later(self._raise_if_forgotten, _FORGOTTEN_S)
        self._since = time.monotonic()
        raise KeyboardInterrupt

    def _raise_if_forgotten(self, number: int, frame: FrameType | None) -> None:
        """A library may take the interrupt for an optional import that failed, and go on."""
        if sys.exception() is None:
            self._raise(number, frame)

    def _later(self, handler: Callable[[int, FrameType | None], None], delay_s: float) -> None:
        self._catch(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, delay_s)

    def _lost(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python prints and forgets what is raised inside a finalizer."""
        if self.by is None:
            self._unraisable(unraisable)
        elif unraisable.exc_type is KeyboardInterrupt:
            self._later(self._raise, _RETRY_S)
