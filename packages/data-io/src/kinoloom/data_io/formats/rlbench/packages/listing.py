"""Finds the keyframe packages under a root, in a task's folder, or in one file."""

import re
from pathlib import Path

from ...common.folders import DETECTION_LIMIT, numbered, subfolders, walk

_PACKAGE = re.compile(r"ep(\d+)\.(?:dat|pkl)", re.IGNORECASE)
_ANY_FORM = re.compile(r"ep(\d+)\.(?:dat|pkl|npy)", re.IGNORECASE)
_TASK_FOLDER = re.compile(r"(.+)\+(\d+)")


def task_and_variation(folder: Path) -> tuple[str, int]:
    match = _TASK_FOLDER.fullmatch(folder.name)
    return (match[1], int(match[2])) if match else (folder.name, 0)


def episode_number(file: Path) -> int:
    """The first number in a package's name, or 0."""
    return int(digits[0]) if (digits := re.search(r"\d{1,18}", file.stem)) else 0


def holds_packages(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".dat" or bool(_PACKAGE.fullmatch(path.name))
    tasks = [folder for folder in subfolders(path, DETECTION_LIMIT) if _TASK_FOLDER.fullmatch(folder.name)]
    return any(numbered(folder, _PACKAGE, DETECTION_LIMIT) for folder in (path, *tasks))


def find_packages(path: Path, unlisted: list[str]) -> list[Path]:
    """The packages at any depth, by task, variation and number. One that has several forms counts once."""
    if path.is_file():
        return [path]
    found: dict[Path, Path] = {}
    for folder, _, names in walk(path, unlisted):
        is_task = _TASK_FOLDER.fullmatch(folder.name)
        for name in sorted(names, key=lambda name: name.lower().endswith(".npy")):
            if _ANY_FORM.fullmatch(name) or (is_task and name.lower().endswith(".dat")):
                found.setdefault((folder / name).with_suffix(""), folder / name)
    return sorted(
        found.values(),
        key=lambda file: (file.parts[:-2], task_and_variation(file.parent), episode_number(file), file.name),
    )
