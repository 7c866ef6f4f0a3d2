"""What one file holds, and the steps that all layouts share. It is kept as JSON in the index."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from ...errors import DatasetError
from ..common.depth import Kind
from .files import DAMAGE, OpenFiles, explained
from .probing import Array, survey
from .values import as_table, as_text, as_truth

INSTRUCTIONS = ("language_instruction", "instruction", "language_raw", "task_description", "task")

ACTIONS = ("actions", "action")
_SUCCESS = ("success", "is_success")


@dataclass
class Contents:
    layout: str = ""
    """The tool that wrote it, such as "aloha", or "own"; empty for a file that holds no episodes."""
    fault: str = ""
    faults: dict[str, str] = field(default_factory=dict)
    """Why some groups could not be looked into."""
    episodes: list[tuple[str, int, str]] = field(default_factory=list)
    """The group, length and instruction of each episode."""
    pieces: list[tuple[int, int]] = field(default_factory=list)
    """Where episodes lie end to end, the first row of each, and the number of rows that its arrays have."""
    spare_rows: int = 0
    """1 where an array may have one more row, with what was observed after the last action."""
    successes: dict[str, bool] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    """The share of the episodes that have a row of each array for each step. It may be 0."""
    depths: dict[str, Kind] = field(default_factory=dict)
    motions: list[str] = field(default_factory=list)
    """Digests of the robot's readings in a few episodes, by which a copy of them is known."""
    others: list[str] = field(default_factory=list)
    """What the file holds outside its episodes."""
    fps: float | None = None
    fps_is_assumed: bool = False
    fps_is_derived: bool = False
    """Whether the rate comes from a simulator's time step."""
    robot: str | None = None
    control: str = ""
    """What the actions command, where the writer names it."""
    way_up: str = "upright"
    swapped: bool = False
    """Whether its JPEG and PNG files have red and blue swapped."""
    observation: str = "before"
    linked: bool = False
    """Whether the file draws on other files, whose changes its own fingerprint does not show."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.arrays = {
            name: Array(role, tuple(shape), dtype) for name, (role, shape, dtype) in self.arrays.items()
        }

    def channels(self, camera: str) -> str:
        is_encoded = camera in self.arrays and not self.arrays[camera].dtype
        return "bgr" if self.swapped and is_encoded else "rgb"


def add_episodes(
    open_files: OpenFiles, parent: Any, names: Sequence[str], path: str, found: Contents, prefix: str = ""
) -> None:
    """Add some groups of `parent`, which lies at `prefix`. A damaged one counts as one step."""
    for name in names:
        try:
            add_episode(open_files, open_files.get(parent, name), prefix + name, found)
        except DAMAGE as error:
            found.episodes.append((prefix + name, 1, ""))
            found.faults[prefix + name] = explained(error, f"{path}: {name}")


def add_episode(open_files: OpenFiles, group: Any, name: str, found: Contents) -> None:
    if not isinstance(group, h5py.Group):
        raise ValueError("it is no group")
    attributes, members = set(group.attrs), set(group)
    for key in _SUCCESS:
        flag = open_files.get(group, key) if key in members else None
        value = (
            group.attrs[key] if key in attributes else flag[()] if isinstance(flag, h5py.Dataset) else None
        )
        if value is not None and (success := as_truth(value)) is not None:
            found.successes.setdefault(name, success)
    found.episodes.append(
        (
            name,
            _length(open_files, group, found.spare_rows),
            instruction_of(open_files, group, attributes, members),
        )
    )


def add_arrays(
    open_files: OpenFiles, file: Any, path: str, found: Contents, *, is_robosuite: bool = False
) -> None:
    filled = [(group, length) for group, length, _ in found.episodes if length and group not in found.faults]
    seen = survey(open_files, file, path, filled, found.spare_rows)
    found.faults |= seen.faults
    if found.faults and not seen.arrays:
        raise DatasetError(next(iter(found.faults.values())))
    found.arrays, found.shares, found.depths = seen.arrays, seen.shares, seen.depths
    if is_robosuite:  # It gives its renderer's buffer, from 0 to 1, which robomimic turns into metres.
        found.depths = dict.fromkeys(seen.depths, "buffer" if seen.farthest <= 1 else "metres")


def _length(open_files: OpenFiles, group: Any, spare_rows: int) -> int:
    for name in (*ACTIONS, "observations/qpos"):
        if isinstance(array := open_files.get(group, name), h5py.Dataset) and array.shape:
            return len(array)
    if np.array_equal(group.attrs.get("num_samples"), 0) and "obs" not in group:  # Reset before a step.
        return 0
    if not (lengths := Counter(len(array) for _, array in open_files.arrays(group) if array.shape)):
        raise ValueError("an episode has no arrays")
    if not spare_rows:
        return max(lengths, key=lambda length: (lengths[length], length))
    usual: int = max(lengths, key=lambda length: lengths[length] * length)  # Constants may outnumber series.
    return usual - 1 if usual - 1 in lengths else usual


def instruction_of(open_files: OpenFiles, group: Any, attributes: set[str], members: set[str]) -> str:
    if "ep_meta" in attributes and (
        text := as_text(as_table(group.attrs["ep_meta"]).get("lang"))
    ):  # RoboCasa
        return text
    for name in INSTRUCTIONS:
        if name in attributes:
            return as_text(group.attrs[name])
        array = open_files.get(group, name) if name in members else None
        if isinstance(array, h5py.Dataset) and array.dtype.kind in "SO" and array.size:
            return as_text(array[(0,) * array.ndim])
    return ""
