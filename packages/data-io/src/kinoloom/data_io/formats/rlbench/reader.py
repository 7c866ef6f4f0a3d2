import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...episode import Crop, Size
from ...errors import DatasetError
from ...media.pictures import fit_frames
from ...storage.fingerprints import file_fingerprint
from ..common.facts import Facts, FactsDataset, FactsEpisode
from ..common.folders import subfolders
from .demo import Demo
from .listing import STEPS_FILE, DemoFolder
from .steps import RECORD_AGAIN, TWO_ARMS

_ARMS = ("", *TWO_ARMS)


class RLBenchDataset(FactsDataset):
    format = "rlbench"
    _state_names = tuple(arm + name for arm in _ARMS for name in ("gripper_pose", "gripper_open"))
    _action_names = tuple(f"{arm}action" for arm in _ARMS)

    def __init__(self, path: Path, places: list[DemoFolder], unlisted: Sequence[str] = ()) -> None:
        self.path, self.places, self.unlisted = path, places, unlisted

    def _places(self) -> Sequence[Path]:
        return [place.folder for place in self.places]

    def _parts(self, place: Path) -> Sequence[Path]:
        return [place / STEPS_FILE, *subfolders(place)]

    def _facts(self, index: int) -> Facts:
        demo = Demo(self.places[index])
        return Facts(len(demo.steps), demo.cameras(), demo.steps.shapes(), demo.cameras("depth"))

    def _episode(self, index: int) -> "RLBenchEpisode":
        return RLBenchEpisode(self, index)


class RLBenchEpisode(FactsEpisode):
    dataset: RLBenchDataset

    def __init__(self, dataset: RLBenchDataset, index: int) -> None:
        super().__init__(dataset, index)
        self._demo = Demo(dataset.places[index])

    @property
    def name(self) -> str:
        return self._demo.place.name

    @property
    def task(self) -> str:
        return next(iter(self.descriptions), self._demo.place.task_folder.name.replace("_", " "))

    @property
    def descriptions(self) -> list[str]:
        """Every wording of the instruction."""
        return self._demo.descriptions

    @property
    def variation(self) -> int:
        return self._demo.variation

    @property
    def keyframes(self) -> list[int] | None:
        needed = [arm + name for arm in _ARMS for name in ("gripper_open", "joint_velocities")]
        if self._fault or not len(self):
            return None
        recorded = sum(name in self.columns for name in needed)
        return self._demo.keyframes() if recorded == 2 * len(self._demo.steps.arms) else None

    @property
    def depth_cameras(self) -> list[str]:
        return list(self.dataset.depth_cameras) if len(self) and not self._fault else []

    def intrinsics(self, camera: str, indices: ArrayLike) -> NDArray[np.float64]:
        """A camera's intrinsic matrix at each step, [N, 3, 3], for depth maps of the stored size."""
        demo, steps = self._demo, self._steps(indices).tolist()
        for kind in ("depth", "rgb"):
            if camera in demo.cameras(kind):
                return demo.intrinsics(camera, steps, demo.stored_size(camera, kind))
        return demo.steps.calibration(camera, "intrinsics", steps)

    def extrinsics(self, camera: str, indices: ArrayLike) -> NDArray[np.float64]:
        """A camera's pose at each step, [N, 4, 4], from the camera to the world."""
        return self._demo.steps.calibration(camera, "extrinsics", self._steps(indices).tolist())

    def point_cloud(self, camera: str, indices: ArrayLike, size: Size | None = None) -> NDArray[np.float32]:
        """The world point of each pixel, [N, H, W, 3] in metres, and NaN for a missing reading."""
        self._require("depth camera", camera, self.depth_cameras)
        steps = self._steps(indices).tolist()
        points = np.empty((len(steps), 3, *(size or self._demo.stored_size(camera, "depth"))), np.float32)
        self._demo.fill_points(camera, steps, points)
        return np.ascontiguousarray(points.transpose(0, 2, 3, 1))

    def fingerprint(self, camera: str) -> str | None:
        if self._fault:
            return None
        with suppress(DatasetError, OSError):
            folder, names = self._demo.folder / f"{camera}_rgb", self._demo.pictures(camera, "rgb").values()
            fingerprints = [file_fingerprint(f"{folder}/{name}") for name in names]
            return hashlib.blake2b(ascii(fingerprints).encode(), digest_size=16).hexdigest()
        return None

    def problems(self) -> Iterator[str]:
        if self._fault:
            yield self._fault
            return
        for kind in ("rgb", "depth"):
            for camera in self._demo.cameras(kind):
                try:
                    last = max(self._demo.pictures(camera, kind))
                except DatasetError as error:
                    yield str(error)
                    continue
                if last >= len(self):
                    yield (
                        f"{self._demo.folder}/{camera}_{kind} has a frame for step {last}, but the episode "
                        f"has {len(self)} steps; {RECORD_AGAIN}"
                    )
        for camera, part in product(self._demo.cameras("depth"), ("intrinsics", "extrinsics")):
            try:
                self._demo.steps.calibration(camera, part, range(len(self)))
            except DatasetError as error:
                yield str(error)

    def _column(self, name: str) -> NDArray[Any]:
        return self._demo.steps.column(name)

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        if not len(steps):
            return fit_frames(np.empty((0, *self.frame_size(camera), 3), np.uint8), size, crop)
        frames = np.stack(list(self._demo.colours(camera, steps.tolist(), None if crop else size)))
        return fit_frames(frames, size, crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        if not len(steps):
            return np.empty((0, *self._demo.stored_size(camera, "depth")), np.float32)
        return np.stack(list(self._demo.depths(camera, steps.tolist())))

    def _frame_size(self, camera: str) -> Size:
        self._demo.paths(camera, "rgb", range(len(self)))
        return self._demo.stored_size(camera, "rgb")
