"""Gathers the ranks' results without sending their videos to every rank."""

import io
import pickle
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .world import World

T = TypeVar("T")


class Spool:
    """Each rank writes its own videos to the run folder. The others map them, and read what they use."""

    def __init__(self, folder: Path, world: World) -> None:
        self._folder, self._world = folder, world
        self._written: list[Path] = []

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Its videos can be read until `close`."""
        if self._world.size == 1:
            return [value]
        buffer = io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": self._put})(buffer)
        with self._world.synchronized_errors():
            pickler.dump(value)
        parts = self._world.gather(buffer.getvalue())
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": self._map})
        with self._world.synchronized_errors():
            values = [unpickler(io.BytesIO(part)).load() for part in parts]
        return values

    def close(self) -> None:
        while self._written:
            with suppress(OSError):
                self._written.pop().unlink()

    def _put(self, value: object) -> str | None:
        if not (isinstance(value, np.ndarray) and value.ndim == 4 and value.size):
            return None
        self._written.append(path := self._folder / f".video.partial-{secrets.token_hex(8)}.npy")
        np.save(path, value)
        return path.name

    def _map(self, name: str) -> Any:
        return np.load(self._folder / name, mmap_mode="r")
