"""The files of ManiSkill's `RecordEpisode` and of RoboTwin 2.0's data collection."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...errors import DatasetError
from ...storage.reading import RESTORE, read_json
from ..common.arrays import natural
from .contents import Contents, add_arrays, add_episode, add_episodes
from .files import DAMAGE, OpenFiles, rows_of
from .values import as_rate, as_table, as_text

ROBOTWIN_JOINTS = "joint_action/vector"
"""The targets of the joints at the moment of each picture."""

_TRAJECTORY = re.compile(r"traj_\d+")
_MANISKILL_PARTS = {"terminated", "env_states", "env_init_state"}
_SAMPLE = 3


def is_maniskill(open_files: OpenFiles, file: Any) -> bool:
    for name in [name for name in file if _TRAJECTORY.fullmatch(name)][:_SAMPLE]:
        with suppress(*DAMAGE):
            if isinstance(group := open_files.get(file, name), h5py.Group) and _MANISKILL_PARTS & set(group):
                return True
    return False


def maniskill(open_files: OpenFiles, file: Any, path: str) -> Contents:
    found = Contents("maniskill", spare_rows=1)
    names = sorted(filter(_TRAJECTORY.fullmatch, file), key=natural)
    add_episodes(open_files, file, names, path, found)
    add_arrays(open_files, file, path, found)
    found.others = sorted({*file} - {*names})
    for name in found.successes:  # The writer judges a trajectory by its last step.
        if isinstance(flags := open_files.get(file, f"{name}/success"), h5py.Dataset) and flags.shape:
            found.successes[name] = bool(rows_of(flags, np.array([len(flags) - 1])).any())
    for name, array in found.arrays.items():
        if array.role == "camera" and not name.endswith(("rgb", "Color")):  # Segments and positions
            found.arrays[name] = array._replace(role="column")
        elif name.startswith("obs/image/") and found.depths.get(name) == "millimetres":  # ManiSkill 2
            found.depths[name] = "1024ths"
    return found


def add_maniskill_settings(path: Path, found: Contents) -> None:
    """Add what the JSON file beside the trajectories says. It is not indexed, so a change shows at once."""
    if not (path := path.with_suffix(".json")).exists():
        return
    try:
        environment = as_table(as_table(read_json(path)).get("env_info"))
    except DatasetError as error:
        found.problems.append(str(error))
        return
    settings = as_table(environment.get("env_kwargs"))
    simulator = as_table(settings.get("sim_config") or settings.get("sim_cfg")) or settings
    if rate := as_rate(simulator.get("control_freq")):
        found.fps, found.fps_is_assumed = rate, False
    found.robot = as_text(settings.get("robot_uids"), ", ") or None
    found.control = as_text(settings.get("control_mode"))
    name = re.sub(r"-v\d+$", "", as_text(environment.get("env_id")))
    task = re.sub(r"(?<=[a-z])(?=[A-Z])|[-_]", " ", name).lower()
    found.episodes = [(group, length, own or task) for group, length, own in found.episodes]


def is_robotwin(open_files: OpenFiles, file: Any) -> bool:
    joints = open_files.get(file, ROBOTWIN_JOINTS)
    return isinstance(joints, h5py.Dataset) and joints.ndim == 2 and "observation" in file


def robotwin(open_files: OpenFiles, file: Any, path: str) -> Contents:
    """The last row only completes the action before it. RGB went through OpenCV's encoder as if BGR."""
    found = Contents("robotwin", spare_rows=1, swapped=True)
    add_episode(open_files, file, "/", found)
    found.episodes = [("/", max(len(open_files.get(file, ROBOTWIN_JOINTS)) - 1, 0), "")]
    add_arrays(open_files, file, path, found)
    if ROBOTWIN_JOINTS in found.arrays:
        found.arrays["action"], found.shares["action"] = found.arrays[ROBOTWIN_JOINTS], 1
    for name in [name for name, array in found.arrays.items() if 0 in array.shape]:  # It was switched off.
        del found.arrays[name], found.shares[name]
    found.depths = dict.fromkeys(found.depths, "millimetres")
    return found


def robotwin_instruction(path: Path) -> str:
    """The first wording that is meant for training, or else the name of the task's folder."""
    if path.parent.name != "data":
        return ""
    if not (listing := path.parent.parent / "instructions" / f"{path.stem}.json").exists():
        return path.parent.parent.parent.name.replace("_", " ")
    if not isinstance(seen := as_table(read_json(listing)).get("seen"), list):
        raise DatasetError(f'{listing} has no list "seen"; {RESTORE}')
    return as_text(seen[0]) if seen else ""
