"""Tells by which tool's conventions a file was written, and reads those of robomimic and ALOHA."""

import re
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from ...meaning import Stated
from ...storage.reading import RESTORE
from ..common.arrays import natural
from .contents import ACTIONS, Contents, add_arrays, add_episode, add_episodes, instruction_of
from .files import DAMAGE, OpenFiles, explained
from .own import own_layout
from .probing import motions_of
from .simulators import is_maniskill, is_robotwin, maniskill, robotwin
from .values import as_rate, as_table, as_text, as_truth

_DEMO = re.compile(r"(demo|episode|traj)_?\d+")
_RATES = {"aloha": 50.0, "libero": 20.0, "robomind": 30.0, "maniskill": 20.0, "robotwin": 250 / 15}
"""The rates that these layouts record at, and do not always store."""
_SWAPPED_ROBOMIND = re.compile(r"/h5_(agilex|tienkung|sim)[^/]*/")
"""RoboMIND's folders for the robots whose RGB went through OpenCV's encoder as if it were BGR."""
_AGILEX = {"master/joint_effort_left", "observations/rgb_images/camera_left_wrist"}
_ROBOSUITE = 1
"""The type of environment in robomimic's `env_args`."""


def contents_of(
    open_files: OpenFiles, file: Any, path: str, own: Stated | None, *, compared: bool
) -> Contents:
    """`own` is the layout that a user states. Only a file `compared` with others gets its `motions`."""
    data = open_files.get(file, "data")
    if own is not None:
        found = own_layout(open_files, file, path, own)
    elif isinstance(data, h5py.Group) and (names := [n for n in data if _is_demo(open_files, data, n)]):
        found = _demonstrations(open_files, file, data, sorted(names, key=natural), path)
        found.motions = motions_of(open_files, file, found.arrays, found.episodes) if compared else []
    elif isinstance(open_files.get(file, "observations"), h5py.Group):
        found = _recording(open_files, file, path)
    elif is_maniskill(open_files, file):
        found = maniskill(open_files, file, path)
    elif is_robotwin(open_files, file):
        found = robotwin(open_files, file, path)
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
        return any(open_files.get(data, f"{name}/{part}") is not None for part in (*ACTIONS, "obs"))
    except DAMAGE:
        return False


def _recording(open_files: OpenFiles, file: Any, path: str) -> Contents:
    """A file that is one episode, as ALOHA and RoboMIND record them."""
    found = Contents("robomind" if {"master", "puppet"} & set(file) else "aloha")
    add_episode(open_files, file, "/", found)
    add_arrays(open_files, file, path, found)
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
    add_episodes(open_files, data, names, path, found, "data/")
    environment = as_table(data.attrs.get("env_args"))
    add_arrays(open_files, file, path, found, is_robosuite=environment.get("type") == _ROBOSUITE)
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
    task = task or instruction_of(open_files, data, set(data.attrs), set(data))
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
