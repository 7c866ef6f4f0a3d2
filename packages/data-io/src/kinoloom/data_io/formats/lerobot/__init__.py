"""LeRobot datasets, v2.0 to v3.0, read without the `lerobot` package."""

from pathlib import Path

from ...episode import Dataset
from ...meaning import Stated

LOOKS_LIKE = "a LeRobot folder with meta/info.json"


def detect(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file()


def read(path: Path, *, allow_outside: bool = False, stated: Stated | None = None) -> Dataset:
    from .reader import LeRobotDataset

    return LeRobotDataset(path, allow_outside, stated)
