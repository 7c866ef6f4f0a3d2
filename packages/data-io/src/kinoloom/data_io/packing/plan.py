"""What goes into the package of one episode. Only the pictures at its keyframes are decoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from ..episode import Size
from ..errors import DatasetError
from ..formats.rlbench import geometry
from ..formats.rlbench.demo import Demo
from ..formats.rlbench.packages.package import RGB, XYZ, Arm, Package
from ..formats.rlbench.steps import CALIBRATION, RECORD_AGAIN
from ..writers.keyframes import MAX_OBSERVATION_BYTES

_ONE_ARM_CAMERAS = ("left_shoulder", "right_shoulder", "wrist", "front")
_TWO_ARM_CAMERAS = (
    "over_shoulder_left",
    "over_shoulder_right",
    "overhead",
    "wrist_right",
    "wrist_left",
    "front",
)
_OTHER_SIDE = {"right.": "left", "left.": "right"}
_MOST_KEYFRAMES = 32
_LONGEST_STEP_M = 0.05
"""At RLBench's 20 Hz, a gripper that usually moves this far in a step would go at 1 m/s."""


@dataclass(frozen=True)
class Settings:
    """What `pack` puts into each package."""

    cameras: Sequence[str] | None = None
    """The cameras to pack: by default the usual ones for one arm or two, as far as they are calibrated."""
    size: Size | None = (256, 256)
    """The (height, width) of the pictures. None keeps the stored size."""
    trajectories: bool = True
    """Store the poses between keyframes too."""
    every_step: bool | None = None
    """Keep every step, as for episodes whose steps are keyframes already. By default, where they are."""
    wrap: bool = False
    """Find keyframes as AnyBimanual does; see `find_keyframes`."""


class PackagePlan:
    """With a `trim`, the package has the keyframes within those steps, and the last of them."""

    def __init__(self, demo: Demo, settings: Settings, trim: range | None = None) -> None:
        self._demo, self._settings = demo, settings
        steps = demo.steps
        if len(trim or steps) < 2:
            raise DatasetError(f"{steps.path} has only one step, so there is no keyframe; {RECORD_AGAIN}")
        self._poses = [steps.poses(arm) for arm in steps.arms]
        if broken := np.flatnonzero(~np.isfinite(np.hstack(self._poses)).all(axis=1)).tolist():
            raise DatasetError(
                f"{steps.path} has a pose that is not finite at step {broken[0]}; {RECORD_AGAIN}"
            )
        every_step = _are_keyframes(self._poses) if settings.every_step is None else settings.every_step
        found = range(1, len(steps)) if every_step else demo.keyframes(wrap=settings.wrap)
        if trim:
            found = [*(step for step in found if trim[0] < step < trim[-1]), trim[-1]]
        self.frames = [trim[0] if trim else 0, *found]
        self._cameras = [self._cameras_of(arm) for arm in steps.arms]
        self._used = used = list(dict.fromkeys(camera for cameras in self._cameras for camera in cameras))
        for camera in used:  # A gap anywhere casts doubt on the numbers of the frames that are there.
            for kind in ("rgb", "depth"):
                demo.paths(camera, kind, range(len(steps)))
        self._size = settings.size or self._stored_size(used)
        height, width = self._size
        pictures = len(found) * sum(map(len, self._cameras))
        if pictures * 2 * 3 * height * width * 4 > MAX_OBSERVATION_BYTES:
            raise DatasetError(
                f"{demo.folder} has {len(found)} keyframes, which at {width}x{height} pass the 2 GiB that a "
                "package holds; use fewer --cameras or a smaller --image_size"
            )

    def difference(self, package: Package) -> str | None:
        """How a package differs from the one that this plan gives, without a look at any picture."""
        if [arm.cameras for arm in package.arms] != self._cameras:
            return "other cameras"
        if package.size != self._size:
            return "another image size"
        for arm, poses in zip(package.arms, self._poses, strict=True):
            if not np.array_equal(np.vstack([arm.currents[:1], arm.targets]), poses[self.frames]):
                return "other keyframes"
            if bool(arm.trajectories) != self._settings.trajectories:
                return "trajectories" if arm.trajectories else "no trajectories"
        return None

    def digest(self) -> str:
        """A hash of the poses, matrices and picture files that the package is made from. None is decoded."""
        demo, digest = self._demo, xxh3_128(np.hstack(self._poses).tobytes())
        for camera in self._used:
            for part in CALIBRATION:
                digest.update(demo.steps.calibration(camera, part, self.frames).tobytes())
            for kind in ("rgb", "depth"):
                for path in demo.paths(camera, kind, self.frames[:-1]):
                    digest.update(demo.read(path))
        return digest.hexdigest()

    def arms(self) -> list[Arm]:
        frames, arms = self.frames, []
        seen: dict[str, tuple[NDArray[np.float32], Size]] = {}
        for cameras, poses in zip(self._cameras, self._poses, strict=True):
            observations = np.empty((len(frames) - 1, len(cameras), 2, 3, *self._size), np.float32)
            attention = np.empty((len(frames), len(cameras), 2), np.int64)
            for number, camera in enumerate(cameras):
                if camera in seen:
                    observations[:, number] = seen[camera][0]
                else:
                    seen[camera] = observations[:, number], self._observe(camera, observations[:, number])
                intrinsics = self._demo.intrinsics(camera, frames, seen[camera][1])
                extrinsics = self._demo.steps.calibration(camera, "extrinsics", frames)
                attention[:, number] = geometry.project(
                    poses[frames, :3], intrinsics, extrinsics, seen[camera][1], self._size
                )
            paths = [poses[a : b + 1] for a, b in pairwise(frames)] if self._settings.trajectories else []
            arms.append(Arm(cameras, observations, poses[frames[1:]], poses[frames[:-1]], attention, paths))
        return arms

    def _observe(self, camera: str, out: NDArray[np.float32]) -> Size:
        """Fill [K, 2, 3, H, W], and return the stored size."""
        steps = self.frames[:-1]
        for pixels, colours in zip(self._demo.colours(camera, steps, self._size), out[:, RGB], strict=True):
            colours[...] = pixels.transpose(2, 0, 1)
            # In this order, the rounding is that of existing packages.
            colours /= 255
            colours -= 0.5
            colours *= 2
        stored = self._demo.fill_points(camera, steps, out[:, XYZ])
        assert stored is not None
        return stored

    def _cameras_of(self, arm: str) -> list[str]:
        """Each of two arms leaves out the other side's cameras, and has the usual ones in a fixed order."""
        calibrated, usual = self._demo.steps.calibrated_cameras, _TWO_ARM_CAMERAS if arm else _ONE_ARM_CAMERAS
        cameras = list(self._settings.cameras or [name for name in usual if name in calibrated] or calibrated)
        if not cameras:
            raise DatasetError(f"{self._demo.steps.path} has the matrices of no camera; {RECORD_AGAIN}")
        if not arm:
            return cameras
        if not (own := [name for name in cameras if _OTHER_SIDE[arm] not in name.split("_")]):
            raise DatasetError(
                f"{self._demo.folder} has two arms, but no camera for the {arm[:-1]}; add to --cameras"
            )
        return sorted(own, key=lambda name: usual.index(name) if name in usual else len(usual))

    def _stored_size(self, cameras: list[str]) -> Size:
        sizes = {self._demo.stored_size(camera, "depth") for camera in cameras}
        if len(sizes) > 1:
            raise DatasetError(f"{self._demo.folder} has cameras of different sizes; choose an --image_size")
        return sizes.pop()


def _are_keyframes(poses: Sequence[NDArray[np.float32]]) -> bool:
    """Whether the steps are too few and too far apart for a recording of the whole motion."""
    changes = np.diff(poses, axis=1)
    moves = np.linalg.norm(changes[..., :3], axis=2).max(axis=0)
    grips = changes[..., 7].any(axis=0)  # A keyframe may only open or close a gripper.
    moves = moves if grips.all() else moves[~grips]
    return len(poses[0]) <= _MOST_KEYFRAMES and bool(np.median(moves) > _LONGEST_STEP_M)
