"""RLBench keyframe packages: `<task>+<variation>/ep<number>.dat`, as 3D Diffuser Actor trains on them."""

from pathlib import Path

from ....episode import Dataset
from ...common.folders import DETECTION_LIMIT
from .listing import find_packages

LOOKS_LIKE = "keyframe packages named TASK+0/ep0.dat"


def detect(path: Path) -> bool:
    return bool(find_packages(path, DETECTION_LIMIT))


def read(path: Path) -> Dataset:
    from .reader import PackageDataset

    return PackageDataset(path, find_packages(path, None)).gather()
