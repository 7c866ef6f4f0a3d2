"""RLBench keyframe packages: `<task>+<variation>/ep<number>.dat`, as 3D Diffuser Actor trains on them."""

from pathlib import Path

from ....episode import Dataset
from .listing import find_packages, holds_packages

LOOKS_LIKE = "keyframe packages named TASK+0/ep0.dat"


def detect(path: Path) -> bool:
    return holds_packages(path)


def read(path: Path) -> Dataset:
    from .reader import PackageDataset

    unlisted: list[str] = []
    return PackageDataset(path, find_packages(path, unlisted), unlisted).gather()
