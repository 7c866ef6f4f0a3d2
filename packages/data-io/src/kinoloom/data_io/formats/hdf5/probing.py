"""Which arrays the episodes of one file have, and what each is, from a sample of them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np
from xxhash import xxh3_64_hexdigest

from ..common.arrays import role_of
from ..common.depth import Kind, kind_of_depth
from ..common.state import own_readings
from .files import DAMAGE, OpenFiles, explained, rows_of

OBSERVED = ("obs/", "observations/")

_PICTURE_GROUPS = ("observations/images/", "observations/rgb_images/")
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PN"
_GREY_16_BITS = bytes([16, 0])
"""The bit depth and the colour type in the header of a PNG file."""
_COMPARED_EPISODES, _COMPARED_STEPS = 3, 256
_LISTED_EPISODES = 32
_PROBED_ALIKE = 3
"""How many of the episodes that list the same names are looked into, so that one flaw hides no array."""


class Array(NamedTuple):
    role: str
    """A `Role`, or "map" for 16-bit grey pictures whose name does not say that they are depth."""
    shape: Sequence[int]
    """The shape of one step."""
    dtype: str
    """Empty where each row is a JPEG or PNG file."""


@dataclass
class Survey:
    arrays: dict[str, Array] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    """The share of the episodes that have a row of each array for each step. It may be 0."""
    depths: dict[str, Kind] = field(default_factory=dict)
    farthest: float = 0
    """The largest value in the depth maps that were seen."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why some groups could not be looked into."""


def survey(
    open_files: OpenFiles, file: Any, path: str, episodes: Sequence[tuple[str, int]], spare_rows: int
) -> Survey:
    found = Survey()
    votes: dict[str, Counter[Array]] = defaultdict(Counter)
    listings: Counter[tuple[bytes, ...]] = Counter()
    fits: dict[tuple[bytes, ...], Counter[str]] = defaultdict(Counter)
    for position in np.linspace(0, len(episodes) - 1, min(len(episodes), _LISTED_EPISODES), dtype=int):
        name, length = episodes[position]
        try:
            group, links = open_files.get(file, name), list[bytes]()
            if len(episodes) > 1:
                group.id.links.visit(links.append)
            if listings[listing := tuple(links)] < _PROBED_ALIKE:
                arrays = dict(open_files.arrays(group))
                kinds = _look_into(arrays, range(length, length + spare_rows + 1), found)
                fits[listing].update({key: int(key in kinds) for key in arrays})
                for key, kind in kinds.items():
                    votes[key][kind] += 1
            listings[listing] += 1
        except DAMAGE as error:
            found.faults[name] = explained(error, path if name == "/" else f"{path}: {name}")
    found.arrays = {key: each.most_common(1)[0][0] for key, each in votes.items()}
    for listing, count in listings.items():
        for key, fitting in fits[listing].items():
            share = count / listings.total() if 2 * fitting >= min(count, _PROBED_ALIKE) else 0
            found.shares[key] = found.shares.get(key, 0) + share
    return found


def _look_into(arrays: dict[str, Any], lengths: range, found: Survey) -> dict[str, Array]:
    kinds = {key: kind for key, array in arrays.items() if (kind := _kind(key, array, lengths))}
    for key, kind in kinds.items():
        if kind.role == "depth" and key not in found.depths:
            with suppress(*DAMAGE):
                maps = (
                    rows_of(arrays[key], np.array([lengths[0] // 2]))
                    if "f" in kind.dtype
                    else np.zeros(1, int)
                )
                found.depths[key] = kind_of_depth(maps)
                found.farthest = max(found.farthest, float(np.nan_to_num(maps).max()))
    return kinds


def motions_of(
    open_files: OpenFiles, file: Any, arrays: Mapping[str, Array], episodes: Sequence[tuple[str, int, str]]
) -> list[str]:
    """Digests of the simulator's states and of one of the robot's readings, in the first few episodes."""
    shapes = {key: array.shape for key, array in arrays.items() if key.startswith(OBSERVED) and array.dtype}
    # Of robomimic's readings, the files with pictures and those without share the gripper's position.
    keys = {*own_readings(shapes, ["obs/robot0_eef_pos"])[:1], "states"} & arrays.keys()
    motions = []
    for (group, _, _), key in itertools.product(episodes[:_COMPARED_EPISODES], sorted(keys)):
        with suppress(*DAMAGE):
            if isinstance(array := open_files.get(file, f"{group}/{key}"), h5py.Dataset):
                values = rows_of(array, np.arange(min(len(array), _COMPARED_STEPS))).astype(np.float32)
                if np.diff(values, 2, axis=0).any():  # Any two recordings may stand still, or count steps.
                    motions.append(xxh3_64_hexdigest(values.tobytes()))
    return motions


def _kind(key: str, array: Any, lengths: range) -> Array | None:
    if key.rpartition("/")[2].startswith("compress") or not array.shape:
        return None
    if len(array) not in lengths and not (key.startswith(OBSERVED) and array.ndim > 1 and len(array) > 1):
        return None
    if header := _header(array):
        is_map = header.startswith(_PNG) and header[24:26] == _GREY_16_BITS
        return Array("camera" if not is_map else "depth" if "depth" in key.lower() else "map", (), "")
    if key.startswith(_PICTURE_GROUPS) and array.ndim < 3:
        return Array("camera", (), "")
    if array.dtype.kind not in "biuf":
        return None
    return Array(
        role_of(key, array.dtype, array.shape[1:]), array.shape[1:], array.dtype.newbyteorder("=").str
    )


def _header(array: Any) -> bytes:
    """How a row starts, if rows are JPEG or PNG files: padded bytes, strings, or bytes of any length."""
    is_bytes = array.dtype.kind in "SVO" if array.ndim == 1 else array.ndim == 2 and array.dtype == np.uint8
    for row in dict.fromkeys((0, len(array) // 2, len(array) - 1)) if is_bytes and len(array) else ():
        with suppress(*DAMAGE):
            if (header := bytes(rows_of(array, np.array([row]))[0])[:32]).startswith((_JPEG, _PNG)):
                return header
    return b""
