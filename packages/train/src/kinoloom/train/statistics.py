"""The statistics of a dataset's state and actions, computed once and shared by all runs on it."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kinoloom import norm_stats
from kinoloom.data_io import Dataset, DatasetError, compute_statistics
from kinoloom.data_io.files import stamp, write_text
from kinoloom.data_io.rows import Rows
from kinoloom.data_io.storage import is_remote
from kinoloom.data_io.terminal import say

from .errors import cause_of

_VERSION = 2
"""Rises when the same files would give other statistics."""

_LAYOUT = "lerobot"
"""It keeps the count, the range and the quantiles, under the dataset's own column names."""

_PICTURES = (".mp4", ".mkv", ".webm", ".png", ".jpg", ".jpeg")


def statistics_file(
    dataset: Dataset, cache_dir: Path, options: Mapping[str, Any], *, skip_bad: bool = False
) -> bytes:
    """The content of a file that `norm_stats.load` reads. `skip_bad` leaves out episodes with bad numbers."""
    choices = [] if dataset.entry is None else [*dataset.state_columns, *dataset.action_columns]
    choices += ["skip_bad"] if skip_bad else []
    choices += map(repr, options.items())
    path = cache_dir / "statistics" / f"{_fingerprint(dataset.path, cache_dir, choices)}.json"
    with suppress(OSError, ValueError):  # Absent or damaged, it is made again.
        norm_stats.load(path)
        return path.read_bytes()
    say(f"computing the statistics of {dataset.path}")
    try:
        if skip_bad:
            options = {**options, "episodes": _sound(dataset, options.get("episodes", range(len(dataset))))}
        stats = compute_statistics(dataset, **options, quantiles=norm_stats.LAYOUTS[_LAYOUT])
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


def _sound(dataset: Dataset, episodes: Iterable[int]) -> list[int]:
    sound, rows = [], Rows(dataset, finite=True)
    for index in episodes:
        try:
            rows.of(index)
            sound.append(index)
        except DatasetError as error:
            say(f"left out of the statistics: {error}")
    return sound


def _fingerprint(root: Path, cache_dir: Path, choices: list[str]) -> str:
    """Changes with any file of the dataset that could hold numbers."""
    stamps = [str(_VERSION), str(root), *choices]
    stamps += _remote_stamps(root) if is_remote(root) else _local_stamps(root, cache_dir)
    return hashlib.blake2b("\n".join(stamps).encode(errors="surrogateescape"), digest_size=16).hexdigest()


def _remote_stamps(path: Path) -> Iterator[str]:
    if path.is_dir():
        for child in path.iterdir():
            is_picture = child.name.lower().endswith(_PICTURES)
            if not is_picture and not (child.name.startswith(".") and child.is_dir()):
                yield from _remote_stamps(child)
    else:  # Where a web server lists nothing, a change could not be told, so nothing is reused.
        yield stamp(path) if path.exists() else secrets.token_hex()


def _local_stamps(root: Path, cache_dir: Path) -> Iterator[str]:
    if root.is_file():
        yield stamp(root)
    seen = {os.path.realpath(cache_dir)}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            if not name.lower().endswith(_PICTURES):
                with suppress(FileNotFoundError):  # A dangling link.
                    yield stamp(f"{folder}/{name}")
