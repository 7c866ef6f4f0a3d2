"""Notices when the episode numbers in an edit list have come to mean other episodes."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..meaning import as_toml
from ..storage.indexes import cached_index

_CHECKED_EPISODES = 200
"""Of more, a sample is compared. It has the last, which moves if any earlier episode is taken out."""


def require_unchanged(dataset: Dataset, named: Collection[int], given: Mapping[str, str], path: Path) -> None:
    """Compare the `named` episodes with the `given` checksums, or else with those first seen on this machine.

    `path` is the edit list. An episode that cannot be read is passed over, since damage moves no number.
    """
    if not (now := checksums_of(dataset, named)):
        return
    place = path.absolute() / xxh3_64_hexdigest(ascii((str(dataset.path), _telling(named))).encode())
    first = cached_index("edit-list-1", place, [], lambda: {"checksums": np.array(json.dumps(now))})
    expected = json.loads(str(first["checksums"])) | dict(given)
    for number, checksum in now.items():
        if expected.get(number, checksum) != checksum:
            raise DatasetError(
                f"episode {number} of {dataset.path} has changed, so the numbers may now mean other "
                f"episodes; correct them, or if they are right, add checksums = {as_toml(now)}"
            )


def checksums_of(dataset: Dataset, named: Collection[int]) -> dict[str, str]:
    """The `checksums` of a source of which a list names these episodes."""
    return {str(n): checksum for n in _telling(named)[::-1] if (checksum := checksum_of(dataset[n]))}


def _telling(named: Collection[int]) -> list[int]:
    return sorted(named)[:: -len(named) // _CHECKED_EPISODES or -1]


def checksum_of(episode: Episode) -> str | None:
    """Of the length and the numbers as stored, or else of the name or the first picture."""
    with suppress(DatasetError):
        stored = episode.unedited
        # An action alone may never change, and a reader may not know which columns matter.
        names = (*stored.dataset.action_columns[:1], *stored.dataset.state_columns[:1])
        content = "".join(map(stored.digest, names or stored.dataset.columns[:1]))
        if not names:
            content += stored.name or "".join(
                stored.digest(camera, range(len(stored))[:1]) for camera in stored.cameras[:1]
            )
        return xxh3_64_hexdigest(ascii((len(episode), content)).encode())[:8]
    return None
