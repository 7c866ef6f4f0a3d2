"""Requests to save and stop: a scheduler's signal, or the end of the time budget."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def catching(
    handle: Callable[[signal.Signals], object], signals: Sequence[signal.Signals] = SIGNALS
) -> Iterator[None]:
    """Send `signals` to `handle` inside the block. Outside the main thread this does nothing."""
    caught = signals if threading.current_thread() is threading.main_thread() else ()
    before = {each: signal.signal(each, lambda number, _: handle(signal.Signals(number))) for each in caught}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)


class StopRequest:
    """Whether this rank was asked to stop. The loop asks all after each step, so that they stop together."""

    def __init__(self, max_minutes: float | None) -> None:
        self._max_minutes, self._began = max_minutes, time.monotonic()
        self._signal = ""

    def note(self, received: signal.Signals) -> None:
        self._signal = received.name

    @property
    def reason(self) -> str:
        if self._max_minutes and time.monotonic() - self._began >= 60 * self._max_minutes:
            return self._signal or f"train.max_minutes = {self._max_minutes:g}"
        return self._signal
