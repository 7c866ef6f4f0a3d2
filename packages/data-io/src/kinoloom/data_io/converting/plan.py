"""What the converted dataset will hold, and under which names."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..episode import Dataset, Size
from ..errors import DatasetError
from ..parallel import split
from ..stats.surveying import Kind, Survey, survey
from ..writers.lerobot.rolling import OWN_COLUMNS

ASSUMED_FPS = 10.0
KEYFRAME = "keyframe"

_RESERVED = (*OWN_COLUMNS, "task", "language_persistent", "language_events")
_SHARD_FRAMES = (1000, 20_000)
"""The least and most frames of a shard. Each has its own videos, and a kill loses the shards under way."""
_SHARD_BYTES = 32 << 20
_WANTED_SHARDS = 64
_LARGEST_SIDE = 8192


@dataclass(frozen=True)
class ConversionOptions:
    fps: float | None = None
    size: Size | None = None
    task: str = ""
    without: tuple[str, ...] = ()
    depth: bool = False
    reencode: bool = False


@dataclass(frozen=True)
class ConversionPlan:
    """What the converted dataset will hold. Each dict is keyed by the source's names, except `joined`."""

    options: ConversionOptions
    fps: float
    columns: dict[str, str]
    kinds: dict[str, Kind]
    joined: dict[str, tuple[str, ...]]
    """`action` and `observation.state`, where they must be made of other columns."""
    cameras: dict[str, str]
    sizes: dict[str, Size]
    depths: dict[str, str]
    depth_sizes: dict[str, Size]
    keyframes: bool
    notes: tuple[str, ...]


def make_plan(dataset: Dataset, options: ConversionOptions) -> ConversionPlan:
    _check_options(dataset, options)
    usual, notes = survey(dataset), []
    columns = [name for name in dataset.columns if name not in options.without]
    cameras = [name for name in dataset.cameras if name not in options.without]
    _require_readable(dataset, usual, columns, cameras)
    if empty := [name for name in columns if 0 in usual.kinds[name][1]]:
        notes.append(f"left out, as they hold no numbers: {', '.join(empty)}")
        columns = [name for name in columns if name not in empty]
    if not columns and not cameras:
        raise DatasetError(f"{dataset.path}: no column and no camera is left to convert; keep at least one")
    if not (options.fps or usual.fps):
        notes.append(
            f"the source states no rate, so {ASSUMED_FPS:g} fps was assumed; give the true one with --fps"
        )

    joined = {}
    for name, sources in (("action", dataset.action_columns), ("observation.state", dataset.state_columns)):
        kept = tuple(source for source in sources if source in columns)
        if kept and (list(map(_legal, kept)) != [name] or len(usual.kinds[kept[0]][1]) > 1):
            joined[name] = kept
    if usual.depth_sizes and not options.depth:
        notes.append("the depth maps were left out; keep them with --depth")
    depth_sizes = usual.depth_sizes if options.depth else {}

    taken = {*_RESERVED, *joined}
    if usual.keyframes:
        taken.add(KEYFRAME)
    # The actions and the state choose first, then the names that are legal as they stand.
    trained_on = {*dataset.action_columns, *dataset.state_columns}
    direct = [
        name for name in columns if name in trained_on and _legal(name) in ("action", "observation.state")
    ]
    order = dict.fromkeys([*direct, *sorted(columns, key=lambda name: _legal(name) != name)])
    names = {name: _claim(name, taken) for name in order}
    return ConversionPlan(
        options,
        options.fps or usual.fps or ASSUMED_FPS,
        {name: names[name] for name in columns},
        {name: usual.kinds[name] for name in columns},
        joined,
        {camera: _claim(_camera_name(camera), taken) for camera in cameras},
        {camera: options.size or usual.sizes[camera] for camera in cameras},
        {camera: _claim(f"depth.{camera}", taken) for camera in depth_sizes},
        depth_sizes,
        usual.keyframes,
        tuple(notes),
    )


def make_shards(dataset: Dataset, plan: ConversionPlan) -> list[list[int]]:
    """Shards that depend on the dataset alone, so that the result is the same for any number of workers."""
    row_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in plan.kinds.values())
    row_bytes += sum(4 * height * width for height, width in plan.depth_sizes.values())
    frames = _SHARD_FRAMES[1]
    if plan.cameras:
        frames = int(np.clip(dataset.lengths.sum() // _WANTED_SHARDS, *_SHARD_FRAMES))
    frames = max(1, min(frames, _SHARD_BYTES // max(row_bytes, 1)))
    return split(np.arange(len(dataset)), dataset.lengths, frames)


def _check_options(dataset: Dataset, options: ConversionOptions) -> None:
    if options.fps is not None and not 0.01 <= options.fps <= 10_000:
        raise DatasetError(f"fps cannot be {options.fps}; give a rate from 0.01 to 10000")
    if options.size and not 0 < min(options.size) <= max(options.size) <= _LARGEST_SIDE:
        raise DatasetError(f"the size cannot be {options.size}; give sides from 1 to {_LARGEST_SIDE}")
    for name in options.without:
        if name not in (known := (*dataset.columns, *dataset.cameras)):
            raise DatasetError(f"{dataset.path} has no {name!r} to leave out; use any of: {', '.join(known)}")
    if not dataset.lengths.any():
        raise DatasetError(f"{dataset.path} has no steps to convert; `episodes check` may tell why")


def _require_readable(
    dataset: Dataset, usual: Survey, columns: Sequence[str], cameras: Sequence[str]
) -> None:
    unread = [name for name in columns if name not in usual.kinds]
    unread += [camera for camera in cameras if camera not in usual.sizes]
    if unread:
        cause = usual.failures.get(unread[0], usual.failures.get("", "no episode that was tried has it"))
        raise DatasetError(
            f"{dataset.path}: {unread[0]!r} cannot be read, and --without would leave it out: {cause}"
        )


def _legal(name: str) -> str:
    """A name that is fit for a folder and for LeRobot's metadata, whose keys slashes divide."""
    return re.sub(r'[\x00-\x1f:*?"<>|{}]', "_", re.sub(r"[/\\]+", ".", name)).strip(". ") or "unnamed"


def _claim(name: str, taken: set[str]) -> str:
    name = _legal(name)
    while name in taken:
        name = f"source.{name}"
    taken.add(name)
    return name


def _camera_name(camera: str) -> str:
    """A camera's name, with the prefix under which LeRobot's policies look for pictures."""
    name = _legal(camera)
    if name == camera and name.startswith("observation.image"):
        return name
    return "observation.images." + re.sub(r"^((observations?|obs)\.)?(images\.)?", "", name)
