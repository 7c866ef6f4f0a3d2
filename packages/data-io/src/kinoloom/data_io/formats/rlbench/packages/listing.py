"""Finds the keyframe packages under a root, in a task's folder, or in one file."""

import re
from pathlib import Path

from ...common.folders import numbered, subfolders

_PACKAGE = re.compile(r"ep(\d+)\.(?:dat|pkl)", re.IGNORECASE)
_TASK_FOLDER = re.compile(r"(.+)\+(\d+)")


def task_and_variation(folder: Path) -> tuple[str, int]:
    match = _TASK_FOLDER.fullmatch(folder.name)
    return (match[1], int(match[2])) if match else (folder.name, 0)


def find_packages(path: Path, limit: int | None) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".dat" or _PACKAGE.fullmatch(path.name) else []
    tasks = [folder for folder in subfolders(path, limit) if _TASK_FOLDER.fullmatch(folder.name)]
    folders = [path, *sorted(tasks, key=task_and_variation)]
    return [folder / name for folder in folders for _, name in numbered(folder, _PACKAGE, limit)]
