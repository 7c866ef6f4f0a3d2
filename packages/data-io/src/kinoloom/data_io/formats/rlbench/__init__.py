"""Raw RLBench demonstrations, of one arm or two, read without the simulator."""

from pathlib import Path

from ...episode import Dataset
from .listing import find_places, holds_episodes

LOOKS_LIKE = "RLBench demonstrations with episode*/low_dim_obs.pkl"


def detect(path: Path) -> bool:
    return holds_episodes(path)


def read(path: Path) -> Dataset:
    from .reader import RLBenchDataset

    unlisted: list[str] = []
    return RLBenchDataset(path, find_places(path, unlisted), unlisted).gather()
