"""The two columns that every sample asks about, and that seldom say much: `task_index` and `timestamp`.

What they say of a shared file is small enough to keep, so from its second episode on they cost no read.
"""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from .parquet import runs_in
from .tables import EpisodeRows, Tables, whole_column


class Bookkeeping:
    def __init__(self, tables: Tables, fps: float) -> None:
        self._tables, self._fps = tables, fps
        self._first_asked: dict[str, int] = {}

    def task_changes(self, place: EpisodeRows) -> list[tuple[int, int]]:
        """(step, `task_index`) wherever that takes a new value, from step 0 on."""
        if found := self._in_busy_file(place):
            path, fingerprint, start = found
            with suppress(DatasetError):  # The fault may lie in another episode.
                rows, numbers = _task_runs(path, fingerprint)
                first, stop = rows.searchsorted([start + 1, start + place.length]).tolist()
                return [(max(int(rows[n]) - start, 0), numbers[n].item()) for n in range(first - 1, stop)]
        steps, numbers = runs_in(self._tables.read(place, "task_index"))
        return list(zip(steps.tolist(), numbers.tolist(), strict=True))

    def timestamps_s(self, place: EpisodeRows) -> NDArray[np.float64]:
        if found := self._in_busy_file(place):
            with suppress(DatasetError):
                dtype, others = _own_clocks(*found[:2], self._fps)
                if place.episode_id not in others:
                    return (np.arange(place.length) / self._fps).astype(dtype).astype(np.float64)
        return self._tables.read(place, "timestamp").reshape(-1).astype(np.float64)

    def _in_busy_file(self, place: EpisodeRows) -> tuple[str, str, int] | None:
        found = self._tables.shared_start(place) if place.length else None
        is_busy = found and self._first_asked.setdefault(found[0], place.episode_id) != place.episode_id
        return found if is_busy else None


@lru_cache(maxsize=1024)
def _task_runs(path: str, fingerprint: str) -> tuple[NDArray[np.int64], NDArray[Any]]:
    return runs_in(whole_column(path, fingerprint, "task_index")[0])


@lru_cache(maxsize=1024)
def _own_clocks(path: str, fingerprint: str, fps: float) -> tuple[np.dtype[Any], frozenset[int]]:
    """The dtype of a file's timestamps, and the episodes in which they are not the step over the rate."""
    column, runs = whole_column(path, fingerprint, "timestamp")
    times = column.reshape(len(column), -1)[:, 0]
    usual = (np.arange(len(times)) / fps).astype(times.dtype)
    starts = ((number, *ranges[0]) for number, ranges in runs.items())
    return times.dtype, frozenset(
        n for n, start, stop in starts if (times[start:stop] != usual[: stop - start]).any()
    )
