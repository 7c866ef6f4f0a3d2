"""RLBench keyframe packages: `<task>+<variation>/ep<number>.dat`, as 3D Diffuser Actor trains on them."""

import re
from pathlib import Path

from ....episode import Dataset
from ...common.folders import DETECTION_LIMIT, numbered, subfolders

LOOKS_LIKE = "keyframe packages named TASK+0/ep0.dat"

_PACKAGE = re.compile(r"ep(\d+)\.(?:dat|pkl)", re.IGNORECASE)
_TASK_FOLDER = re.compile(r"(.+)\+(\d+)")


def detect(path: Path) -> bool:
    return bool(_find(path, DETECTION_LIMIT))


def read(path: Path) -> Dataset:
    from .reader import PackageDataset

    return PackageDataset(path, _find(path, None)).gather()


def task_and_variation(folder: Path) -> tuple[str, int]:
    match = _TASK_FOLDER.fullmatch(folder.name)
    return (match[1], int(match[2])) if match else (folder.name, 0)


def _find(path: Path, limit: int | None) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".dat" or _PACKAGE.fullmatch(path.name) else []
    tasks = [folder for folder in subfolders(path, limit) if _TASK_FOLDER.fullmatch(folder.name)]
    folders = [path, *sorted(tasks, key=task_and_variation)]
    return [folder / name for folder in folders for _, name in numbered(folder, _PACKAGE, limit)]
