"""A lab's own layout, as the table `hdf5` of an edit list states it."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import h5py
import numpy as np

from ...errors import DatasetError
from ...meaning import Setting, Stated, checked, is_list_of, is_text
from ..common.arrays import natural
from .contents import Contents, add_arrays, add_episodes, instruction_of
from .files import OpenFiles, rows_of
from .values import as_rate, as_text

_MOST_LEVELS = 8
_RATES = ("fps", "frame_rate", "hz", "frequency", "control_freq")
_KEYS = {
    "episodes": Setting(
        lambda value: is_text(value) and value.count("/") <= _MOST_LEVELS,
        'the path of the groups that are episodes, or "/" for whole files',
        "takes/take_*",
    ),
    "instruction": Setting(is_text, "the name of an attribute or an array", "note"),
    "ends": Setting(is_list_of(str), "the names of arrays that tell where episodes end", ["terminals"]),
}


def checked_layout(given: Stated) -> dict[str, Any]:
    return {"episodes": "/"} | checked(given, "the table hdf5", _KEYS)


def own_layout(open_files: OpenFiles, file: Any, path: str, layout: Stated) -> Contents:
    parts = [part for part in layout["episodes"].split("/") if part]
    if not (names := sorted(_matching(open_files, file, parts, ""), key=natural)):
        return Contents()
    found = Contents("own", spare_rows=1)
    add_episodes(open_files, file, names, path, found)
    add_arrays(open_files, file, path, found)
    sound = [name for name in names if name not in found.faults]
    holders = [open_files.get(file, name) for name in (*sound[:1], "/")]
    found.fps = next(filter(None, (as_rate(it.attrs.get(key)) for it in holders for key in _RATES)), None)
    shared = instruction_of(open_files, file, set(file.attrs), set(file))
    found.episodes = [(name, length, own or shared) for name, length, own in found.episodes]
    if key := layout.get("instruction"):
        shared_text = _text(open_files, file, key)
        texts = {name: _text(open_files, open_files.get(file, name), key) for name in sound}
        found.episodes = [(name, n, texts.get(name) or shared_text) for name, n, _ in found.episodes]
        found.shares.pop(key, None)
    if layout.get("ends"):
        _part(open_files, file, path, layout["ends"], found)
    return found


def _matching(open_files: OpenFiles, group: Any, parts: Sequence[str], place: str) -> Iterator[str]:
    if not parts:
        yield place.rstrip("/") or "/"
        return
    for name in group:
        if fnmatchcase(name, parts[0]) and isinstance(child := open_files.get(group, name), h5py.Group):
            yield from _matching(open_files, child, parts[1:], f"{place}{name}/")


def _text(open_files: OpenFiles, group: Any, key: str) -> str:
    """An attribute, which may be one of an inner group, or the first text of an array."""
    inner, _, name = key.rpartition("/")
    if (holder := open_files.get(group, inner)) is not None and name in holder.attrs:
        return as_text(holder.attrs[name])
    array = open_files.get(group, key)
    if isinstance(array, h5py.Dataset) and array.dtype.kind in "SO" and array.size:
        return as_text(array[(0,) * array.ndim])
    return ""


def _part(open_files: OpenFiles, file: Any, path: str, keys: Sequence[str], found: Contents) -> None:
    """Make several episodes of each group."""
    groups, found.episodes, found.successes = found.episodes, [], {}
    for name, rows, task in groups:
        edges = {0, rows}
        for key in keys if name not in found.faults else ():
            array = open_files.get(open_files.get(file, name), key)
            if not isinstance(array, h5py.Dataset) or (ends := _ends(array, rows)) is None:
                raise DatasetError(
                    f"{path}: {key} is no array of rising ends up to {rows}, nor one with a flag or an "
                    f"episode's number for each of {rows} rows; correct hdf5.ends"
                )
            edges.update(ends)
        for first, stop in pairwise(sorted(edges)):
            found.episodes.append((name, stop - first, task))
            found.pieces.append((first, rows))
    found.shares = {
        key: share for key, share in found.shares.items() if key in found.arrays or key not in keys
    }


def _ends(array: Any, rows: int) -> list[int] | None:
    if array.dtype.kind not in "biuf" or not array.shape or not 0 < array.size == len(array) <= rows:
        return None
    values = rows_of(array, np.arange(len(array))).ravel().astype(np.float64)
    is_rising = (np.diff(values) >= 0).all()
    if len(values) < rows:
        return values.astype(int).tolist() if is_rising and values[0] >= 0 and values[-1] == rows else None
    are_flags = np.isin(values, (0, 1)).all() and (array.dtype == bool or not is_rising or values.sum() == 1)
    return (np.flatnonzero(values if are_flags else np.diff(values)) + 1).tolist()
