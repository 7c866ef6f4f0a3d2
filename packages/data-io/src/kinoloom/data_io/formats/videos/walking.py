"""Finding the videos in a folder."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

from ...storage import listdir, scandir
from ..common.arrays import natural

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".3gp", ".3g2", ".qt", ".f4v")
UNREAD_SUFFIXES = (
    *(
        ".apng",
        ".asf",
        ".avi",
        ".divx",
        ".dv",
        ".flv",
        ".gif",
        ".ivf",
        ".mxf",
        ".ogv",
        ".rm",
        ".rmvb",
        ".wmv",
    ),
    *(".m2t", ".m2ts", ".m2v", ".mpeg", ".mpg", ".mts", ".ts", ".vob"),
    *(".264", ".265", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
)
"""Containers that fastdecode does not open. They are listed all the same, so that none is lost in silence."""
_SUFFIXES = frozenset(suffix[1:] for suffix in VIDEO_SUFFIXES + UNREAD_SUFFIXES)
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif")
_PICTURE_SUFFIXES = (*PICTURE_SUFFIXES, ".avif", ".bmp", ".heic", ".jxl", ".tif", ".tiff", ".webp")
"""Likewise with those that it does not decode."""

_RUN_FILES = {"config.toml", "metrics.jsonl"}
"""A training run kept beside the videos has samples of its own, which must not become episodes."""


def is_video(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in _SUFFIXES


def is_picture(name: str) -> bool:
    return name.lower().endswith(_PICTURE_SUFFIXES)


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


def videos_in(root: Path, skip: Collection[str] = ()) -> Iterator[str]:
    """The videos' paths from `root`, in no order."""
    return (prefix + name for prefix, _, files in walk(root, skip) for name in files if is_video(name))


def find_videos(root: Path, skip: Collection[str] = ()) -> list[str]:
    """The videos' paths from `root`, with clip_2 before clip_10."""
    return sorted(videos_in(root, skip), key=lambda path: (natural(path), path))


def videos_by_stem(root: Path, skip: Collection[str] = ()) -> dict[str, str]:
    """Each video's path from `root`, by its stem. Of several, the first that can be read is kept."""
    paths = sorted(find_videos(root, skip), key=lambda path: path.lower().endswith(UNREAD_SUFFIXES))
    return {stem(path): path for path in reversed(paths)}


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
