"""The statistics of a dataset's state and actions, computed once and shared by all copies."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom import norm_stats
from kinoloom.data_io import Dataset, DatasetError, compute_statistics
from kinoloom.data_io.identity import number_digests
from kinoloom.data_io.sampling import Rows
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import say

from ..errors import cause_of

_VERSION = 3
"""Rises when the same numbers would give other statistics."""

_LAYOUT = "lerobot"
"""This layout keeps the count, the range and the quantiles, under the dataset's own column names."""


def statistics_file(
    dataset: Dataset, cache_dir: Path, options: Mapping[str, Any], *, skip_bad: bool = False
) -> bytes:
    """The content of a file that `norm_stats.load` reads. `skip_bad` leaves out episodes with bad numbers."""
    path = cache_dir / "statistics" / f"{_key(dataset, options, skip_bad=skip_bad)}.json"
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


def _key(dataset: Dataset, options: Mapping[str, Any], *, skip_bad: bool) -> str:
    """A digest of the numbers that the statistics are of, and of how they are counted."""
    numbers, episodes = number_digests(dataset), options.get("episodes", slice(None))
    columns = {name: dataset.labels.get(name) for name in (*dataset.state_columns, *dataset.action_columns)}
    facts = [dataset.fact(key).value for key in ("filler", "executed", "observation", "failed")]
    choices = [_VERSION, dataset.state_columns, columns, facts, skip_bad]
    choices += [option for option in options.items() if option[0] != "episodes"] + ["episodes" in options]
    digest = hashlib.blake2b(ascii(choices).encode(), digest_size=16)
    digest.update(numbers.state[episodes].tobytes() + numbers.actions[episodes].tobytes())
    if flag := dataset.fact("executed").value:
        digest.update(number_digests(dataset, [flag]).state[episodes].tobytes())
    return digest.hexdigest()
