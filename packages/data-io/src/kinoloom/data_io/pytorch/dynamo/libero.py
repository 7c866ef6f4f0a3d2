import os
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import DatasetError
from ...formats.dynamo_libero import LOOKS_LIKE, find_demos
from ...formats.dynamo_libero.demo import CAMERAS, COLUMNS, picture_file, read_column, read_frames
from ...storage import dataset_path
from ...storage.reading import RESTORE
from .trajectories import FrameIndices, TrajectoryDataset, as_observations, resolve_steps

_STATE_WIDTH = 128


class LiberoGoalDataset(TrajectoryDataset):
    """DynaMo's dataset of LIBERO-Goal. An item is (observations, actions, goal), all float32.

    Observations are [T, 2, 3, H, W] from 0 to 1: the agent's view and the wrist's. The goal has that shape
    too, and repeats the last observation of the task's first demo. Numbers are read at once, and pictures
    when they are asked for.

    `subset_fraction` keeps that share of the demos from the start of the list, which drops whole tasks.
    With `per_task`, it keeps that share of each task, and at least one.
    """

    def __init__(
        self,
        data_directory: str | os.PathLike[str],
        subset_fraction: float | None = None,
        *,
        per_task: bool = False,
    ) -> None:
        if subset_fraction and not 0 < subset_fraction <= 1:
            raise ValueError(f"subset_fraction must be above 0 and at most 1, not {subset_fraction}")
        root = dataset_path(data_directory).absolute()
        if not root.exists():
            raise DatasetError(f"{root} does not exist; check the path")
        if not (demos := find_demos(root)):
            raise DatasetError(f"{root} holds no demos; expected {LOOKS_LIKE}")
        self.dir, self.subset_fraction = demos[0].parent.parent, subset_fraction
        self.demos = _subset(demos, subset_fraction, per_task) if subset_fraction else demos
        tasks = [list(group) for _, group in groupby(self.demos, lambda demo: demo.parent)]
        self.task_names = [task[0].parent for task in tasks]
        self.task_indices = [number for number, task in enumerate(tasks) for _ in task]
        """For each demo, its place in `task_names` and `goals`."""
        self.joint_pos = [read_column(demo, COLUMNS[0]) for demo in self.demos]
        self.eef, self.gripper_qpos, self.object_states, self._actions = (
            [
                read_column(demo, name, len(joints))
                for demo, joints in zip(self.demos, self.joint_pos, strict=True)
            ]
            for name in COLUMNS[1:]
        )
        self._check_widths()
        firsts = [self.task_indices.index(number) for number in range(len(tasks))]
        self.goals = [self._observe(idx, np.array([self.get_seq_length(idx) - 1])) for idx in firsts]
        """The goal observation of each task, [1, 2, 3, H, W]."""

    @cached_property
    def actions(self) -> Tensor:
        """The actions of all demos, [N, longest T, 7], with zeros after a demo's end."""
        return self._padded([self._actions], self._actions[0].shape[1])

    @cached_property
    def states(self) -> Tensor:
        """The states of all demos, [N, longest T, 128]: joints, end effector, gripper, objects and zeros."""
        return self._padded(self._state_parts, _STATE_WIDTH)

    def __len__(self) -> int:
        return len(self.demos)

    def get_seq_length(self, idx: int) -> int:
        return len(self.joint_pos[idx])

    def get_actions(self, idx: int) -> Tensor:
        return self.actions[idx, : self.get_seq_length(idx)]

    def get_frames(self, idx: int, frames: FrameIndices) -> tuple[Tensor, ...]:
        steps = resolve_steps(frames, self.get_seq_length(idx))
        # One copy, so that a change in place cannot reach the goal of other items.
        goal = self.goals[self.task_indices[idx]].clone()
        return self._observe(idx, steps), self.actions[idx][steps], goal.expand(len(steps), *goal.shape[1:])

    def _observe(self, idx: int, steps: NDArray[np.int64]) -> Tensor:
        demo, length = self.demos[idx], self.get_seq_length(idx)
        views = [read_frames(picture_file(demo, camera), length, steps) for camera in CAMERAS]
        if views[0].shape != views[1].shape:
            raise DatasetError(f"{demo} has two views of different sizes; {RESTORE}")
        return as_observations(views)

    @property
    def _state_parts(self) -> list[list[NDArray[Any]]]:
        return [self.joint_pos, self.eef, self.gripper_qpos, self.object_states]

    def _check_widths(self) -> None:
        for demo, actions, *parts in zip(self.demos, self._actions, *self._state_parts, strict=True):
            if (width := sum(part.shape[1] for part in parts)) > _STATE_WIDTH:
                raise DatasetError(
                    f"{demo} has a state of {width} numbers, where {_STATE_WIDTH} fit; use open_dataset"
                )
            if actions.shape[1] != self._actions[0].shape[1]:
                raise DatasetError(f"{demo} has actions of another width than {self.demos[0]}; {RESTORE}")

    def _padded(self, columns: Sequence[Sequence[NDArray[Any]]], width: int) -> Tensor:
        padded = np.zeros((len(self), max(map(len, self.joint_pos)), width), np.float32)
        for out, *parts in zip(padded, *columns, strict=True):
            values = np.hstack(parts)
            out[: len(values), : values.shape[1]] = values
        return torch.from_numpy(padded)


def _subset(demos: list[Path], fraction: float, per_task: bool) -> list[Path]:
    groups = [list(group) for _, group in groupby(demos, lambda demo: demo.parent)] if per_task else [demos]
    return [demo for group in groups for demo in group[: max(int(len(group) * fraction), 1)]]
