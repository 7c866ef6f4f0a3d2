import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from kinoloom.runtime.errors import suggest

from ..errors import DatasetError
from ..formats.rlbench.packages.listing import episode_number, task_and_variation
from ..formats.rlbench.packages.package import RGB, XYZ, Arm, open_package
from ..formats.rlbench.packages.reader import PackageDataset
from ..opening import open_dataset

_HISTORY = 3


class KeyframeDataset(Dataset[dict[str, Any]]):
    """A sample for each keyframe of the packages under a path, with the keys of 3D Diffuser Actor.

    `rgbs` (from 0 to 1) and `pcds` (world points in metres, NaN where a camera had no reading) are
    [cameras, 3, H, W]. `action` and `curr_gripper` are poses of 8 numbers, and `curr_gripper_history` is
    [3, 8]. With a `trajectory_length`, `trajectory` is the way from one to the other in that many poses. With
    two arms, each of these four has a first axis for right and left. `task`, `variation`, `episode` (the
    number in the file's name) and `keyframe` say where it is from.

    Only the sample's own pictures are decompressed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        cameras: Sequence[str] | None = None,
        *,
        tasks: Sequence[str] | None = None,
        trajectory_length: int | None = None,
    ) -> None:
        if trajectory_length is not None and trajectory_length < 2:
            raise ValueError(f"trajectory_length must be at least 2, not {trajectory_length}")
        dataset = open_dataset(path)
        if not isinstance(dataset, PackageDataset):
            raise DatasetError(f"{dataset.path} holds no keyframe packages; make them with `episodes pack`")
        self._files, self._trajectory_length = dataset.files, trajectory_length
        names = [task_and_variation(file.parent)[0] for file in dataset.files]
        if unknown := [task for task in tasks or () if task not in names]:
            raise DatasetError(
                f"{path} has no task {unknown[0]!r}; {suggest(unknown[0], dict.fromkeys(names))}"
            )
        chosen = [index for index, name in enumerate(names) if not tasks or name in tasks]
        faults = [fault for index in chosen if (fault := dataset.facts[index].fault)]
        if len(faults) == len(chosen):
            raise DatasetError(faults[0])
        for fault in faults:
            warnings.warn(f"a package is left out: {fault}", stacklevel=2)
        self._episodes = [index for index in chosen if dataset.facts[index].length]
        self._starts = np.cumsum([0, *dataset.lengths[self._episodes]])
        self.cameras = list(cameras or open_package(dataset.files[self._episodes[0]]).cameras)
        for index in self._episodes:
            for camera in set(self.cameras) - set(dataset.facts[index].cameras):
                open_package(dataset.files[index]).observation(0, camera)  # Raises now, and not in a worker.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[operator.index(index)]
        slot = int(self._starts.searchsorted(index, "right")) - 1
        episode, keyframe = self._episodes[slot], index - int(self._starts[slot])
        package = open_package(self._files[episode])
        rgbs, pcds = (np.empty((len(self.cameras), 3, *package.size), np.float32) for _ in range(2))
        for number, camera in enumerate(self.cameras):
            observation = np.asarray(package.observation(keyframe, camera))
            rgbs[number], pcds[number] = observation[RGB] / 2 + 0.5, observation[XYZ]
        poses = [self._poses(arm, keyframe) for arm in package.arms]
        arrays = {"rgbs": rgbs, "pcds": pcds}
        for name, first in poses[0].items():
            arrays[name] = np.stack([each[name] for each in poses]) if len(poses) > 1 else first.copy()
        task, variation = task_and_variation(package.path.parent)
        number = episode_number(package.path)
        origin = {"task": task, "variation": variation, "episode": number, "keyframe": keyframe}
        return {name: torch.from_numpy(values) for name, values in arrays.items()} | origin

    def _poses(self, arm: Arm, keyframe: int) -> dict[str, NDArray[np.float32]]:
        history = np.arange(keyframe - _HISTORY + 1, keyframe + 1).clip(0)
        current, target = arm.currents[keyframe], arm.targets[keyframe]
        poses = {"action": target, "curr_gripper": current, "curr_gripper_history": arm.currents[history]}
        if self._trajectory_length:
            path = arm.trajectories[keyframe] if arm.trajectories else np.stack([current, target])
            poses["trajectory"] = _resample(path, self._trajectory_length)
        return poses


def _resample(poses: NDArray[np.float32], length: int) -> NDArray[np.float32]:
    """Evenly in time: a cubic spline for the position and the quaternion, and lines for the gripper.

    A quaternion and its negative are one rotation, so each is taken on the side of the one before it.
    """
    values = np.repeat(poses, 2 if len(poses) == 1 else 1, axis=0).astype(np.float64)
    turns = values[:, 3:7]
    cosines = (turns[1:] * turns[:-1]).sum(axis=1, keepdims=True)
    turns[1:] *= np.cumprod(np.where(cosines < 0, -1, 1), axis=0)
    times = np.linspace(0, len(values) - 1, length)
    left = np.minimum(times.astype(int), len(values) - 2)
    late = (times - left)[:, None]
    early = 1 - late
    curves = _curvatures(values)
    curves[:, 7] = 0
    result = early * values[left] + late * values[left + 1]
    result += ((early**3 - early) * curves[left] + (late**3 - late) * curves[left + 1]) / 6
    if len(values) == 2:  # Two poses may be far apart, and a chord would not turn at an even speed.
        arc = np.arccos(min(abs(cosines.item()), 1)) / np.pi
        result[:, 3:7] = early * np.sinc(early * arc) * turns[0] + late * np.sinc(late * arc) * turns[1]
    result[:, 3:7] /= np.linalg.norm(result[:, 3:7], axis=1, keepdims=True).clip(1e-10)
    return np.asarray(result, np.float32)


def _curvatures(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The second derivatives at the knots of a not-a-knot spline, which is SciPy's default."""
    count, bends = len(values), np.diff(values, 2, axis=0)
    if count < 4:
        return np.full_like(values, bends.sum(axis=0))
    system = 4 * np.eye(count) + np.eye(count, k=1) + np.eye(count, k=-1)
    system[0, :3] = system[-1, -3:] = 1, -2, 1
    return np.asarray(np.linalg.solve(system, np.pad(6 * bends, ((1, 1), (0, 0)))), np.float64)
