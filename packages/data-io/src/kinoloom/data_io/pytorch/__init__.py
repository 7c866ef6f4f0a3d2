"""PyTorch datasets. This is the only part of the package that imports torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("kinoloom.data_io.pytorch needs PyTorch; install torch") from error

from .keyframes import KeyframeDataset
from .libero import LiberoGoalDataset
from .slicers import PolicySlicerDataset, TrajectorySlicerDataset, get_train_val_sliced
from .stream import ClipStream, WindowStream
from .trajectories import (
    EpisodeTrajectories,
    TrajectoryDataset,
    TrajectorySubset,
    random_split_traj,
    split_traj_datasets,
)

__all__ = [
    "ClipStream",
    "EpisodeTrajectories",
    "KeyframeDataset",
    "LiberoGoalDataset",
    "PolicySlicerDataset",
    "TrajectoryDataset",
    "TrajectorySlicerDataset",
    "TrajectorySubset",
    "WindowStream",
    "get_train_val_sliced",
    "random_split_traj",
    "split_traj_datasets",
]
