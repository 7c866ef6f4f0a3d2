"""One episode's folder: its steps, its pictures and what is computed from both."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...episode import Size
from ...errors import DatasetError
from ...keyframes import find_keyframes
from ...storage import lexists, scandir
from ...storage.lfs import refuse_lfs_pointer
from ...storage.reading import RESTORE, well_formed
from ..common.folders import numbered, subfolders
from ..common.unpickling import as_numbers, load_pickle
from . import geometry
from .listing import STEPS_FILE, DemoFolder
from .steps import CLASSES, RECORD_AGAIN, Steps

_PICTURES = {
    "rgb": re.compile(r"(?:rgb_)?(\d+)\.(?:png|jpe?g)", re.IGNORECASE),
    "depth": re.compile(r"(?:depth_)?(\d+)\.png", re.IGNORECASE),
}
_SUFFIXES = (".png", ".jpg", ".jpeg")


class Demo:
    """With `keep_files`, a picture's file is read only once, and its bytes are kept."""

    def __init__(self, place: DemoFolder, *, keep_files: bool = False) -> None:
        self.place, self.folder = place, place.folder
        self.read: Callable[[Path], bytes] = cache(_read) if keep_files else _read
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
            path = folder / "variation_descriptions.pkl"
            if folder.is_relative_to(self.place.task_folder) and lexists(path):
                texts = load_pickle(path, classes=CLASSES)
                texts = texts if isinstance(texts, list | tuple) else [texts]
                if texts and all(isinstance(text, str) for text in texts):
                    return list(map(well_formed, texts))
        return []

    def cameras(self, kind: str = "rgb") -> list[str]:
        """The cameras with pictures of a kind, "rgb" or "depth". The front one, the default, is first."""
        folders = [f for f in subfolders(self.folder) if f.name.endswith(f"_{kind}")]
        names = [f.name.removesuffix(f"_{kind}") for f in folders if _has_pictures(f)]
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
            try:
                files = dict(numbered(self.folder / name, _PICTURES[kind]))
            except OSError as error:
                raise _unreadable(self.folder / name, error) from None
            if not files:
                raise DatasetError(
                    f"{self.folder / name} is missing or empty, or has no file named like 0.png, so there is "
                    f"no camera {camera}; "
                    f"choose among {', '.join(self.cameras(kind)) or 'none'}, or {RESTORE}"
                )
            self._pictures[name] = files
        return self._pictures[name]

    def paths(self, camera: str, kind: str, steps: Sequence[int]) -> Iterator[Path]:
        """The file of each step. Raises at once if any is missing."""
        folder, files = self.folder / f"{camera}_{kind}", self.pictures(camera, kind)
        if missing := [step for step in steps if step not in files]:
            number, name = next(iter(files.items()))
            digits = len(name.rpartition("_")[2].partition(".")[0])
            width = digits if "_" in name or digits > len(str(number)) else 0
            wanted = re.sub(r"\d+", f"{missing[0]:0{width}}", name)
            others = f", as are {len(set(missing)) - 1} more" if len(set(missing)) > 1 else ""
            raise DatasetError(
                f"{folder / wanted}, the frame of step {missing[0]}, is missing{others}; {RESTORE}"
            )
        return (folder / files[step] for step in steps)

    def colours(self, camera: str, steps: Sequence[int], size: Size | None) -> Iterator[NDArray[np.uint8]]:
        """The picture of each step, [H, W, 3]."""
        return self._decode(self.paths(camera, "rgb", steps), size, rgb=True)

    def depths(self, camera: str, steps: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        """The depth of each step, [H, W] in metres."""
        pictures = self._decode(self.paths(camera, "depth", steps), None, rgb=False)
        near, far = (self.steps.calibration(camera, part, steps) for part in ("near", "far"))
        return map(geometry.depth_m, pictures, near, far)

    def stored_size(self, camera: str, kind: str) -> Size:
        height, width, _ = next(self._decode(self.paths(camera, kind, [0]), None, rgb=True)).shape
        return height, width

    def intrinsics(self, camera: str, steps: Sequence[int], stored: Size) -> NDArray[np.float64]:
        """The intrinsic matrix of each step, [N, 3, 3], for pictures whose files have the size `stored`."""
        if (matrices := geometry.fitted(self.steps.calibration(camera, "intrinsics", steps), stored)) is None:
            raise DatasetError(
                f"{self.steps.path} has a {camera}_camera_intrinsics that is not for pictures of "
                f"{stored[1]}x{stored[0]}; use the pictures as they were recorded, or scale the matrix too"
            )
        return matrices

    def fill_points(self, camera: str, steps: Sequence[int], out: NDArray[np.float32]) -> Size | None:
        """Fill [N, 3, H, W] with world points, and return the size of the stored depth.

        Another size takes the nearest stored points, since a blend across an edge lies on neither side.
        """
        poses, stored = self.steps.calibration(camera, "extrinsics", steps), None
        for number, (depth, points) in enumerate(zip(self.depths(camera, steps), out, strict=True)):
            if stored is None:
                intrinsics = self.intrinsics(camera, steps, depth.shape)
            stored = depth.shape
            rows, columns = map(geometry.nearest, stored, points.shape[1:])
            if stored != points.shape[1:]:
                depth = depth[rows][:, columns]
            geometry.unproject(depth, rows, columns, intrinsics[number], poses[number], points)
        return stored

    def _decode(self, paths: Iterator[Path], size: Size | None, *, rgb: bool) -> Iterator[NDArray[np.uint8]]:
        shape = None
        for path in paths:
            try:
                (pixels,) = fastdecode.decode_images([self.read(path)], size, rgb=rgb, threads=1)
            except fastdecode.DecodeError as error:
                refuse_lfs_pointer(path)
                raise DatasetError(f"{path}: {str(error).replace('image 0', 'the picture', 1)}") from None
            if pixels.dtype != np.uint8 or pixels.shape[2] < 3:
                raise DatasetError(f"{path} is not 8-bit RGB, in which RLBench stores depth; {RECORD_AGAIN}")
            if pixels.shape[:2] != (shape := shape or pixels.shape[:2]):
                raise DatasetError(f"{path} is not of the size of the pictures beside it; {RECORD_AGAIN}")
            yield pixels


def _has_pictures(folder: Path) -> bool:
    """Whether a folder has any picture, even under a name that tells no step: reading then refuses it."""
    with scandir(folder) as entries:
        return any(entry.name.lower().endswith(_SUFFIXES) and entry.name[0] != "." for entry in entries)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> DatasetError:
    return DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}")
