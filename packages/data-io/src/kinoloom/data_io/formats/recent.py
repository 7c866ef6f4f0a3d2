"""Arrays that were slow to get, kept for each process up to a total size."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

_ENTRY_BYTES = 512
"""About what a key and an array cost besides their data."""


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Array = TypeVar("_Array", bound=_Sized)


class Recent(Generic[_Array]):
    """Safe among threads and across a fork. Make one for a module, since it is never collected."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._arrays: OrderedDict[Hashable, _Array] = OrderedDict()
        self._bytes = 0
        self._lock = lock = threading.Lock()
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def get(self, key: Hashable, make: Callable[[], _Array]) -> _Array:
        """The array is shared, so callers must not change it."""
        with self._lock:
            if key in self._arrays:
                self._arrays.move_to_end(key)
                return self._arrays[key]
        array = make()
        with self._lock:
            if key not in self._arrays:
                while self._arrays and self._bytes + array.nbytes > self._max_bytes:
                    self._bytes -= self._arrays.popitem(last=False)[1].nbytes + _ENTRY_BYTES
                self._arrays[key] = array
                self._bytes += array.nbytes + _ENTRY_BYTES
        return array
