"""Turns Ctrl-C, SIGTERM and a closed terminal into one `KeyboardInterrupt`, so that a command tidies up."""

import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_RAISE_AGAIN_S = 0.5
"""How often the interrupt is raised again if it was lost, as in a finalizer or in an optional import."""
_PATIENCE_S = 3.0
"""A signal repeated sooner would only cut the tidying short. A later one is a way out of a hang."""


class Interruption:
    """A context in which `signals` raise `KeyboardInterrupt`. Outside the main thread it does nothing."""

    def __init__(self, signals: Sequence[signal.Signals] = SIGNALS) -> None:
        self.received: signal.Signals | None = None
        """The first signal that came."""
        self._signals = signals
        self._received_at = 0.0
        self._old_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        self._old_unraisable_hook = sys.unraisablehook
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                    self._old_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self.received:
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.unraisablehook = self._old_unraisable_hook
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
            sys.unraisablehook = lambda _: None  # It would print an interrupt that lands in a finalizer.
            self._old_handlers[signal.SIGALRM] = signal.signal(signal.SIGALRM, self._on_alarm)
            signal.setitimer(signal.ITIMER_REAL, _RAISE_AGAIN_S, _RAISE_AGAIN_S)
            _interrupt()
        elif time.monotonic() - self._received_at > _PATIENCE_S:
            self._received_at = time.monotonic()
            raise KeyboardInterrupt

    def _on_alarm(self, *_: object) -> None:
        if sys.exception() is None:  # Otherwise the command is tidying up.
            _interrupt()


def _interrupt() -> None:
    """Raise now, or leave it to the alarm if torch is loading its native module, which would abort."""
    if "torch" not in sys.modules or "torch._C" in sys.modules:
        raise KeyboardInterrupt
