"""DynaMo's layout of LIBERO demonstrations: `libero_goal/<task>/demo_<number>/`.

LIBERO's own files are HDF5, which `formats.hdf5` reads.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from ...episode import Dataset
from ...storage import lexists
from ..common.folders import DETECTION_LIMIT, numbered, subfolders

LOOKS_LIKE = "LIBERO folders with demo_*/robot0_joint_pos.npy"

_DEMO = re.compile(r"demo_(\d+)")
_SIGNS = ("robot0_joint_pos.npy", "robot0_eef.npy")


def detect(path: Path) -> bool:
    return any(map(_is_demo, _demo_folders(path, DETECTION_LIMIT)))


def read(path: Path) -> Dataset:
    from .reader import LiberoDataset

    return LiberoDataset(path, find_demos(path)).gather()


def find_demos(path: Path) -> list[Path]:
    """The demos under the data directory, a suite, a task or one demo, by task and then by number."""
    return [folder for folder in _demo_folders(path, None) if not folder.is_file()]


def _demo_folders(path: Path, limit: int | None) -> Iterator[Path]:
    if _is_demo(path):
        yield path
        return
    suite = path / "libero_goal" if lexists(path / "libero_goal") else path
    for task in (suite, *subfolders(suite, limit)):
        if task is suite or not _DEMO.fullmatch(task.name):
            yield from (task / name for _, name in numbered(task, _DEMO, limit))


def _is_demo(folder: Path) -> bool:
    return any(lexists(folder / name) for name in _SIGNS)
