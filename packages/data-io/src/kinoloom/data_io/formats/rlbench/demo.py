"""One episode's folder: its steps, its pictures and what is computed from both."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...episode import Size
from ...errors import DatasetError
from ...keyframes import find_keyframes
from ...storage.reading import RESTORE
from ..common.folders import numbered, subfolders
from ..common.unpickling import as_numbers, load_pickle
from . import geometry
from .listing import STEPS_FILE, DemoFolder
from .steps import RECORD_AGAIN, Steps

_PICTURE = re.compile(r"(?:rgb_|depth_)?(\d+)\.png", re.IGNORECASE)


class Demo:
    def __init__(self, place: DemoFolder) -> None:
        self.place, self.folder = place, place.folder
        self._pictures: dict[str, dict[int, str]] = {}

    @cached_property
    def steps(self) -> Steps:
        return Steps(self.folder / STEPS_FILE)

    @property
    def variation(self) -> int:
        """The variation's number. The pickle has one too, but the two-arm simulator leaves that at 0."""
        if self.place.variation is not None:
            return self.place.variation
        path = self.folder / "variation_number.pkl"
        if not path.exists():
            return 0
        number = as_numbers(load_pickle(path))
        if number is None or number.size != 1 or number.dtype.kind not in "iu" or number.item() < 0:
            raise DatasetError(f"{path} does not hold the number of a variation; {RECORD_AGAIN}")
        return int(number.item())

    @property
    def descriptions(self) -> list[str]:
        """The wordings of the instruction; none where their file is missing or holds something else."""
        for folder in (self.folder, *self.folder.parents[:2]):
            if folder.is_relative_to(self.place.task_folder):
                with suppress(DatasetError):
                    texts = load_pickle(folder / "variation_descriptions.pkl")
                    texts = texts if isinstance(texts, list | tuple) else [texts]
                    if texts and all(isinstance(text, str) for text in texts):
                        return list(texts)
        return []

    def cameras(self, kind: str = "rgb") -> list[str]:
        """The cameras with pictures of a kind, "rgb" or "depth". The front one, the default, is first."""
        folders = [f for f in subfolders(self.folder) if f.name.endswith(f"_{kind}")]
        names = [f.name.removesuffix(f"_{kind}") for f in folders if numbered(f, _PICTURE, limit=16)]
        return sorted(names, key=lambda name: name != "front")

    def keyframes(self, *, wrap: bool = False) -> list[int]:
        def of_all_arms(name: str) -> NDArray[Any]:
            return np.hstack([self.steps.column(arm + name).reshape(len(self.steps), -1) for arm in arms])

        arms = self.steps.arms
        return find_keyframes(of_all_arms("gripper_open"), of_all_arms("joint_velocities"), wrap=wrap)

    def pictures(self, camera: str, kind: str) -> dict[int, str]:
        """The name of each step's file."""
        name = f"{camera}_{kind}"
        if name not in self._pictures:
            if not (files := dict(numbered(self.folder / name, _PICTURE))):
                raise DatasetError(
                    f"{self.folder / name} is missing or empty, so there is no camera {camera}; "
                    f"choose among {', '.join(self.cameras(kind)) or 'none'}, or {RESTORE}"
                )
            self._pictures[name] = files
        return self._pictures[name]

    def paths(self, camera: str, kind: str, steps: Sequence[int]) -> Iterator[Path]:
        """The file of each step. Raises at once if any is missing."""
        folder, files = self.folder / f"{camera}_{kind}", self.pictures(camera, kind)
        if missing := [step for step in steps if step not in files]:
            number, name = next(iter(files.items()))
            digits = len(name.rpartition("_")[2]) - len(".png")
            width = digits if "_" in name or digits > len(str(number)) else 0
            wanted = re.sub(r"\d+", f"{missing[0]:0{width}}", name)
            others = f", as are {len(set(missing)) - 1} more" if len(set(missing)) > 1 else ""
            raise DatasetError(
                f"{folder / wanted}, the frame of step {missing[0]}, is missing{others}; {RESTORE}"
            )
        return (folder / files[step] for step in steps)

    def colours(self, camera: str, steps: Sequence[int], size: Size | None) -> Iterator[NDArray[np.uint8]]:
        """The picture of each step, [H, W, 3]."""
        return _decode(self.paths(camera, "rgb", steps), size, rgb=True)

    def depths(self, camera: str, steps: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        """The depth of each step, [H, W] in metres."""
        pictures = _decode(self.paths(camera, "depth", steps), None, rgb=False)
        near, far = (self.steps.calibration(camera, part, steps) for part in ("near", "far"))
        return map(geometry.depth_m, pictures, near, far)

    def stored_size(self, camera: str, kind: str) -> Size:
        height, width, _ = next(_decode(self.paths(camera, kind, [0]), None, rgb=True)).shape
        return height, width

    def fill_points(self, camera: str, steps: Sequence[int], out: NDArray[np.float32]) -> Size | None:
        """Fill [N, 3, H, W] with world points, and return the size of the stored depth.

        Another size takes the nearest stored points, since a blend across an edge lies on neither side.
        """
        matrices = [self.steps.calibration(camera, part, steps) for part in ("intrinsics", "extrinsics")]
        stored = None
        for depth, intrinsics, extrinsics, points in zip(
            self.depths(camera, steps), *matrices, out, strict=True
        ):
            stored = depth.shape
            rows, columns = map(geometry.nearest, stored, points.shape[1:])
            if stored != points.shape[1:]:
                depth = depth[rows][:, columns]
            geometry.unproject(depth, rows, columns, intrinsics, extrinsics, points)
        return stored


def _decode(paths: Iterator[Path], size: Size | None, *, rgb: bool) -> Iterator[NDArray[np.uint8]]:
    shape = None
    for path in paths:
        try:
            (pixels,) = fastdecode.decode_images([path.read_bytes()], size, rgb=rgb, threads=1)
        except OSError as error:
            raise DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}") from None
        except fastdecode.DecodeError as error:
            raise DatasetError(f"{path}: {str(error).replace('image 0', 'the picture', 1)}") from None
        if pixels.dtype != np.uint8 or pixels.shape[2] < 3:
            raise DatasetError(f"{path} is not 8-bit RGB, in which RLBench stores depth; {RECORD_AGAIN}")
        if pixels.shape[:2] != (shape := shape or pixels.shape[:2]):
            raise DatasetError(f"{path} is not of the size of the pictures beside it; {RECORD_AGAIN}")
        yield pixels
