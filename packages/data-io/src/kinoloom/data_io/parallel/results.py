"""The results of finished shards, in the user's cache, since datasets are often read-only.

A map has a folder, and each of its shards an .npz file: the arrays, and the rest of the result as JSON.
"""

import json
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from kinoloom.runtime.files import atomic_write, user_cache

from ..episode import Dataset
from ..errors import StorageError
from ..storage.fingerprints import folder_fingerprints

VERSION = 2
"""Rises when the files change their layout, or the same shard would give another result."""

_ABANDONED_AFTER_S = 30 * 24 * 3600


@dataclass(frozen=True)
class ResultSpec:
    """How to store the results of a map, and when they still hold."""

    options: object
    """All that the results depend on besides the dataset, as something with a faithful `repr`."""
    classes: tuple[type, ...] = ()
    """The dataclasses in the results. The rest is arrays, tuples, lists, dicts and JSON's scalars."""
    reads: Literal["numbers", "pictures"] | None = None
    """The files whose change voids the results. With None they last for one run, for work whose output files
    tell what is finished."""

    def lasts(self, dataset: Dataset) -> bool:
        """Whether a later run could tell that the results still hold."""
        return self.reads is not None and not dataset.reads_outside


class Results:
    """The stored results of one map's shards."""

    def __init__(self, dataset: Dataset, label: str, keep: ResultSpec, shards: Sequence[list[int]]) -> None:
        name = _digest([VERSION, str(dataset.path), label, keep.options, *shards])
        self.folder = user_cache() / "shards" / name
        self._classes = {each.__name__: each for each in keep.classes}
        self._cache_key = secrets.token_hex(8)
        if keep.lasts(dataset):
            self._cache_key = _digest(dataset_fingerprints(dataset, pictures=keep.reads == "pictures"))

    def path(self, shard: list[int]) -> Path:
        return self.folder / f"{self._cache_key}-{shard[0]}.npz"

    def save(self, shard: list[int], result: object) -> None:
        arrays: list[Any] = []
        text = json.dumps(self._flatten(result, arrays))
        with atomic_write(self.path(shard)) as partial:
            np.savez(partial, *arrays, json=np.frombuffer(text.encode(), np.uint8))

    def load(self, shard: list[int]) -> Any:
        """A shard's result, or None where it is absent or fails the archive's checksums."""
        # Damage surfaces as almost any type of error, from zipfile, zlib or numpy's parser of headers.
        with (
            suppress(Exception),
            self.path(shard).open("rb") as file,
            np.load(file, allow_pickle=False) as npz,
        ):
            if npz.zip.testzip() is None:
                return self._rebuild(json.loads(npz["json"].tobytes()), npz)
        return None

    def remove(self) -> None:
        """Remove these results, and those that other runs left long ago and never came back for."""
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            for other in self.folder.parent.iterdir():
                if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_S:
                    shutil.rmtree(other)

    def _flatten(self, value: Any, arrays: list[Any]) -> Any:
        """Anything but a scalar becomes a list that starts with its kind."""
        if isinstance(value, np.ndarray):
            arrays.append(value)
            return ["array", len(arrays) - 1]
        if isinstance(value, dict):
            kind, parts = "dict", list(value.items())
        elif isinstance(value, list | tuple):
            kind, parts = type(value).__name__, list(value)
        elif (kind := type(value).__name__) in self._classes:
            parts = [getattr(value, field.name) for field in fields(value)]
        else:
            return value
        return [kind, *(self._flatten(part, arrays) for part in parts)]

    def _rebuild(self, flat: Any, npz: Any) -> Any:
        if not isinstance(flat, list):
            return flat
        kind, parts = flat[0], [self._rebuild(part, npz) for part in flat[1:]]
        if kind == "array":
            return npz[f"arr_{parts[0]}"]
        container = {"dict": dict, "list": list, "tuple": tuple}.get(kind)
        return container(parts) if container else self._classes[kind](*parts)


def _digest(parts: Iterable[object]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()


def _choices(dataset: Dataset) -> Iterator[str]:
    """Which episodes the views keep, since a filter's choice depends on more than the files."""
    for origin, kept in dataset.origins():
        yield from _choices(origin)
        yield xxhash.xxh3_64_hexdigest(kept.tobytes())


def dataset_fingerprints(dataset: Dataset, *, pictures: bool) -> Iterator[object]:
    """The fingerprints of the files, and what the reader and the catalogue made of them."""
    yield dataset.format, dataset.fps, dataset.cameras, dataset.columns
    yield dataset.action_columns, dataset.state_columns, dataset.lengths.tolist()
    yield dict(dataset.meaning)
    yield from _choices(dataset)
    for path in (dataset.path, *dataset.source_paths):
        yield from folder_fingerprints(path, user_cache(), pictures=pictures)
    if not pictures:
        return
    for index in range(len(dataset)):  # A manifest's videos may lie anywhere.
        try:
            episode = dataset[index]
            yield [episode.fingerprint(camera) for camera in episode.cameras]
        except StorageError:
            raise
        except Exception as error:  # Whoever goes on to read the episode meets it again, and reports it.
            yield str(error)
