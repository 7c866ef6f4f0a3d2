"""One package. Opening it reads the poses; the pictures stay compressed until one is asked for."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....episode import Size
from ....errors import DatasetError
from ....storage.fingerprints import file_fingerprint
from ....storage.reading import RESTORE
from ...common.unpickling import StoredArray, as_numbers, load_pickle

RGB, XYZ = 0, 1

_ARMS_BY_SLOTS = {5: 1, 6: 1, 10: 2, 12: 2}
_MAX_TRAJECTORY_BYTES = 1 << 28
_MAX_CAMERAS = 64
_ARRAYS = (StoredArray, np.ndarray)

LazyArray = StoredArray | NDArray[Any]


@dataclass(frozen=True)
class Arm:
    """One arm's slots, for K keyframes. A pose is position, quaternion (x, y, z, w) and 1 for open."""

    cameras: list[str]
    observations: Any
    """[K][camera][RGB or XYZ] gives [3, H, W]: colour from -1 to 1, or world points in metres or NaN."""
    targets: NDArray[np.float32]
    """The pose to reach from each keyframe, [K, 8]."""
    currents: NDArray[np.float32]
    """The pose at each keyframe, [K, 8]."""
    attention: NDArray[np.int64] | None
    """[K or K + 1, camera, 2]: the gripper's (column, row)."""
    trajectories: list[NDArray[np.float32]]
    """[steps, 8] from each current pose to its target, or an empty list."""


class Package:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.suffix.lower() == ".npy":
            raise DatasetError(f"{path} is an array of objects, which is not read; pack the episode again")
        slots = load_pickle(path, blosc=path.suffix.lower() != ".pkl")
        self._check(
            isinstance(slots, list | tuple) and len(slots) in _ARMS_BY_SLOTS, "a list of 6 or 12 slots"
        )
        count = _ARMS_BY_SLOTS[len(slots)]
        self.arms = [self._arm(*slots[first::count]) for first in range(count)]
        self._check(len({len(arm.targets) for arm in self.arms}) == 1, "as many keyframes for both arms")
        sizes = {picture.shape[-2:] for arm in self.arms for picture in arm.observations}
        self._check(len(sizes) == 1, "observations of one size")
        self.size: Size = sizes.pop()
        self.cameras = list(dict.fromkeys(camera for arm in self.arms for camera in arm.cameras))

    def __len__(self) -> int:
        return len(self.arms[0].targets)

    def observation(self, keyframe: int, camera: str) -> LazyArray:
        """The colours and world points of one camera at one keyframe, [2, 3, H, W]."""
        for arm in self.arms:
            if camera in arm.cameras:
                stored: LazyArray = arm.observations[keyframe][arm.cameras.index(camera)]
                return stored
        raise DatasetError(
            f"{self.path} has no camera {camera}; choose among {', '.join(self.cameras)}, or pack it again"
        )

    def _arm(
        self,
        frame_ids: Any,
        observations: Any,
        targets: Any,
        attention: Any,
        currents: Any,
        trajectories: Any = (),
    ) -> Arm:
        ids = as_numbers(frame_ids)
        if ids is not None and not ids.size:
            raise DatasetError(f"{self.path} is an empty episode, with no keyframes; remove it")
        self._check(ids is not None and ids.ndim == 1 and ids.dtype.kind in "iu", "a list of frame ids")
        assert ids is not None
        chosen: list[int] = ids.tolist()
        self._check(len(set(chosen)) == len(chosen), "different frame ids")

        def pick(slot: Any, what: str) -> list[Any]:
            listed = isinstance(slot, list | tuple) or (isinstance(slot, _ARRAYS) and slot.shape != ())
            self._check(listed and min(chosen) >= 0 and max(chosen) < len(slot), f"{what} for each frame id")
            return [slot[each] for each in chosen]

        pictures = pick(observations, "an observation")
        self._check(
            all(
                isinstance(p, _ARRAYS) and p.dtype.kind == "f" and p.shape == pictures[0].shape
                for p in pictures
            )
            and len(shape := pictures[0].shape) == 5
            and shape[1:3] == (2, 3)
            and shape[0] <= _MAX_CAMERAS
            and 0 not in shape,
            "float observations of shape [K, cameras, 2, 3, H, W]",
        )
        cameras, pixels = [f"camera{number}" for number in range(shape[0])], None
        if isinstance(attention, list | tuple) and attention:
            rows = pick(attention, "attention pixels") + list(attention[max(chosen) + 1 :][:1])
            cameras, pixels = self._attention(rows, shape[0])
        ends = [self._poses(pick(slot, "a pose"), single=True) for slot in (targets, currents)]
        absent = isinstance(trajectories, list | tuple) and not trajectories
        paths = [] if absent else self._poses(pick(trajectories, "a trajectory"), single=False)
        return Arm(cameras, pictures, np.concatenate(ends[0]), np.concatenate(ends[1]), pixels, paths)

    def _attention(self, rows: list[Any], count: int) -> tuple[list[str], NDArray[np.int64] | None]:
        """The order of the keys is the only record of the cameras. Unreadable pixels are left out."""
        self._check(
            all(isinstance(row, dict) and len(row) == count for row in rows)
            and all(isinstance(name, str) for name in rows[0]),
            f"the names of its {count} cameras with the attention pixels",
        )
        cameras, pixels = list(rows[0]), []
        for pixel in (as_numbers(row.get(camera)) for row in rows for camera in cameras):
            if pixel is None or pixel.shape != (2,) or not np.isfinite(pixel).all():
                return cameras, None
            pixels.append(pixel)
        return cameras, np.array(pixels, np.int64).reshape(len(rows), count, 2)

    def _poses(self, items: list[Any], *, single: bool) -> list[NDArray[np.float32]]:
        poses, size = [], 0
        for pose in map(as_numbers, items):
            self._check(pose is not None and pose.shape[-1:] == (8,), "poses of 8 numbers")
            assert pose is not None
            self._check(pose.size == 8 if single else pose.size > 0, "poses of 8 numbers")
            size += pose.nbytes
            self._check(size <= _MAX_TRAJECTORY_BYTES, "trajectories of a sane length")
            poses.append(pose.astype(np.float32).reshape(-1, 8))
        return poses

    def _check(self, holds: bool, what: str) -> None:
        if not holds:
            raise DatasetError(f"{self.path} is no keyframe package: it does not hold {what}; pack it again")


def open_package(path: Path) -> Package:
    """A package, from an LRU cache, since samples come in any order. Each takes some kilobytes."""
    try:
        return _open(path, file_fingerprint(path))
    except OSError as error:
        raise DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}") from None


@lru_cache(maxsize=512)
def _open(path: Path, fingerprint: str) -> Package:
    return Package(path)
