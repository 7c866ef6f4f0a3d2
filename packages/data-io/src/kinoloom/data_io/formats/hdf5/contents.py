"""What one file holds, by the conventions of the tool that wrote it. It is kept as JSON in the index."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from ...errors import DatasetError
from ...storage.reading import RESTORE
from ..common.arrays import natural
from ..common.depth import Kind
from .files import DAMAGE, OpenFiles, explained
from .probing import Array, motions_of, survey
from .values import as_rate, as_table, as_text, as_truth

INSTRUCTIONS = ("language_instruction", "instruction", "language_raw", "task_description", "task")

_DEMO = re.compile(r"(demo|episode|traj)_?\d+")
_ACTIONS = ("actions", "action")
_SUCCESS = ("success", "is_success")
_RATES = {"aloha": 50.0, "libero": 20.0, "robomind": 30.0}
"""The rates that these layouts record at, and do not always store."""
_SWAPPED_ROBOMIND = re.compile(r"/h5_(agilex|tienkung|sim)[^/]*/")
"""RoboMIND's folders for the robots whose RGB went through OpenCV's encoder as if it were BGR."""
_AGILEX = {"master/joint_effort_left", "observations/rgb_images/camera_left_wrist"}
_ROBOSUITE = 1
"""The type of environment in robomimic's `env_args`."""


@dataclass
class Contents:
    layout: str = ""
    """One of "robomimic", "libero", "aloha" and "robomind"; empty for a file that holds no episodes."""
    fault: str = ""
    faults: dict[str, str] = field(default_factory=dict)
    """Why some groups could not be looked into."""
    episodes: list[tuple[str, int, str]] = field(default_factory=list)
    """The group, length and instruction of each episode."""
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


def contents_of(open_files: OpenFiles, file: Any, path: str, *, compared: bool) -> Contents:
    """Only a file that is `compared` with others gets its `motions`."""
    data = open_files.get(file, "data")
    if isinstance(data, h5py.Group) and (names := [n for n in data if _is_demo(open_files, data, n)]):
        found = _demonstrations(open_files, file, data, sorted(names, key=natural), path)
        found.motions = motions_of(open_files, file, found.arrays, found.episodes) if compared else []
    elif isinstance(open_files.get(file, "observations"), h5py.Group):
        found = _recording(open_files, file, path)
    else:
        return Contents()
    found.linked = open_files.linked
    if found.fps is None and found.layout in _RATES:
        found.fps, found.fps_is_assumed = _RATES[found.layout], True
    return found


def _is_demo(open_files: OpenFiles, data: Any, name: str) -> bool:
    if _DEMO.fullmatch(name):
        return True
    try:
        return any(open_files.get(data, f"{name}/{part}") is not None for part in (*_ACTIONS, "obs"))
    except DAMAGE:
        return False


def _recording(open_files: OpenFiles, file: Any, path: str) -> Contents:
    """A file that is one episode, as ALOHA and RoboMIND record them."""
    found = Contents("robomind" if {"master", "puppet"} & set(file) else "aloha")
    _add_episode(open_files, file, "/", found)
    _add_arrays(open_files, file, path, found, is_robosuite=False)
    found.fps = as_rate(file.attrs.get("fps", file.attrs.get("frame_rate")))
    # Mobile ALOHA hands RGB to OpenCV's encoder, which takes it for BGR. RoboMIND has its attribute too.
    is_mobile_aloha = "compress_len" in found.shares or (
        bool(as_truth(file.attrs.get("compress", False)))
        and any(name.startswith("observations/images/") for name in found.arrays)
    )
    found.swapped = is_mobile_aloha or bool(_SWAPPED_ROBOMIND.search(path)) or found.arrays.keys() >= _AGILEX
    return found


def _demonstrations(open_files: OpenFiles, file: Any, data: Any, names: list[str], path: str) -> Contents:
    found = Contents("robomimic")
    for name in names:
        try:
            _add_episode(open_files, open_files.get(data, name), f"data/{name}", found)
        except DAMAGE as error:
            found.episodes.append((f"data/{name}", 1, ""))
            found.faults[f"data/{name}"] = explained(error, f"{path}: {name}")
    environment = as_table(data.attrs.get("env_args"))
    _add_arrays(open_files, file, path, found, is_robosuite=environment.get("type") == _ROBOSUITE)
    settings = as_table(environment.get("env_kwargs"))
    simulator = as_table(environment.get("sim_args"))  # Isaac Lab
    period_s = (as_rate(simulator.get("dt")) or 0) * (as_rate(simulator.get("decimation")) or 0)
    found.fps = as_rate(settings.get("control_freq")) or (round(1 / period_s, 4) if period_s else None)
    found.fps_is_derived = bool(period_s) and "control_freq" not in settings
    found.robot = as_text(settings.get("robots"), ", ") or None
    found.others = sorted(({*file} | {f"data/{name}" for name in {*data} - {*names}}) - {"data", "mask"})

    task = as_text(as_table(data.attrs.get("problem_info")).get("language_instruction")).strip('"')
    convention = as_text(data.attrs.get("macros_image_convention"))
    if convention or {"obs/agentview_rgb", "obs/ee_states"} <= set(found.arrays):
        found.layout, found.way_up = "libero", "upright" if convention == "opencv" else "upside_down"
        # OpenVLA's regenerated files have no attributes. They keep the way up, but observe before acting.
        is_original = {"macros_image_convention", "problem_info", "bddl_file_name"} & set(data.attrs)
        found.observation = "after" if is_original else "before"
        if named := re.fullmatch(r"(?:[A-Z_]+SCENE\d+_)?(.+)_demo", PurePosixPath(path).stem):
            task = task or named[1].replace("_", " ")
    task = task or _instruction(open_files, data, set(data.attrs), set(data))
    found.episodes = [(group, length, own or task) for group, length, own in found.episodes]

    actual = {"total": sum(length for _, length, _ in found.episodes), "num_demos": len(names)}
    for key, value in actual.items():
        if not found.faults and not np.array_equal(stated := data.attrs.get(key, value), value):
            found.problems.append(f'{path}: "{key}" is {stated}, but the demos make it {value}; correct it')
    try:
        _add_masks(open_files, file, names, path, found)
    except DAMAGE as error:
        found.problems.append(found.faults.setdefault("mask", explained(error, f"{path}: mask")))
    return found


def _add_masks(open_files: OpenFiles, file: Any, names: list[str], path: str, found: Contents) -> None:
    for split, array in open_files.arrays(open_files.get(file, "mask")):
        listed = [as_text(name) for name in np.ravel(array[()])]
        found.splits[split] = [f"data/{name}" for name in listed]
        if absent := sorted(set(listed) - set(names), key=natural):
            found.problems.append(f"{path}: mask/{split} lists {absent[0]}, which is not there; {RESTORE}")


def _add_episode(open_files: OpenFiles, group: Any, name: str, found: Contents) -> None:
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
        (name, _length(open_files, group), _instruction(open_files, group, attributes, members))
    )


def _add_arrays(open_files: OpenFiles, file: Any, path: str, found: Contents, *, is_robosuite: bool) -> None:
    filled = [(group, length) for group, length, _ in found.episodes if length and group not in found.faults]
    seen = survey(open_files, file, path, filled)
    found.faults |= seen.faults
    if found.faults and not seen.arrays:
        raise DatasetError(next(iter(found.faults.values())))
    found.arrays, found.shares, found.depths = seen.arrays, seen.shares, seen.depths
    if is_robosuite:  # It gives its renderer's buffer, from 0 to 1, which robomimic turns into metres.
        found.depths = dict.fromkeys(seen.depths, "buffer" if seen.farthest <= 1 else "metres")


def _length(open_files: OpenFiles, group: Any) -> int:
    for name in (*_ACTIONS, "observations/qpos"):
        if isinstance(array := open_files.get(group, name), h5py.Dataset) and array.shape:
            return len(array)
    if np.array_equal(group.attrs.get("num_samples"), 0) and "obs" not in group:  # Reset before a step.
        return 0
    if not (lengths := Counter(len(array) for _, array in open_files.arrays(group) if array.shape)):
        raise ValueError("an episode has no arrays")
    return max(lengths, key=lambda length: (lengths[length], length))


def _instruction(open_files: OpenFiles, group: Any, attributes: set[str], members: set[str]) -> str:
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
