"""Keeps what was read of every episode until a file of the dataset changes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from kinoloom.runtime.terminal import progress

from ..editing import EditedDataset
from ..episode import Dataset
from ..storage import map_concurrently
from ..storage.fingerprints import fingerprint_or_absent
from ..storage.indexes import cached_index

_KIND = "identity-2"
_QUIET_EPISODES = 2000

_KNOWN: WeakKeyDictionary[Dataset, dict[str, Any]] = WeakKeyDictionary()
"""What this process has learnt of each open dataset."""


def remembered(
    dataset: Dataset, choice: str, build: Callable[[], NDArray[Any]], also: Iterable[str] = ()
) -> NDArray[Any]:
    """The array that `build` gives for a dataset, from the user's cache where it lies there.

    `choice` says what is built, and from which of the columns and cameras. `also` has further fingerprints.
    """
    if (fingerprint := _fingerprint(dataset)) is None:
        return build()
    place = dataset.path / xxh3_64_hexdigest(ascii((choice, [*_edits(dataset)])).encode())
    return cached_index(_KIND, place, [fingerprint, *also], lambda: {"rows": build()})["rows"]


def episode_table(
    dataset: Dataset,
    choice: str,
    read: Callable[[list[int]], Sequence[Any]],
    *,
    at_once: int = 1,
    also: Callable[[], Iterable[str]] = tuple,
) -> NDArray[np.uint64]:
    """A row for each episode, from `read` of `at_once` episodes at a time.

    A row of zeros stands for an episode that cannot be read. As that may pass, it is tried again whenever
    the dataset is opened.
    """

    def rows_of(episodes: list[int]) -> NDArray[np.uint64]:
        blocks = [episodes[start : start + at_once] for start in range(0, len(episodes), at_once)]
        rows: list[Any] = []
        with progress("identifying episodes", len(episodes), show=len(episodes) > _QUIET_EPISODES) as advance:
            for block in map_concurrently(read, blocks, dataset.path):
                rows += block
                advance(len(rows), "")
        return np.array(rows, np.uint64).reshape(len(rows), -1 if rows else 1)

    known = _KNOWN.setdefault(dataset, {})
    if choice not in known:
        built = []

        def build() -> NDArray[np.uint64]:
            built.append(True)
            return rows_of(list(range(len(dataset))))

        table = known[choice] = remembered(dataset, choice, build, also())
        if not built and (unread := np.flatnonzero(table[:, 0] == 0).tolist()):
            table[unread] = rows_of(unread)
    rows: NDArray[np.uint64] = known[choice]
    return rows


def _fingerprint(dataset: Dataset) -> str | None:
    """Changes with any file that the dataset is read from. None where that cannot be told."""
    known = _KNOWN.setdefault(dataset, {})
    if "" not in known:
        origins = [_fingerprint(origin) for origin, _ in dataset.origins()]
        parts = origins or dataset.fingerprints()
        if parts is None or None in origins:
            known[""] = None
        elif len(origins) == 1 and not dataset.source_paths:
            known[""] = origins[0]
        else:
            edit_list = fingerprint_or_absent(dataset.path) if dataset.source_paths else ""
            text = "\n".join([edit_list, *filter(None, parts)]).encode(errors="surrogateescape")
            known[""] = xxh3_128_hexdigest(text + dataset.lengths.tobytes())
    fingerprint: str | None = known[""]
    return fingerprint


def _edits(dataset: Dataset) -> Iterator[object]:
    """What the reader and its views make of the files. A choice of columns and cameras changes none."""
    for origin, kept in dataset.origins():
        yield from _edits(origin)
        if len(kept) != len(origin):  # A filter's choice depends on more than the files.
            yield xxh3_64_hexdigest(kept.tobytes())
    if type(dataset) is not EditedDataset:
        yield type(dataset).__name__, sorted(map(repr, dataset.meaning.items()))
