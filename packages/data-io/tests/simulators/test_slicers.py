import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from kinoloom.data_io import open_dataset
from kinoloom.data_io.pytorch import (
    EpisodeTrajectories,
    LiberoGoalDataset,
    PolicySlicerDataset,
    TrajectorySlicerDataset,
    get_train_val_sliced,
    random_split_traj,
    split_traj_datasets,
)


class Counting:
    """Step t of trajectory i is 100 i + t. It has only the methods that DynaMo asks for."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def get_seq_length(self, idx):
        return self.lengths[idx]

    def get_frames(self, idx, frames):
        values = (100.0 * idx + torch.arange(self.lengths[idx]))[list(frames), None]
        return values, values.clone(), (values[:, 0] != 3).float()


def rows(slicer, part=0):
    return [item[part].flatten().tolist() for item in slicer]


def test_every_window_is_there():
    with pytest.warns(UserWarning, match="1 of 3 trajectories are too short"):
        slicer = TrajectorySlicerDataset(Counting(8, 4, 5), 5)
    assert rows(slicer) == rows(slicer, 1) == [list(range(start, start + 5)) for start in (0, 1, 2, 3, 200)]
    assert slicer[0][2].tolist() == [True, True, True, False, True]
    assert (slicer.slices[-1], slicer.get_seq_length(0)) == ((2, 0, 5), 5)


def test_strides_padding_and_further_actions():
    assert rows(TrajectorySlicerDataset(Counting(6), 3, frame_step=2)) == [[0, 2, 4], [1, 3, 5]]
    slicer = TrajectorySlicerDataset(Counting(4), 2, num_extra_predicted_actions=1, repeat_first_frame=True)
    assert rows(slicer) == [[0, 0], [0, 0], [0, 1], [1, 2]]
    assert rows(slicer, 1) == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
    assert len(slicer[0][2]) == 3
    assert rows(TrajectorySlicerDataset(Counting(2), 2, transform=lambda values: [values[0] + 1])) == [[1, 2]]
    for options in ({"window": 0}, {"window": 2, "frame_step": 0}, {"window": 2, "future_conditional": True}):
        with pytest.raises(ValueError, match="must be at least 1"):
            TrajectorySlicerDataset(Counting(4), **options)


def test_futures_and_goals():
    options = {"future_conditional": True, "future_seq_len": 2, "min_future_sep": 1}
    tail = TrajectorySlicerDataset(Counting(8), 3, only_sample_tail=True, repeat_first_frame=True, **options)
    assert rows(tail, 3) == [[6, 7]] * 4 + [[0, 0]] * 4
    assert tail.get_seq_length(0) == 5
    np.random.seed(0)
    drawn = TrajectorySlicerDataset(Counting(9), 3, **options)
    assert {tuple(drawn[0][3].flatten().tolist()) for _ in range(60)} == {(4, 5), (5, 6), (6, 7)}
    assert rows(TrajectorySlicerDataset(Counting(3, 2), 2, goal_conditional=True), 3) == [
        [2, 2],
        [2, 2],
        [101, 101],
    ]


def test_policy_windows():
    slicer = PolicySlicerDataset(Counting(5), 2, 3)
    assert rows(slicer) == [[0, 0], [0, 1], [1, 2]]
    assert rows(slicer, 1) == [[0, 0, 1, 2], [0, 1, 2, 3], [1, 2, 3, 4]]
    assert torch.equal(slicer[0][2], torch.ones(1, 1, 1))
    assert rows(PolicySlicerDataset(Counting(3), 2, 3, False), 1) == [
        [0, 0, 1, 2],
        [0, 1, 2, 2],
        [1, 2, 2, 2],
    ]


def test_libero_keeps_its_goal_apart_from_the_mask(libero):
    dataset = LiberoGoalDataset(libero)
    slicer = TrajectorySlicerDataset(dataset, 5, goal_conditional=True)
    ((observations, actions, mask, goal),) = DataLoader(slicer, batch_size=99)
    assert observations.shape == goal.shape == (20, 5, 2, 3, 6, 8)
    assert torch.equal((observations[:, :, 1, 0, 0, 0] * 255).round(), actions[..., 0])
    assert (mask.dtype, mask.shape, mask.all()) == (torch.bool, (20, 5), True)
    assert torch.equal(goal[-1, 4:], dataset.goals[1])
    assert len(TrajectorySlicerDataset(dataset, 5)[0]) == 3
    assert torch.equal(PolicySlicerDataset(dataset, 2, 2, use_libero_goal=True)[0][2][1:], dataset.goals[0])


def test_the_split_is_that_of_dynamo():
    training, validation = split_traj_datasets(Counting(*[2] * 500))
    assert (training.indices[:5], validation.indices[:5]) == ([42, 32, 120, 29, 478], [3, 446, 190, 379, 327])
    assert sorted(training.indices + validation.indices) == list(range(500))
    training, validation = get_train_val_sliced(Counting(*[2] * 10), window_size=2)
    assert [row[0] // 100 for row in rows(training)] == [2, 6, 1, 8, 4, 5, 0, 9, 3]
    assert validation.get_all_actions().flatten().tolist() == [700, 701]
    with pytest.raises(ValueError, match="add up to 2"):
        random_split_traj(Counting(1, 1), [1, 2])


def test_any_format_can_be_split_and_sliced(v3, numbered):
    dataset = open_dataset(v3)
    training, validation = get_train_val_sliced(dataset, 0.67, window_size=3)
    assert len(training) + len(validation) == 10 + 1 + 18
    observations, actions, _ = validation[-1]
    assert numbered.read(observations[:, 0].permute(0, 2, 3, 1).numpy() * 255) == actions[:, 0].tolist()
    assert EpisodeTrajectories(dataset, size=(8, 16))[1][0].shape == (3, 1, 3, 8, 16)
