"""Datasets of whole trajectories, and the seeded split. The names and arguments are those of DynaMo."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset

from ...editing import executed_steps
from ...episode import Dataset, Size
from ...media.timeline import stretches_of
from ...sampling.splitting import split_dataset

FrameIndices = Iterable[SupportsIndex]

_USUAL_SEED = 42


class TrajectoryDataset(TorchDataset[tuple[Tensor, ...]], ABC):
    """An item is (observations, actions, mask or goal), each with time first.

    A mask is [T], and true where a step is valid. Whatever takes such a dataset also takes any other
    object with these methods, and a dataset from `open_dataset`.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_seq_length(self, idx: int) -> int: ...

    @abstractmethod
    def get_frames(self, idx: int, frames: FrameIndices) -> tuple[Tensor, ...]:
        """The item at the given steps, which may come in any order, repeat, and count from the end."""

    def get_actions(self, idx: int) -> Tensor:
        """One trajectory's actions, [T, D]. Override it where they can be had without the observations."""
        return self[idx][1]

    def get_all_actions(self) -> Tensor:
        """The actions of all trajectories, [steps, D], with no padding."""
        return torch.cat([self.get_actions(i) for i in range(len(self))]) if len(self) else torch.empty(0, 0)

    def __getitem__(self, idx: int) -> tuple[Tensor, ...]:
        return self.get_frames(idx, range(self.get_seq_length(idx)))


class EpisodeTrajectories(TrajectoryDataset):
    """Any format's `executed_steps` as trajectories. Observations are [T, cameras, 3, H, W] from 0 to 1."""

    def __init__(
        self, dataset: Dataset, cameras: Sequence[str] | None = None, size: Size | None = None
    ) -> None:
        self.dataset, self.cameras, self.size = (
            executed_steps(dataset),
            list(cameras or dataset.cameras),
            size,
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def get_seq_length(self, idx: int) -> int:
        return int(self.dataset.lengths[idx])

    def get_actions(self, idx: int) -> Tensor:
        actions = self.dataset[idx].actions
        return torch.empty(self.get_seq_length(idx), 0) if actions is None else torch.tensor(actions).float()

    def get_frames(self, idx: int, frames: FrameIndices) -> tuple[Tensor, ...]:
        """The item at the given steps. With no camera, the observations are the state."""
        episode = self.dataset[idx]
        steps = resolve_steps(frames, len(episode))
        views = {camera: episode.frames(camera, steps, self.size) for camera in self.cameras}
        if len({view.shape for view in views.values()}) > 1:
            raise ValueError(f"the cameras of {episode} differ in size; give EpisodeTrajectories a size")
        if views:
            observations = as_observations(list(views.values()))
        elif (state := episode.state) is not None:
            observations = torch.tensor(state[steps]).float()
        else:
            raise ValueError(f"{episode} has neither a camera nor a state to observe")
        return observations, self.get_actions(idx)[steps], torch.ones(len(steps), dtype=torch.bool)


class TrajectorySubset(TrajectoryDataset):
    """The trajectories of `dataset` at the given `indices`."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = as_trajectories(dataset), list(indices)

    def __len__(self) -> int:
        return len(self.indices)

    def get_seq_length(self, idx: int) -> int:
        return self.dataset.get_seq_length(self.indices[idx])

    def get_frames(self, idx: int, frames: FrameIndices) -> tuple[Tensor, ...]:
        return self.dataset.get_frames(self.indices[idx], frames)

    def get_actions(self, idx: int) -> Tensor:
        if hasattr(self.dataset, "get_actions"):  # A user's own dataset may lack it.
            return self.dataset.get_actions(self.indices[idx])
        return super().get_actions(idx)


def random_split_traj(
    dataset: Any, lengths: Sequence[int], generator: torch.Generator | None = None
) -> list[TrajectorySubset]:
    """Parts of the given numbers of whole trajectories, cut from one `torch.randperm`."""
    if sum(lengths) != len(dataset) or min(lengths, default=0) < 0:
        raise ValueError(f"the lengths {list(lengths)} must be counts that add up to {len(dataset)}")
    order = torch.randperm(len(dataset), generator=generator).tolist()
    ends = zip(lengths, accumulate(lengths), strict=True)
    return [TrajectorySubset(dataset, order[end - length : end]) for length, end in ends]


def split_traj_datasets(
    dataset: Any, train_fraction: float = 0.95, random_seed: int = _USUAL_SEED
) -> tuple[TrajectorySubset, TrajectorySubset]:
    """Split into (training, validation) by whole trajectories.

    A dataset from `open_dataset`, also as `EpisodeTrajectories` or a subset of those, is split as by
    `split_dataset`. Any other gets DynaMo's permutation, as nothing is known of its recordings.
    """
    if not 0 <= train_fraction <= 1:
        raise ValueError(f"train_fraction must be from 0 to 1, not {train_fraction}")
    episodes, numbers = _episodes_of(dataset)
    if episodes is not None and 1 - train_fraction < 1:
        sides = split_dataset(episodes, 1 - train_fraction, seed=random_seed - _USUAL_SEED)
        training, validation = (
            TrajectorySubset(dataset, np.flatnonzero(np.isin(numbers, side)).tolist()) for side in sides
        )
        return training, validation
    count = int(train_fraction * len(dataset))
    generator = torch.Generator().manual_seed(random_seed)
    training, validation = random_split_traj(dataset, [count, len(dataset) - count], generator)
    return training, validation


def stretches_in(dataset: TrajectoryDataset, *, failures: bool) -> list[tuple[int, int, int]]:
    """(trajectory, start, stop) for each run of steps between gaps in time, with or without `failures`."""
    episodes, numbers = _episodes_of(dataset)
    if episodes is None:
        return [(idx, 0, dataset.get_seq_length(idx)) for idx in range(len(dataset))]
    return [
        (idx, *stretch)
        for idx, number in enumerate(numbers)
        if failures or episodes.failed is None or not episodes.failed[number]
        for stretch in stretches_of(episodes[number])
    ]


def _episodes_of(dataset: Any) -> tuple[Dataset | None, list[int]]:
    """The dataset from `open_dataset` that the trajectories are episodes of, if any, and their numbers."""
    source, numbers = as_trajectories(dataset), list(range(len(dataset)))
    while isinstance(source, TrajectorySubset):
        numbers = [source.indices[number] for number in numbers]
        source = source.dataset
    return source.dataset if isinstance(source, EpisodeTrajectories) else None, numbers


def as_trajectories(dataset: Dataset | TrajectoryDataset) -> TrajectoryDataset:
    return EpisodeTrajectories(dataset) if isinstance(dataset, Dataset) else dataset


def resolve_steps(frames: FrameIndices, length: int) -> NDArray[np.int64]:
    steps = np.array([frame.__index__() for frame in frames], np.int64)
    if (outside := steps[(steps < -length) | (steps >= length)]).size:
        raise IndexError(f"the trajectory has {length} steps, so there is no step {outside[0]}")
    return np.where(steps < 0, steps + length, steps)


def as_observations(views: Sequence[NDArray[np.uint8]]) -> Tensor:
    """From [N, H, W, 3] for each view to [N, views, 3, H, W], from 0 to 1."""
    count, height, width, _ = views[0].shape
    observations = np.empty((count, len(views), 3, height, width), np.float32)
    for number, view in enumerate(views):
        for pixels, out in zip(view, observations[:, number], strict=True):
            out[...] = pixels.transpose(2, 0, 1)
            out /= 255
    return torch.from_numpy(observations)
