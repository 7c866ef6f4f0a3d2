from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ....episode import Crop, Size
from ....errors import DatasetError
from ....media.pictures import fit_frames
from ...common.facts import Facts, FactsDataset, FactsEpisode
from ...common.files import part_fingerprint
from .listing import task_and_variation
from .package import RGB, XYZ, Package, open_package
from .stamps import verified_source

_PREFIXES = {1: ("",), 2: ("right.", "left.")}


class PackageDataset(FactsDataset):
    """An episode's steps are the observations of its package: the start and each keyframe but the last."""

    format = "rlbench-packages"
    _state_names = ("gripper", "right.gripper", "left.gripper")
    _action_names = ("action", "right.action", "left.action")

    def __init__(self, path: Path, files: list[Path], unlisted: Sequence[str] = ()) -> None:
        self.path, self.files, self.unlisted = path, files, unlisted

    def _places(self) -> Sequence[Path]:
        return self.files

    def _facts(self, index: int) -> Facts:
        package = open_package(self.files[index])
        shapes = {name: list(values.shape[1:]) for name, values in _columns(package).items()}
        return Facts(len(package), sorted(package.cameras, key=lambda name: name != "front"), shapes)

    def _episode(self, index: int) -> "PackageEpisode":
        return PackageEpisode(self, index)


class PackageEpisode(FactsEpisode):
    dataset: PackageDataset

    @property
    def _file(self) -> Path:
        return self.dataset.files[self.index]

    @property
    def name(self) -> str:
        return f"{self._file.parent.name}/{self._file.name}"

    @property
    def task(self) -> str:
        """The name of the task, since a package stores no instruction."""
        return task_and_variation(self._file.parent)[0].replace("_", " ")

    @property
    def variation(self) -> int:
        return task_and_variation(self._file.parent)[1]

    @property
    def keyframes(self) -> list[int]:
        return list(range(1, len(self)))

    def trajectory(self, step: int) -> NDArray[np.float32] | None:
        """Every pose from a step's `state` to its action, [steps, 8 per arm], where they were stored."""
        arms, (step,) = open_package(self._file).arms, self._steps([step]).tolist()
        if not all(arm.trajectories for arm in arms):
            return None
        return np.hstack([arm.trajectories[step] for arm in arms])

    def point_cloud(self, camera: str, indices: ArrayLike) -> NDArray[np.float32]:
        """The world point of each pixel, [N, H, W, 3] in metres, and NaN for a missing reading."""
        self._require("camera", camera, self.cameras)
        return np.ascontiguousarray(self._read(camera, self._steps(indices), XYZ))

    def fingerprint(self, camera: str) -> str | None:
        return part_fingerprint(self._file, camera)

    def problems(self) -> Iterator[str]:
        try:
            self.verify()
            package = open_package(self._file)
            for arm in package.arms:
                pictures = map(np.asarray, arm.observations)
                if any(np.isinf(each).any() or np.isnan(each[:, RGB]).any() for each in pictures):
                    yield f"{self._file} has colours or points that are not finite; pack it again"
                ends = np.array([path[[0, -1]] for path in arm.trajectories])
                poses = np.stack([arm.currents, arm.targets], 1)
                if len(ends) and not np.allclose(ends, poses, equal_nan=True):
                    yield f"{self._file} has a trajectory that does not join its two poses; pack it again"
        except DatasetError as error:
            yield str(error)

    def verify(self) -> None:
        if self._file.suffix.lower() == ".dat":
            verified_source(self._file)

    def _column(self, name: str) -> NDArray[Any]:
        return _columns(open_package(self._file))[name].copy()

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        colours = np.nan_to_num(self._read(camera, steps, RGB)).clip(-1, 1)
        return fit_frames(np.rint((colours + 1) * 127.5).astype(np.uint8), size, crop)

    def _frame_size(self, camera: str) -> Size:
        height, width = open_package(self._file).observation(0, camera).shape[-2:]
        return height, width

    def _read(self, camera: str, steps: NDArray[np.int64], kind: int) -> NDArray[np.float32]:
        package = open_package(self._file)
        values = np.empty((len(steps), 3, *package.size), np.float32)
        for picture, step in zip(values, steps.tolist(), strict=True):
            picture[...] = package.observation(step, camera)[kind]
        return values.transpose(0, 2, 3, 1)


def _columns(package: Package) -> dict[str, NDArray[Any]]:
    columns: dict[str, NDArray[Any]] = {}
    for prefix, arm in zip(_PREFIXES[len(package.arms)], package.arms, strict=True):
        columns |= {f"{prefix}action": arm.targets, f"{prefix}gripper": arm.currents}
        if arm.attention is not None:
            for number, camera in enumerate(arm.cameras):
                columns[f"{prefix}{camera}_attention"] = arm.attention[: len(package), number]
    if paths := package.arms[0].trajectories:
        columns["demo_step"] = np.cumsum([0, *(len(path) - 1 for path in paths[:-1])])
    return columns
