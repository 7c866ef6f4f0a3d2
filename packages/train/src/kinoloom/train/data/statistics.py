"""The statistics of a dataset's state and actions, computed once and shared by all runs on it."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom import norm_stats
from kinoloom.data_io import Dataset, DatasetError, compute_statistics
from kinoloom.data_io.sampling import Rows
from kinoloom.data_io.storage.fingerprints import folder_fingerprints
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import say

from ..errors import cause_of

_VERSION = 2
"""Rises when the same files would give other statistics."""

_LAYOUT = "lerobot"
"""This layout keeps the count, the range and the quantiles, under the dataset's own column names."""


def statistics_file(
    dataset: Dataset, cache_dir: Path, options: Mapping[str, Any], *, skip_bad: bool = False
) -> bytes:
    """The content of a file that `norm_stats.load` reads. `skip_bad` leaves out episodes with bad numbers."""
    choices = [repr((dataset.state_columns, dataset.action_columns))]
    choices += ["skip_bad"] if skip_bad else []
    choices += map(repr, options.items())
    path = cache_dir / "statistics" / f"{_fingerprint(dataset.path, cache_dir, choices)}.json"
    if not dataset.reads_outside:  # The fingerprint would miss a change to the files outside.
        with suppress(OSError, ValueError):  # Absent or damaged, it is made again.
            norm_stats.load(path)
            return path.read_bytes()
    say(f"computing the statistics of {'the chunks of ' * ('chunk_steps' in options)}{dataset.path}")
    try:
        stats = _computed(dataset, options, skip_bad=skip_bad)
    except DatasetError as error:
        if options:
            raise
        raise DatasetError(f"{error} (to train without statistics, set data.statistics = false)") from error
    text = norm_stats.dumps(stats, _LAYOUT)
    try:
        write_text(path, text)
    except OSError as error:
        say(f"warning: {cache_dir} cannot keep the statistics ({cause_of(error)}); set another cache.dir")
    return text.encode()


def side_by_side(
    stats: Mapping[str, norm_stats.NormStats], columns: Sequence[str], *, per_step: bool = False
) -> norm_stats.NormStats | None:
    """The statistics of the columns as those of one, or None if there are none."""
    if not columns:
        return None
    leading = stats[columns[0]].mean.shape[:1] if per_step else ()
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(stats[each], name).reshape(*leading, -1) for each in columns], -1)
        for name in ("mean", "std", "min", "max", "q01", "q99")
    }
    return norm_stats.NormStats(**joined)


def _computed(
    dataset: Dataset, options: Mapping[str, Any], *, skip_bad: bool
) -> dict[str, norm_stats.NormStats]:
    """Episodes are tried one by one only once the quick pass over all of them has failed."""
    compute = partial(compute_statistics, dataset, **options, quantiles=norm_stats.LAYOUTS[_LAYOUT])
    try:
        return compute()
    except DatasetError:
        if not skip_bad:
            raise
    return compute(episodes=_readable(dataset, options.get("episodes", range(len(dataset)))))


def _readable(dataset: Dataset, episodes: Iterable[int]) -> list[int]:
    readable, rows = [], Rows(dataset, finite=True)
    for index in episodes:
        try:
            rows.of(index)
            readable.append(index)
        except DatasetError as error:
            say(f"left out of the statistics: {error}")
    return readable


def _fingerprint(root: Path, cache_dir: Path, choices: list[str]) -> str:
    """Changes with any file of the dataset that could hold numbers."""
    parts = [str(_VERSION), str(root), *choices, *folder_fingerprints(root, cache_dir, pictures=False)]
    return hashlib.blake2b("\n".join(parts).encode(errors="surrogateescape"), digest_size=16).hexdigest()
