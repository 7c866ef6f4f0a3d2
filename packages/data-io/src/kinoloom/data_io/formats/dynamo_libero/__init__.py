"""DynaMo's layout of LIBERO demonstrations: `libero_goal/<task>/demo_<number>/`.

LIBERO's own files are HDF5, which `formats.hdf5` reads.
"""

import re
from pathlib import Path

from ...episode import Dataset
from ...errors import DatasetError
from ...storage import lexists
from ..common.arrays import natural
from ..common.folders import DETECTION_LIMIT, episode_folders, numbered, subfolders

LOOKS_LIKE = "LIBERO folders with demo_*/robot0_joint_pos.npy"

_DEMO = re.compile(r"demo_(\d+)")
_SIGNS = ("robot0_joint_pos.npy", "robot0_eef.npy")


def detect(path: Path) -> bool:
    suite = _suite(path)
    tasks = (suite, *subfolders(suite, DETECTION_LIMIT))
    demos = (task / name for task in tasks for _, name in numbered(task, _DEMO, DETECTION_LIMIT))
    return _is_demo(path) or any(map(_is_demo, demos))


def read(path: Path) -> Dataset:
    from .reader import LiberoDataset

    unlisted: list[str] = []
    dataset = LiberoDataset(path, _demos_under(path, unlisted), unlisted).gather()
    if "object_states" in dataset.columns:
        dataset.first_reading = {"state": (*dataset.state_columns, "object_states")}
    return dataset


def find_demos(path: Path) -> list[Path]:
    """The demos of a suite, a task or one demo. Of the data directory, those of LIBERO-Goal."""
    unlisted: list[str] = []
    demos = _demos_under(_suite(path), unlisted) if detect(path) else []
    if unlisted:
        raise DatasetError(unlisted[0])
    return demos


def _demos_under(path: Path, unlisted: list[str]) -> list[Path]:
    """The demos at any depth, by task and then by number."""
    demos = episode_folders(path, _DEMO, _SIGNS, unlisted)
    return sorted(demos, key=lambda demo: (demo.parent.parts, natural(demo.name)))


def _suite(path: Path) -> Path:
    return path / "libero_goal" if lexists(path / "libero_goal") else path


def _is_demo(folder: Path) -> bool:
    return any(lexists(folder / name) for name in _SIGNS)
