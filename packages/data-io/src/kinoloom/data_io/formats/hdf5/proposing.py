"""Guesses the `[[source]]` table for files of no known layout, from the first one that can be read."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import DatasetError
from ...meaning import UnknownLayoutError
from ...media.timeline import period_in_seconds
from ..common.state import own_readings
from .files import opened
from .reader import Hdf5Dataset
from .values import as_text

_Place = tuple[str, ...]

_TRIED_FILES, _LISTED_ARRAYS, _DEEPEST = 3, 2000, 4
_DEVICE = re.compile(r"cam|arm|robot|sensor|image|view|joint|finger|gripper|rgb|depth", re.IGNORECASE)
_ACTION = re.compile(r"action|command|cmd|ctrl|control|leader|master|desired|target", re.IGNORECASE)
_INSTRUCTION = re.compile(r"instr|lang|prompt|caption|task|descr|goal", re.IGNORECASE)
_ENDS = re.compile(r"(.*/)?((episode|ep|traj)_?(ends|ids?|idx|index)|terminals|timeouts|dones?|is_last)")


def propose(path: Path, files: Sequence[Path], *, allow_outside: bool) -> UnknownLayoutError | None:
    """None where nothing looks like a recording."""
    root = path if path.is_dir() else path.parent
    for file in files[:_TRIED_FILES]:
        with suppress(DatasetError):
            layout = _layout(str(file), root, allow_outside, is_alone=len(files) == 1)
            dataset = Hdf5Dataset(
                path, [file], allow_outside=allow_outside, stated={"hdf5": layout}, unlisted=(), unread=()
            )
            if dataset.cameras or len(dataset.columns) > 1:
                return _proposal(dataset, layout, file)
    return None


def _layout(path: str, root: Path, allow_outside: bool, *, is_alone: bool) -> dict[str, Any]:
    with opened(path, path, root, allow_outside=allow_outside) as (open_files, file):
        arrays = dict(islice(open_files.arrays(file), _LISTED_ARRAYS))
        groups = _episodes({tuple(name.split("/")): len(it) for name, it in arrays.items() if it.shape})
        layout: dict[str, Any] = {"episodes": "/".join(map(_pattern, zip(*groups, strict=True))) or "/"}
        first = open_files.get(file, "/".join(groups[0]))
        texts = [name for it in (first, file) for name in it.attrs if as_text(it.attrs[name])]
        texts += [name for name, it in open_files.arrays(first) if it.dtype.kind in "SO"]
        if instruction := next(filter(_INSTRUCTION.search, texts), None):
            layout["instruction"] = instruction
        if is_alone and groups == [()] and (ends := list(filter(_ENDS.fullmatch, arrays))):
            layout["ends"] = ends
        return layout


def _episodes(lengths: Mapping[_Place, int]) -> list[_Place]:
    """The deepest groups that are alike and hold most arrays, and that differ in length or are numbered."""
    for depth in range(_DEEPEST, 0, -1):
        held: dict[_Place, dict[_Place, int]] = defaultdict(dict)
        for place, length in lengths.items():
            if len(place) > depth:
                held[place[:depth]][place[depth:]] = length
        alike: dict[frozenset[_Place], list[_Place]] = defaultdict(list)
        for group, arrays in held.items():
            alike[frozenset(arrays)].append(group)
        groups = max(alike.values(), key=lambda each: len(each) * len(held[each[0]]), default=[])
        longest = {(group[:-1], max(held[group].values())) for group in groups}
        are_uneven = len(longest) > len({group[:-1] for group in groups})
        are_numbered = all(re.search(r"\d", it[-1]) and not _DEVICE.search(it[-1]) for it in groups)
        if 2 * sum(len(held[group]) for group in groups) > len(lengths) and (are_uneven or are_numbered):
            return groups
    return [()]


def _pattern(names: Sequence[str]) -> str:
    """It also matches the groups that were not looked at."""
    if all(re.search(r"\d", name) for name in names):
        stems = {re.split(r"[\d\[*?]", name)[0] for name in names}
        return f"{stems.pop()}*" if len(stems) == 1 else "*"
    return names[0] if len(set(names)) == 1 else "*"


def _proposal(dataset: Hdf5Dataset, layout: Mapping[str, Any], file: Path) -> UnknownLayoutError:
    shapes = {name: dataset._arrays[name].shape for name in dataset.columns}
    actions = dataset.action_columns or [name for name in shapes if _ACTION.search(name)]
    state = dataset.state_columns or own_readings(shapes) or dataset.state_candidates
    state = tuple(name for name in state if name not in actions)
    table: dict[str, Any] = {"hdf5": layout, "action": actions, "state": state}
    times = dataset[0].timestamps_s
    if not dataset.fps and times is not None and (period_s := period_in_seconds(times)):
        table["fps"] = float(f"{1 / period_s:.3g}")
    remarks = [
        f"With it, {file.name} has {len(dataset)} episodes of {dataset.lengths.sum()} steps in all, and:",
        *(f"  camera {name}" for name in (*dataset.cameras, *dataset.depth_cameras)),
        *(f"  column {name} {list(shape) or ''}".rstrip() for name, shape in shapes.items()),
        *(f"Note: {note}." for note in dataset.notes if not note.startswith("the state")),
    ]
    if not dataset.fps and "fps" not in table:
        remarks.append("No rate is stored. Add a line such as fps = 30.")
    if dataset.cameras:
        remarks.append('If red and blue are swapped, as OpenCV leaves them, add channels = "bgr".')
    return UnknownLayoutError(dataset.path, "its HDF5 layout is not a known one", table, remarks)
