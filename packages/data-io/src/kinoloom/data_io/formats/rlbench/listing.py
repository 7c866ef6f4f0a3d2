"""Finds the episodes under a root, a task, a variation or one episode.

<task>/variation<V>/episodes/episode<E>      per variation
<task>/all_variations/episodes/episode<E>    pooled
<task>/episode<E>                            bare, from real robots
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...storage import is_remote, lexists
from ..common.folders import DETECTION_LIMIT, episode_folders, numbered, subfolders

STEPS_FILE = "low_dim_obs.pkl"

_EPISODE = re.compile(r"episode_?(\d+)")
_VARIATION = re.compile(r"variation(\d+)")
_POOLED = "all_variations"


@dataclass(frozen=True)
class DemoFolder:
    folder: Path
    task_folder: Path
    variation: int | None
    """The variation's number, or None where the folder's name does not say."""
    number: int

    @property
    def name(self) -> str:
        return self.folder.relative_to(self.task_folder.parent).as_posix()


def holds_episodes(path: Path) -> bool:
    return any(lexists(folder / STEPS_FILE) for folder in _episode_folders(path, DETECTION_LIMIT))


def find_places(path: Path, unlisted: list[str]) -> list[DemoFolder]:
    """The episodes at any depth, by task, variation and number. One that is linked twice counts once."""
    root, places = path.parent if path.name == STEPS_FILE else path, dict[Path, DemoFolder]()
    for place in sorted(map(_place, episode_folders(root, _EPISODE, [STEPS_FILE], unlisted)), key=_order):
        places.setdefault(place.folder if is_remote(root) else Path(os.path.realpath(place.folder)), place)
    return list(places.values())


def _order(place: DemoFolder) -> tuple[Any, ...]:
    folder = place.folder
    form = (place.variation is None, place.variation or 0, _POOLED not in folder.parts[-3:])
    is_odd = not _EPISODE.fullmatch(folder.name)
    return place.task_folder.parts, form, folder.parent.name != "episodes", is_odd, place.number, folder.name


def _episode_folders(path: Path, limit: int) -> Iterator[Path]:
    """The episodes in the usual places."""
    if path.name == STEPS_FILE:
        yield path.parent
    elif lexists(path / STEPS_FILE):
        yield path
    else:
        yield from _in_task(path, limit)
        for folder in subfolders(path, limit):
            if not (folder.name in ("episodes", _POOLED) or _VARIATION.fullmatch(folder.name)):
                yield from _in_task(folder, limit)


def _in_task(task: Path, limit: int) -> Iterator[Path]:
    variations = [task / name for _, name in numbered(task, _VARIATION, limit)]
    for parent in (*variations, task / _POOLED, task):
        for folder in (parent / "episodes", parent):
            yield from (folder / name for _, name in numbered(folder, _EPISODE, limit))


def _place(folder: Path) -> DemoFolder:
    parent = folder.parent.parent if folder.parent.name == "episodes" else folder.parent
    variation, number = _VARIATION.fullmatch(parent.name), _EPISODE.fullmatch(folder.name)
    task = parent.parent if variation or parent.name == _POOLED else parent
    return DemoFolder(folder, task, int(variation[1]) if variation else None, int(number[1]) if number else 0)
