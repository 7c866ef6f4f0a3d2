"""What `meta/info.json` says, or leaves open, about splits and about which pictures are depth maps."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from .files import LeRobotFiles
from .pictures import stored_files
from .splits import read_scattered_splits

_GREY_CAMERA = re.compile(r"(?<![a-z])(n?ir|infra\w*|thermal|mono\w*|gr[ae]y\w*|mask|seg\w*)(?![a-z])")
_PROBED_PICTURES = 4


def read_splits(files: LeRobotFiles) -> tuple[dict[str, NDArray[np.int64]], list[str]]:
    """The splits, each of which is a range of `episode_index` such as "0:50", and notes on them."""
    stated, ids = files.info.stated.get("splits"), files.listing.numbers["episode_index"]
    if (scattered := read_scattered_splits(files.path, ids)) is not None:
        return scattered, []
    splits, notes = {}, []
    for name, text in (stated if isinstance(stated, dict) else {}).items():
        if not (ends := re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", str(text))):
            notes.append(f"split {name} is left out, as {text!r} is no range of episodes")
            continue
        start, stop = int(ends[1] or 0), int(ends[2] or ids[-1] + 1)
        splits[name] = np.flatnonzero((ids >= start) & (ids < stop))
        if len(splits[name]) < stop - start:
            notes.append(f"split {name} is {text}, but has only {len(splits[name])} episodes")
    if list(splits) == ["train"] and (others := len(ids) - len(splits["train"])):
        notes.append(
            f"the only split, train, lacks {others} of the episodes, which are not trained on; if they were "
            'added later, correct "splits" in meta/info.json'
        )
    return splits, notes


def depth_units(files: LeRobotFiles, probes: Sequence[int], stated: Any) -> dict[str, float | None]:
    """The features that are depth maps, each with the metres in its unit, or None if nothing says.

    Datasets from before LeRobot had depth declare them as plain images, so a picture has to be looked at.
    `stated` is the user's `depth`.
    """
    info = files.info
    units: dict[str, float | None] = {name: None for name in info.depths if name in info.videos}
    for name in (name for name, dtype in info.dtypes.items() if dtype == "image"):
        shape, is_named = info.shapes.get(name, ()), name in info.depths or "depth" in name.lower()
        is_grey = len(shape) == 2 or (len(shape) == 3 and 1 in shape)
        if unit := info.depths.get(name, {}).get("depth_unit"):
            units[name] = {"m": 1.0, "mm": 0.001}.get(str(unit))
        elif isinstance(stated, Mapping) and name in stated:
            units[name] = None
        elif is_named or (is_grey and not _GREY_CAMERA.search(name.lower())):
            dtype = _stored_dtype(files, probes, name)
            if dtype is not None and dtype.itemsize > 1:
                # LeRobot takes floats as metres and integers as millimetres.
                units[name] = (1.0 if dtype.kind == "f" else 0.001) if is_named else None
            elif name in info.depths or (dtype is None and is_named and is_grey):
                units[name] = None
    return units


def _stored_dtype(files: LeRobotFiles, probes: Sequence[int], name: str) -> np.dtype[Any] | None:
    """The dtype of a feature's pictures, or None if no episode that was tried has one that can be read."""
    from .depth import from_files  # It imports PyAV and Pillow, which are slow to load.

    for index in probes[:: max(len(probes) // _PROBED_PICTURES, 1)]:
        with suppress(DatasetError, IndexError):
            path, column = files.tables.read_arrow(files.rows(index), name)
            [file] = stored_files(column, np.array([0]), files.info, path)
            return np.dtype(np.uint8) if file.startswith(b"\xff\xd8") else from_files([file], path).dtype
    return None
