"""The numbers in `low_dim_obs.pkl`, as columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ..common.unpickling import PickledObject, as_numbers, load_pickle

RECORD_AGAIN = "record or copy the episode again, or remove it"
TWO_ARMS = ("right.", "left.")
CALIBRATION = {"intrinsics": (3, 3), "extrinsics": (4, 4), "near": (), "far": ()}

CLASSES = (
    "rlbench.demo.Demo",
    "rlbench.backend.observation.Observation",
    "rlbench.backend.observation.UnimanualObservation",
    "rlbench.backend.observation.BimanualObservation",
    "rlbench.backend.observation.UnimanualObservationData",
)
_PICTURE_FIELDS = ("_rgb", "_depth", "_mask", "_point_cloud")
_MAX_COLUMN_BYTES = 1 << 28
_MAX_FIELDS = 512


class Steps:
    def __init__(self, path: Path) -> None:
        self.path = path
        steps = load_pickle(path, classes=CLASSES)
        if isinstance(steps, PickledObject):
            steps = steps.fields.get("_observations")
        if not isinstance(steps, list | tuple) or not all(isinstance(step, PickledObject) for step in steps):
            raise DatasetError(f"{path} holds neither a Demo nor a list of observations; {RECORD_AGAIN}")
        if not steps:
            raise DatasetError(f"{path} is an empty episode, with no steps; {RECORD_AGAIN}")
        self._steps: list[dict[Any, Any]] = [step.fields for step in steps]
        first = self._steps[0]
        has_two_arms = all(isinstance(first.get(arm[:-1]), PickledObject) for arm in TWO_ARMS)
        self.arms = TWO_ARMS if has_two_arms else ("",)
        """What the names of each arm's columns start with."""
        self._locations = self._find_columns(first)
        self._columns: dict[str, NDArray[Any]] = {}

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def calibrated_cameras(self) -> list[str]:
        ending = "_camera_extrinsics"
        return [name.removesuffix(ending) for name in self._locations if name.endswith(ending)]

    def shapes(self) -> dict[str, list[int]]:
        """The shape of one row of each column, with the derived `action` last."""
        shapes = {name: list(self.rows(name, [0]).shape[1:]) for name in self._locations}
        for arm in self.arms:
            if shapes.get(f"{arm}gripper_pose") == [7] and f"{arm}gripper_open" in shapes:
                shapes.setdefault(f"{arm}action", [8])
        return shapes

    def column(self, name: str) -> NDArray[Any]:
        if name not in self._columns:
            if name not in self._locations and name in (f"{arm}action" for arm in self.arms):
                poses = self.poses(name.removesuffix("action"))
                self._columns[name] = np.concatenate([poses[1:], poses[-1:]])
            else:
                self._columns[name] = self.rows(name, range(len(self)))
        return self._columns[name].copy()

    def poses(self, arm: str) -> NDArray[np.float32]:
        """An arm's poses, [T, 8]: position, quaternion (x, y, z, w) and whether the gripper is open."""
        pose, opening = self.column(f"{arm}gripper_pose"), self.column(f"{arm}gripper_open")
        if pose.shape[1:] != (7,) or opening.size != len(self):
            raise DatasetError(
                f"{self.path} does not have 7 numbers in {arm}gripper_pose and one in {arm}gripper_open; "
                f"{RECORD_AGAIN}"
            )
        return np.column_stack([pose, opening.reshape(-1)]).astype(np.float32)

    def calibration(self, camera: str, part: str, steps: Sequence[int]) -> NDArray[np.float64]:
        """One of `CALIBRATION` at each of the steps."""
        name, shape = f"{camera}_camera_{part}", CALIBRATION[part]
        values = self.rows(name, steps).astype(np.float64) if len(steps) else np.empty((0, *shape))
        if (
            values.shape[1:] != shape
            or not np.isfinite(values).all()
            or (shape and not np.linalg.det(values[:, :3, :3]).all())
        ):
            kind = f"an invertible {shape[0]}x{shape[1]} matrix" if shape else "a finite number"
            raise DatasetError(f"{self.path} has a {name} that is not {kind}; {RECORD_AGAIN}")
        return values

    def rows(self, name: str, steps: Sequence[int]) -> NDArray[Any]:
        if name not in self._locations:
            raise DatasetError(f"{self.path} has no {name}; {RECORD_AGAIN}")
        part, field = self._locations[name]
        rows: list[NDArray[Any]] = []
        for step in steps:
            row = _numbers(_part(self._steps[step], part).get(field))
            if row is None or (rows and row.shape != rows[0].shape):
                fault = "no numbers" if row is None else "another shape"
                raise DatasetError(f"{self.path} has {fault} in {name} at step {step}; {RECORD_AGAIN}")
            if row.nbytes * len(steps) > _MAX_COLUMN_BYTES:
                raise DatasetError(
                    f"{self.path} has over {_MAX_COLUMN_BYTES >> 20} MiB in {name}; {RECORD_AGAIN}"
                )
            rows.append(row)
        return np.array(rows)

    def _find_columns(self, first: dict[Any, Any]) -> dict[str, tuple[str, str]]:
        """For each column, the part of a step that holds it ("" for the step itself) and its name there."""
        locations = {}
        for prefix in dict.fromkeys((*self.arms, "")):
            for field in _part(first, prefix[:-1]):
                if isinstance(field, str) and not field.endswith(_PICTURE_FIELDS):
                    locations[prefix + field] = prefix[:-1], field
        endings = tuple(f"_camera_{part}" for part in CALIBRATION)
        for field in _part(first, "misc"):
            if isinstance(field, str) and field.endswith(endings):
                locations[field] = "misc", field
        if len(locations) > _MAX_FIELDS:
            raise DatasetError(f"{self.path} has over {_MAX_FIELDS} fields in a step; {RECORD_AGAIN}")
        return {
            name: (part, field)
            for name, (part, field) in locations.items()
            if (value := _numbers(_part(first, part).get(field))) is not None and value.size
        }


def _part(step: dict[Any, Any], name: str) -> dict[Any, Any]:
    part = step.get(name) if name else step
    if isinstance(part, PickledObject):
        return part.fields
    return part if isinstance(part, dict) else {}


def _numbers(value: object) -> NDArray[Any] | None:
    # The two-arm simulator wraps `task_low_dim_state` in a tuple.
    return as_numbers(value[0] if isinstance(value, tuple) and len(value) == 1 else value)
