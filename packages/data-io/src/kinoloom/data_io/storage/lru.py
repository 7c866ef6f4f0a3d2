"""Arrays that were slow to get, kept for each process up to a total size."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

_ENTRY_BYTES = 512
"""About what a key and an array cost besides their data."""


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Array = TypeVar("_Array", bound=_Sized)

_ALL: list["LruCache[Any]"] = []


def sweep_caches() -> None:
    """Sweep every `LruCache`, for work that visits each episode once."""
    for cache in _ALL:
        cache.sweep()


class LruCache(Generic[_Array]):
    """Keeps the most recently used arrays up to a total size, safely among threads and across a fork.

    It is never collected, so make one for a module and not for an object.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._arrays: OrderedDict[Hashable, _Array] = OrderedDict()
        self._bytes = 0
        self._stale: set[Hashable] = set()
        _ALL.append(self)
        self._lock = lock = threading.Lock()
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def get(self, key: Hashable, make: Callable[[], _Array]) -> _Array:
        """The array under `key`, from `make` if it is not kept. It is shared, so do not change it."""
        if (kept := self.find(key)) is not None:
            return kept
        array = make()
        with self._lock:
            self._stale.discard(key)
            if key not in self._arrays:
                while self._arrays and self._bytes + array.nbytes > self._max_bytes:
                    self._bytes -= self._arrays.popitem(last=False)[1].nbytes + _ENTRY_BYTES
                self._arrays[key] = array
                self._bytes += array.nbytes + _ENTRY_BYTES
        return array

    def find(self, key: Hashable) -> _Array | None:
        """The array under `key`, or None if it is not kept."""
        with self._lock:
            if key in self._arrays:
                self._arrays.move_to_end(key)
                self._stale.discard(key)
            return self._arrays.get(key)

    def sweep(self) -> None:
        """Drop what was not used since the last sweep."""
        with self._lock:
            for key in self._stale & self._arrays.keys():
                self._bytes -= self._arrays.pop(key).nbytes + _ENTRY_BYTES
            self._stale = set(self._arrays)
