"""PyTorch datasets. This is the only part of the package that imports torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("kinoloom.data_io.pytorch needs PyTorch; install torch") from error

from .dynamo.libero import LiberoGoalDataset
from .dynamo.slicers import PolicySlicerDataset, TrajectorySlicerDataset, get_train_val_sliced
from .dynamo.trajectories import (
    EpisodeTrajectories,
    TrajectoryDataset,
    TrajectorySubset,
    random_split_traj,
    split_traj_datasets,
)
from .keyframes import KeyframeDataset
from .stream import ClipStream, WindowStream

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
