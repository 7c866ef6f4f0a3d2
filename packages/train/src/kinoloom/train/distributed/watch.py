"""Ends a run in which a rank hangs, and names that rank.

A rank that waits for another is in native code, so threads do the work. Each second, every rank posts how
many collectives it has begun. A frozen rank posts nothing. A stuck one has begun fewer than those that wait.
"""

import itertools
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch.distributed as dist

from kinoloom.runtime.files import discard_unfinished
from kinoloom.runtime.terminal import say

from ..errors import HungRankError
from .launcher_link import hand_to_launcher
from .stopping import SIGNALS

PATIENCE_S = 6 * 3600
"""How long ranks wait for one that works alone, as when it prepares the data."""

_AFTER_A_SIGNAL_S = 20
"""Once the run is asked to stop, a frozen rank is given up this soon. Schedulers kill after 30 seconds."""

_POSTS_READ_A_SECOND = 250
"""A rank reads the posts of all ranks, so with more than this many it does so less often."""


class Watch:
    """This rank's watch over all ranks, until `close`."""

    def __init__(self, timeout_minutes: float) -> None:
        self._minutes, self._rank, self._size = timeout_minutes, dist.get_rank(), dist.get_world_size()
        self._period_s = min(max(self._size / _POSTS_READ_A_SECOND, 1.0), 6 * timeout_minutes)
        self._stepping, self._closed, self._stack = False, threading.Event(), ExitStack()
        self._posts = [(0, 0)] * self._size
        """For each rank, the number of its newest post, and the collectives that it had begun."""
        assert dist.group.WORLD is not None
        store: Any = dist.group.WORLD.get_group_store()
        self._signals, noted = os.pipe()
        self._stack.callback(os.close, noted)
        if threading.current_thread() is threading.main_thread():
            os.set_blocking(noted, False)  # Python's own handlers do not run while the rank waits.
            self._stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(noted))
        # The store may hang too, so the thread that judges never touches it.
        poster = threading.Thread(target=self._post, args=(store.clone(),), daemon=True)
        self._stack.callback(poster.join, 2)
        poster.start()
        threading.Thread(target=self._judge, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._stack.close()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """The ranks keep in step within the block, so one that stays behind for the timeout is stuck."""
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False

    def behind(self) -> list[int]:
        """The ranks that others are waiting for."""
        begun = [count for _, count in self._posts]
        return [rank for rank, count in enumerate(begun) if count == min(begun) < max(begun)]

    def _post(self, store: Any) -> None:
        keys = [f"watch/{rank}" for rank in range(self._size)]
        with suppress(RuntimeError):  # The store has ended with its rank, whose posts then stand still.
            for key in keys:
                store.compare_set(key, "", "0 0")  # Reading would wait for a key that is not there.
            for number in itertools.count(1):
                store.set(keys[self._rank], f"{number} {_collectives_begun()}")
                self._posts = [(int(n), int(count)) for n, count in map(bytes.split, store.multi_get(keys))]
                if self._closed.wait(self._period_s):
                    return

    def _judge(self) -> None:
        timeout_s, setting = 60 * self._minutes, f"parallel.timeout_minutes = {self._minutes:g}"
        seen, silent_s, still_s = self._posts, [0.0] * self._size, 0.0
        most_silent_s, limit = timeout_s, setting
        while not self._closed.is_set():
            began = time.monotonic()
            noted = select.select([self._signals], [], [], self._period_s)[0] and os.read(self._signals, 512)
            if set(noted) & set(SIGNALS) and timeout_s > _AFTER_A_SIGNAL_S:
                most_silent_s, limit = _AFTER_A_SIGNAL_S, f"{_AFTER_A_SIGNAL_S} s, when asked to stop"
            # Time in which this rank was itself suspended, as with the whole job, counts against no other.
            passed, posts = min(time.monotonic() - began, 2 * self._period_s), self._posts
            silent_s = [
                (s + passed) * (old == new) for s, old, new in zip(silent_s, seen, posts, strict=True)
            ]
            still_s = (still_s + passed) * ([count for _, count in seen] == [count for _, count in posts])
            seen = posts
            if silent := [rank for rank, seconds in enumerate(silent_s) if seconds > most_silent_s]:
                # Where not even its own posts come back, it is the store that hangs, on rank 0's machine.
                self._end(HungRankError.of([0] if self._rank in silent else silent, limit))
            if still_s > (timeout_s if self._stepping else PATIENCE_S) and (stuck := self.behind()):
                self._end(
                    HungRankError.of(stuck, setting if self._stepping else f"{PATIENCE_S // 3600} hours")
                )
        os.close(self._signals)

    def _end(self, error: HungRankError) -> None:
        if not self._closed.is_set():
            if not hand_to_launcher(error):
                say(f"train (rank {self._rank}): {error}")
            discard_unfinished()
            os._exit(error.status)


def _collectives_begun() -> int:
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    begun = 0
    for group in groups:
        with suppress(RuntimeError):  # A backend may keep no count, which must not pass for a frozen rank.
            begun += group._get_sequence_number_for_group()
    return begun
