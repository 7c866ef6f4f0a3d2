"""Looking through folders in which each episode is a file or a folder of its own."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...storage import lexists, scandir

DETECTION_LIMIT = 200
"""How many entries of a folder `detect` looks at, so that it stays quick in a large one of another format."""

_PARTS = ("_rgb", "_depth", ".npy", ".pth")
"""How the names end of what else an episode's folder holds."""
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BESIDE_SPLITS = ("split", "data", "dataset", "video", "videos", "clip", "clips", "episodes", "demos")


def subfolders(folder: Path, limit: int | None = None) -> list[Path]:
    """The visible folders in a folder, by name. With a `limit` it is a glance, which never fails."""
    absent = OSError if limit else NotADirectoryError
    with suppress(absent), scandir(folder) as entries:
        names = [e.name for e in islice(entries, limit) if not e.name.startswith(".") and e.is_dir()]
        return [folder / name for name in sorted(names) if name != "lost+found"]  # Only root may list it.
    return []


def numbered(folder: Path, pattern: re.Pattern[str], limit: int | None = None) -> list[tuple[int, str]]:
    """(number, name) of the entries that match a pattern whose first group is a number, in its order."""
    absent = (OSError,) if limit else (NotADirectoryError, FileNotFoundError)
    with suppress(*absent), scandir(folder) as entries:
        matches = (pattern.fullmatch(entry.name) for entry in islice(entries, limit))
        return sorted((int(match[1]), match[0]) for match in matches if match)
    return []


def visible(folder: Path, limit: int | None = None) -> tuple[list[str], list[str]]:
    """The names of the visible folders and files in a folder, each sorted."""
    folders: list[str] = []
    files: list[str] = []
    with scandir(folder) as entries:
        for entry in islice(entries, limit):
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "lost+found"):
                (folders if _is_folder(entry) else files).append(entry.name)
    return sorted(folders), sorted(files)


def walk(
    folder: Path, unlisted: list[str], above: frozenset[Path] = frozenset()
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """`os.walk` of what is visible, for any path and through links.

    A folder within that cannot be listed adds a line to `unlisted`, and the others go on.
    """
    if (real := folder.resolve()) in above:
        return
    try:
        folders, files = visible(folder)
    except OSError as error:
        if not above:
            raise
        unlisted.append(
            f"{folder} cannot be listed ({error.strerror or error}), so any episodes in it are not read; "
            "check its permissions"
        )
        return
    yield folder, folders, files
    for name in folders:
        yield from walk(folder / name, unlisted, above | {real})


def episode_folders(
    root: Path, pattern: re.Pattern[str], signs: Collection[str], unlisted: list[str]
) -> Iterator[Path]:
    """The folders at any depth that hold one of the files `signs`.

    One that lacks them counts too where its name and its place say that it is an episode, and so is damaged.
    """
    for folder, folders, files in walk(root, unlisted):
        is_named = pattern.fullmatch(folder.name) and any(n.endswith(_PARTS) for n in (*folders, *files))
        if is_named or any(sign in files for sign in signs):
            folders.clear()
            yield folder
            continue
        named = [name for name in folders if pattern.fullmatch(name)]
        dangling = [name for name in files if pattern.fullmatch(name) and not (folder / name).is_file()]
        if folder.name == "episodes" or any(lexists(folder / n / sign) for n in named for sign in signs):
            folders[:] = [name for name in folders if not pattern.fullmatch(name)]
            yield from (folder / name for name in (*named, *dangling))


def split_named(name: str) -> str:
    """The split whose name is all of `name`, or ""."""
    return _SPLITS.get(name.lower().rstrip("."), "")


def split_of_folder(name: str) -> str:
    """The split that a folder stands for, as "val" does, or "eval" or "Val_videos". "test_tube" is none."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if word not in _BESIDE_SPLITS]
    word = "".join(words).removesuffix("set")
    return "val" if word in ("eval", "evaluation", "dev", "holdout", "heldout") else split_named(word)


def splits_by_folder(root: Path, places: Sequence[Path]) -> dict[str, NDArray[np.int64]]:
    """The episodes in folders under `root` that are named after a split. Any others are then "train"."""
    depth = len(root.parts)
    named = [next(filter(None, map(split_of_folder, place.parts[depth:-1])), "") for place in places]
    sides = np.array([name or "train" for name in named])
    return {str(side): np.flatnonzero(sides == side) for side in np.unique(sides)} if any(named) else {}


def _is_folder(entry: os.DirEntry[str] | Path) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads round in a circle.
        return False
