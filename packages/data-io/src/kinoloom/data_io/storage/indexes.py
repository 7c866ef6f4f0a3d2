"""What is slow to learn about a dataset, kept in the user's cache, since datasets are often read-only."""

import hashlib
import zipfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.files import atomic_write, locked, user_cache

FORMAT_VERSION = 1
_CACHE_KEY = "_seal"
"""The array in which a stored index keeps its cache key."""

Arrays = dict[str, NDArray[Any]]


def cached_index(
    kind: str,
    source: Path,
    fingerprints: Iterable[str],
    build: Callable[[], Arrays],
    keep: Callable[[Arrays], bool] = lambda arrays: True,
) -> Arrays:
    """The arrays that `build` gives for `source`, built again only when the `fingerprints` change.

    `kind` names the reader and the version of its arrays, as in "rlds-1". Where the cache cannot be
    written, the index is built every time. So is one not to `keep`, such as after an error that may pass.
    """
    path = user_cache() / "indexes" / f"{kind}-{_digest([str(source)])}.v{FORMAT_VERSION}.npz"
    cache_key = _digest(fingerprints)
    if (arrays := _stored(path, cache_key)) is not None:
        return arrays
    with ExitStack() as stack:
        with suppress(OSError):  # Of the ranks on a machine, one builds it and the others wait.
            stack.enter_context(locked(lock := path.with_suffix(".lock")))
            stack.callback(_discard, lock)
        if (arrays := _stored(path, cache_key)) is not None:
            return arrays
        if keep(arrays := build()):
            stored: dict[str, Any] = arrays | {_CACHE_KEY: np.array(cache_key)}
            with suppress(OSError), atomic_write(path) as partial:
                np.savez(partial, **stored)
    return arrays


def _discard(lock: Path) -> None:
    with suppress(OSError):
        lock.unlink()


def _stored(path: Path, cache_key: str) -> Arrays | None:
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        path.open("rb") as file,
        np.load(file, allow_pickle=False) as stored,
    ):
        if stored[_CACHE_KEY] == cache_key:
            return {name: stored[name] for name in stored.files if name != _CACHE_KEY}
    return None


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for text in texts:
        digest.update(text.encode(errors="surrogateescape") + b"\0")
    return digest.hexdigest()
