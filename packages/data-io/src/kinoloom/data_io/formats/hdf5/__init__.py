"""HDF5 as robot-learning tools write it, or in a layout that the user states: one file, or a folder."""

import re
from pathlib import Path

from ...episode import Dataset
from ...errors import DatasetError
from ...meaning import Stated
from ..common.arrays import natural
from ..common.folders import DETECTION_LIMIT, visible, walk

LOOKS_LIKE = "an HDF5 file, or a folder of them"

_SUFFIXES = (".hdf5", ".h5", ".hdf")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_EPISODES = re.compile(r"episode|demo|traj", re.IGNORECASE)
_DEPTH = 6
"""RoboMIND's files lie this many folders below that of a robot."""
_SAMPLE = 3
_NOTES = (".md", ".py", ".toml", ".txt", ".yaml", ".yml")


def detect(path: Path) -> bool:
    if path.is_file():
        with path.open("rb") as file:
            return path.suffix.lower() in _SUFFIXES or file.read(len(_SIGNATURE)) == _SIGNATURE
    files, is_alone = _glance(path, _DEPTH)
    # Among other things, such as videos, a file may only hold their features or a model's weights.
    return bool(files) and (
        is_alone or any(_EPISODES.search(file.name) or _has_episodes(file) for file in files[:_SAMPLE])
    )


def read(path: Path, *, allow_outside: bool = False, stated: Stated | None = None) -> Dataset:
    from .proposing import propose
    from .reader import Hdf5Dataset, NoEpisodesError

    files, unread, unlisted = [path] if path.is_file() else [], [], list[str]()
    for folder, _, names in () if files else walk(path, unlisted):
        files += [folder / name for name in names if name.lower().endswith(_SUFFIXES)]
        unread += [folder / name for name in names if re.search(r"\.h(df)?5\W", name, re.IGNORECASE)]
    skipped = len(str(path)) + 1
    files.sort(key=lambda file: ("/" in (below := str(file)[skipped:]), natural(below)))
    try:
        return Hdf5Dataset(
            path, files, allow_outside=allow_outside, stated=stated or {}, unlisted=unlisted, unread=unread
        )
    except NoEpisodesError:
        if "hdf5" not in (stated or {}) and (proposal := propose(path, files, allow_outside=allow_outside)):
            raise proposal from None
        raise


def _glance(folder: Path, depth: int) -> tuple[list[Path], bool]:
    """Some files in a folder, or else in half of a few folders in it, and whether only notes lie beside."""
    try:
        folders, names = visible(folder, DETECTION_LIMIT)
    except OSError:
        return [], False
    files = [folder / name for name in names if name.lower().endswith(_SUFFIXES)]
    own = {name for file in files for name in (file.name, f"{file.stem}.json")}
    is_alone = all(name in own or name.lower().endswith(_NOTES) for name in names)
    if files or not depth:
        return files, is_alone and not folders
    if "data" in folders and ("instructions" in folders or "scene_info.json" in names):  # RoboTwin
        folders = ["data"]
    sample, misses = folders[:: max(len(folders) // _SAMPLE, 1)][: _SAMPLE + 1], 0
    for name in sample:
        found, is_all = _glance(folder / name, depth - 1)
        files, misses, is_alone = files + found, misses + (not found), is_alone and is_all
        if 2 * misses > len(sample):
            return [], False
    return files, is_alone


def _has_episodes(path: Path) -> bool:
    from .files import opened

    try:
        with opened(str(path), str(path), path.parent, allow_outside=False) as (_, file):
            return bool({"data", "observations", "traj_0", "joint_action"} & set(file))
    except DatasetError:
        return False
