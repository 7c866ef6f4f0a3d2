"""What one file holds, by the conventions of robomimic, LIBERO and ALOHA. It is kept as JSON in the index."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...errors import DatasetError
from ...storage.reading import RESTORE
from ..common.arrays import natural, role_of
from .files import OpenFiles, rows_of

ENCODED = ["camera", []]
"""The entry in `Contents.arrays` of a camera whose rows are JPEG or PNG files."""

_DEMO = re.compile(r"(demo|episode|traj)_?\d+")
_INSTRUCTIONS = ("language_instruction", "instruction", "language_raw", "task_description", "task")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PN")
_PROBED_DEMOS = 5
_RATES = {"aloha": 50.0, "libero": 20.0}
"""The rates that these layouts record at, and do not always store."""


@dataclass
class Contents:
    layout: str = ""
    """One of "robomimic", "libero" and "aloha"; empty for a file that holds no episodes."""
    fault: str = ""
    episodes: list[tuple[str, int, str]] = field(default_factory=list)
    """The group, length and instruction of each episode."""
    arrays: dict[str, list[Any]] = field(default_factory=dict)
    """The role of each array of an episode, and the shape of one step."""
    unread: list[str] = field(default_factory=list)
    """The arrays that do not have a number for each step."""
    fps: float | None = None
    fps_is_assumed: bool = False
    robot: str | None = None
    upside_down: bool = False
    linked: bool = False
    """Whether the file draws on other files, whose changes its own fingerprint does not show."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def contents_of(open_files: OpenFiles, file: Any) -> Contents:
    data = open_files.get(file, "data")
    names = sorted(filter(_DEMO.fullmatch, data), key=natural) if isinstance(data, h5py.Group) else []
    if names:
        found = _demonstrations(open_files, file, data, names)
    elif isinstance(open_files.get(file, "observations"), h5py.Group):
        found = Contents("aloha", episodes=[("/", _length(open_files, file), _instruction(open_files, file))])
        _find_arrays(open_files, file, found)
        found.fps = _rate(file.attrs.get("fps", file.attrs.get("frame_rate")))
    else:
        return Contents()
    found.linked = open_files.linked
    if found.fps is None and found.layout in _RATES:
        found.fps, found.fps_is_assumed = _RATES[found.layout], True
    return found


def _is_encoded(array: Any) -> bool:
    """Whether each row is a JPEG or PNG file: padded bytes, a string, or bytes of variable length."""
    is_bytes = array.dtype.kind in "SVO" if array.ndim == 1 else array.ndim == 2 and array.dtype == np.uint8
    return is_bytes and len(array) > 0 and bytes(rows_of(array, np.array([0]))[0])[:3] in _SIGNATURES


def _demonstrations(open_files: OpenFiles, file: Any, data: Any, names: list[str]) -> Contents:
    found, path = Contents("robomimic"), file.filename
    for name in names:
        try:
            demo = open_files.get(data, name)
            found.episodes.append((f"data/{name}", _length(open_files, demo), _instruction(open_files, demo)))
        except DatasetError:
            raise
        except (OSError, KeyError, RuntimeError, ValueError):
            found.episodes.append((f"data/{name}", 1, ""))  # Reading it gives the cause.
    _find_arrays(open_files, file, found)
    settings = _json(_json(data.attrs.get("env_args")).get("env_kwargs"))
    found.fps = _rate(settings.get("control_freq"))
    found.robot = _text(settings.get("robots"), ", ") or None

    task = _text(_json(data.attrs.get("problem_info")).get("language_instruction")).strip('"')
    convention = _text(data.attrs.get("macros_image_convention"))
    if convention or {"obs/agentview_rgb", "obs/ee_states"} <= set(found.arrays):
        # OpenVLA's regenerated files have no attributes, and keep the names and the orientation.
        found.layout, found.upside_down = "libero", convention != "opencv"
        if named := re.fullmatch(r"(?:[A-Z_]+SCENE\d+_)?(.+)_demo", Path(path).stem):
            task = task or named[1].replace("_", " ")
    task = task or _instruction(open_files, data)
    found.episodes = [(group, length, own or task) for group, length, own in found.episodes]

    actual = {"total": sum(length for _, length, _ in found.episodes), "num_demos": len(names)}
    for key, value in actual.items():
        if not np.array_equal(stated := data.attrs.get(key, value), value):
            found.problems.append(f'{path}: "{key}" is {stated}, but the demos make it {value}; correct it')
    masks = open_files.get(file, "mask")
    for split, array in open_files.arrays(masks):
        listed = [_text(name) for name in np.ravel(array[()])]
        found.splits[split] = [f"data/{name}" for name in listed]
        if absent := sorted(set(listed) - set(names), key=natural):
            found.problems.append(f"{path}: mask/{split} lists {absent[0]}, which is not there; {RESTORE}")
    return found


def _length(open_files: OpenFiles, group: Any) -> int:
    for name in ("actions", "action", "observations/qpos"):
        if isinstance(array := open_files.get(group, name), h5py.Dataset) and array.shape:
            return len(array)
    if not (lengths := Counter(len(array) for _, array in open_files.arrays(group) if array.shape)):
        raise ValueError("an episode has no arrays")
    return max(lengths, key=lambda length: (lengths[length], length))


def _find_arrays(open_files: OpenFiles, file: Any, found: Contents) -> None:
    """Fill in `found.arrays` from several episodes, so that a flaw in the first hides no array."""
    filled = [episode for episode in found.episodes if episode[1]]
    seen: set[str] = set()
    for name, length, _ in filled[:: max(len(filled) // _PROBED_DEMOS, 1)]:
        group = open_files.get(file, name)
        for key, array in open_files.arrays(group):
            seen.add(key)
            observed = key.startswith(("obs/", "observations/")) and array.ndim > 1
            if key in found.arrays or key.startswith("compress") or not array.shape:
                continue
            if len(array) != length and not (observed and len(array) > 1):
                continue
            if _is_encoded(array) or (key.startswith("observations/images/") and array.ndim < 3):
                found.arrays[key] = ENCODED
            elif array.dtype.kind in "biuf":
                found.arrays[key] = [role_of(key, array.dtype, array.shape[1:]), list(array.shape[1:])]
    found.unread = sorted(k for k in seen - {*found.arrays, *_INSTRUCTIONS} if not k.startswith("compress"))


def _instruction(open_files: OpenFiles, group: Any) -> str:
    attributes = set(group.attrs)
    if "ep_meta" in attributes and (text := _text(_json(group.attrs["ep_meta"]).get("lang"))):  # RoboCasa
        return text
    members = set(group)
    for name in _INSTRUCTIONS:
        if name in attributes:
            return _text(group.attrs[name])
        array = open_files.get(group, name) if name in members else None
        if isinstance(array, h5py.Dataset) and array.dtype.kind in "SO" and array.size:
            return _text(array[(0,) * array.ndim])
    return ""


def _text(value: Any, separator: str = "") -> str:
    if isinstance(value, list | np.ndarray):
        return separator.join(_text(part) for part in np.ravel(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else ""


def _json(value: Any) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str | bytes) else value
    return value if isinstance(value, dict) else {}


def _rate(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | np.number) and 0 < value < math.inf else None
