"""Finding the videos in a folder."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

from ...storage import listdir, scandir
from ..common.arrays import natural

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm")
UNREAD_SUFFIXES = (".avi", ".flv", ".mpeg", ".mpg", ".mts", ".ogv", ".wmv")
"""Containers that fastdecode does not open. They are listed all the same, so that none is lost in silence."""

_RUN_FILES = {"config.toml", "metrics.jsonl"}
"""A training run kept beside the videos has samples of its own, which must not become episodes."""


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES + UNREAD_SUFFIXES)


def stem(path: str) -> str:
    """The name without its folder and its video suffix."""
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] if is_video(name) else name


def walk(root: Path, skip: Collection[str] = ()) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield (prefix, folders, files), nearest first. Links are followed, to each folder once."""
    waiting, seen = deque([""]), set()
    while waiting:
        prefix = waiting.popleft()
        stat = (root / prefix).stat()
        if (stat.st_dev, stat.st_ino) in seen:
            continue
        seen.add((stat.st_dev, stat.st_ino))
        folders: list[str] = []
        files: list[str] = []
        with scandir(root / prefix) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "lost+found", *skip):
                    (folders if _is_folder(entry) else files).append(entry.name)
        if prefix and _RUN_FILES.issubset(files):
            continue
        folders.sort()
        yield prefix, folders, files
        waiting.extend(f"{prefix}{name}/" for name in folders)


def find_videos(root: Path, skip: Collection[str] = ()) -> list[str]:
    """The videos' paths from `root`, with clip_2 before clip_10."""
    paths = [prefix + name for prefix, _, files in walk(root, skip) for name in files if is_video(name)]
    return sorted(paths, key=lambda path: (natural(path), path))


def videos_by_stem(root: Path, skip: Collection[str] = ()) -> dict[str, str]:
    """Each video's path from `root`, by its stem. Of two with the same stem, the first is kept."""
    return {stem(path): path for path in reversed(find_videos(root, skip))}


def children(folder: Path, pattern: str) -> list[Path]:
    """What a folder holds under names that match a regular expression, in any letter case."""
    try:
        names = listdir(folder)  # No paths yet: a folder can hold a million videos.
    except OSError:
        return []
    matches = re.compile(pattern, re.IGNORECASE).fullmatch
    return [folder / name for name in sorted(filter(matches, names)) if not name.startswith(".")]


def _is_folder(entry: os.DirEntry[str] | Path) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads round in a circle.
        return False


def folder_of(source: Path) -> Path:
    """The folder of a dataset that was opened by its folder or by one of its files."""
    return source if source.is_dir() else source.parent
