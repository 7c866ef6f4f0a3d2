"""ROS 2 bags, as MCAP or sqlite3: one bag, or a folder of them. Each bag is an episode."""

from importlib.util import find_spec
from pathlib import Path

from ...episode import Dataset
from ...errors import DatasetError
from ...meaning import Stated
from ..common.folders import DETECTION_LIMIT, visible
from .finding import is_storage

LOOKS_LIKE = "a ROS 2 bag, or a folder of them"

_VIDEOS = (".mp4", ".mkv", ".webm", ".mov", ".avi")
_PREVIEWS = 4
"""With more videos than this for each bag, the folder is one of videos."""
_SAMPLES = (6, 3, 3)
"""How many folders are looked into, at each depth."""


def detect(path: Path) -> bool:
    return is_storage(path.name) if path.is_file() else _holds_bags(path, 0)


def read(path: Path, *, stated: Stated | None = None) -> Dataset:
    if not (find_spec("mcap") and find_spec("rosbags")):
        raise DatasetError(
            f"{path} holds ROS 2 bags, which need the extra `ros`; in a clone use `uv run --extra ros`, "
            "and elsewhere install kinoloom-data-io[ros]"
        )
    from .reader import BagDataset

    return BagDataset(path, stated or {})


def _holds_bags(folder: Path, depth: int) -> bool:
    try:
        folders, files = visible(folder, DETECTION_LIMIT)
    except OSError:
        return False
    bags, videos = sum(map(is_storage, files)), sum(name.lower().endswith(_VIDEOS) for name in files)
    if videos > _PREVIEWS * (bags + len(folders)):
        return False
    if bags or not folders or depth == len(_SAMPLES):
        return bags > 0
    sample = folders[:: -(-len(folders) // _SAMPLES[depth])]
    return 3 * sum(_holds_bags(folder / name, depth + 1) for name in sample) >= len(sample)
