"""Tells whether a dataset has changed between two runs, without reading its data."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .episode import Dataset
from .errors import StorageError
from .files import stamp, user_cache
from .storage import scandir

_PICTURES = (".mp4", ".mkv", ".webm", ".png", ".jpg", ".jpeg")
_LOGS = (".log", ".out", ".err")
"""A command that runs in the dataset's folder may be writing to one."""


def dataset_stamps(dataset: Dataset, *, pictures: bool) -> Iterator[object]:
    """What the reader made of the files, which a name from the catalogue changes too, and their stamps."""
    yield dataset.format, dataset.fps, dataset.cameras, dataset.columns
    yield dataset.action_columns, dataset.state_columns, dataset.lengths.tolist()
    yield from file_stamps(dataset.path, user_cache(), pictures=pictures)
    for index in range(len(dataset)) if pictures else ():  # A manifest's videos may lie anywhere.
        try:
            episode = dataset[index]
            yield [episode.fingerprint(camera) for camera in episode.cameras]
        except StorageError:
            raise
        except Exception as error:  # Whoever goes on to read the episode meets it again, and reports it.
            yield str(error)


def file_stamps(root: Path, cache: Path, *, pictures: bool) -> Iterator[str]:
    """One for each file at or under `root`, but for those in hidden folders or in `cache`."""
    if root.is_dir():
        yield from _walk(root, _LOGS if pictures else _LOGS + _PICTURES, {cache.resolve()})
    else:  # Where a web server lists nothing, a change could not be told, so nothing is reused.
        yield stamp(root) if root.exists() else secrets.token_hex()


def _walk(folder: Path, ignored: tuple[str, ...], seen: set[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    entries = []
    with suppress(OSError), scandir(folder) as listing:  # What cannot be listed cannot be read either.
        for entry in listing:
            with suppress(OSError):  # A link that leads to itself.
                entries.append((entry.is_dir(), entry.name))
    for is_folder, name in sorted(entries):
        if is_folder and not name.startswith("."):
            yield from _walk(folder / name, ignored, seen)
        elif not is_folder and not name.lower().endswith(ignored):
            with suppress(OSError):  # A dangling link.
                yield stamp(folder / name)
