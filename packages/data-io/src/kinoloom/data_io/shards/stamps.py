"""Tells whether a dataset has changed between two runs, without reading its data."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..episode import Dataset
from ..errors import StorageError
from ..files import stamp_or_absent, user_cache

_PICTURES = (".mp4", ".mkv", ".webm", ".png", ".jpg", ".jpeg")
_LOGS = (".log", ".out", ".err")
"""A command that runs in the dataset's folder may be writing to one."""


def stamps(dataset: Dataset, *, pictures: bool) -> Iterator[object]:
    """What the reader made of the files, which a name from the catalogue changes too, and their stamps."""
    yield dataset.format, dataset.fps, dataset.cameras, dataset.columns
    yield dataset.action_columns, dataset.state_columns, dataset.lengths.tolist()
    yield from _files(dataset.path, _LOGS if pictures else _LOGS + _PICTURES, {user_cache().resolve()})
    for index in range(len(dataset)) if pictures else ():  # A manifest's videos may lie anywhere.
        try:
            episode = dataset[index]
            yield [episode.fingerprint(camera) for camera in episode.cameras]
        except StorageError:
            raise
        except Exception as error:  # The shard meets it again, and reports it.
            yield str(error)


def _files(path: Path, ignored: tuple[str, ...], seen: set[Path]) -> Iterator[str]:
    with suppress(OSError):  # What cannot be listed cannot be read either.
        if not path.is_dir():
            yield stamp_or_absent(path)
        elif (real := path.resolve()) not in seen:
            seen.add(real)
            for child in sorted(path.iterdir(), key=lambda child: child.name):
                is_hidden_folder = child.name.startswith(".") and child.is_dir()
                if not is_hidden_folder and not child.name.lower().endswith(ignored):
                    yield from _files(child, ignored, seen)
