"""What the converted dataset will hold, and under which names."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode, Size
from ..errors import DatasetError
from ..media.encoding import Encoding, encoding_for
from ..parallel import split
from ..stats.surveying import Kind, Survey, probed_episodes, survey
from ..writers.lerobot.rolling import OWN_COLUMNS
from .codecs import choose_encoding
from .embedded import embedded_features
from .inheriting import declared_features, lerobot_source
from .naming import camera_name, claim, legal
from .timing import choose_steps, usual_rate, whole_rate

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
    encodings: dict[str, Encoding] = field(repr=False)  # Parts are known by the repr, and some lack this.
    embedded: tuple[str, ...] = field(repr=False)
    """The pictures, depth maps and text that are copied from a LeRobot source's tables."""

    def steps_of(self, episode: Episode) -> tuple[NDArray[np.int64], str | None]:
        """The steps to keep and, where they were not evenly at `fps`, "resampled" or "relabelled"."""
        return choose_steps(
            episode, self.fps, is_asked=bool(self.options.fps), has_columns=bool(self.columns)
        )


def make_plan(dataset: Dataset, options: ConversionOptions) -> ConversionPlan:
    _check_options(dataset, options)
    usual, source, notes = survey(dataset), lerobot_source(dataset), []
    # A second copy of LeRobot's own numbering would keep the result from merging with its source.
    without = (*options.without, *(OWN_COLUMNS[1:] if source and source.version != "v2.0" else ()))
    columns = [name for name in dataset.columns if name not in without]
    cameras = [name for name in dataset.cameras if name not in options.without]
    depths = [name for name in dataset.depth_cameras if options.depth and f"depth.{name}" not in without]
    _require_readable(dataset, usual, columns, cameras, depths)
    if empty := [name for name in columns if 0 in usual.kinds[name][1]]:
        notes.append(f"left out, as they hold no numbers: {', '.join(empty)}")
        columns = [name for name in columns if name not in empty]
    if not columns and not cameras:
        raise DatasetError(f"{dataset.path}: no column and no camera is left to convert; keep at least one")
    probed = []
    for index in probed_episodes(dataset):
        with suppress(DatasetError):
            probed.append(dataset[index])
    as_stored = not (options.reencode or options.size)
    found = embedded_features(dataset, probed, cameras=as_stored, depths=not options.depth)
    embedded = [name for name in found if name not in without and f"depth.{name}" not in without]
    cameras = [name for name in cameras if name not in embedded]
    fps = options.fps or _rate(dataset, usual, probed, has_columns=bool(columns))
    if not options.fps and source is None and whole_rate(fps) != fps:
        notes.append(
            f"{fps:.5g} fps counts as {round(fps)}, so that LeRobot can add episodes; --fps overrides"
        )
        fps = whole_rate(fps)
    if fps % 1:
        notes.append(f"LeRobot reads {fps:g} fps, but can add episodes only at a whole rate; --fps sets one")
    if dataset.state_candidates and not dataset.state_columns:
        notes.append("there is no observation.state, as nothing says which columns it is; an edit list can")
    if dataset.action_candidates and not dataset.action_columns:
        notes.append("there is no action, as nothing says which columns it is; an edit list can")

    joined = {}
    for name, sources in (("action", dataset.action_columns), ("observation.state", dataset.state_columns)):
        kept = tuple(source for source in sources if source in columns)
        if kept and (list(map(legal, kept)) != [name] or len(usual.kinds[kept[0]][1]) > 1):
            joined[name] = kept
    if {*usual.depth_sizes, *dataset.depth_cameras} - {*found} and not options.depth:
        notes.append("the depth maps were left out; keep them with --depth")
    depth_sizes = {
        n: size for n, size in usual.depth_sizes.items() if options.depth and f"depth.{n}" not in without
    }

    taken = {*_RESERVED, *joined, *embedded}
    if usual.keyframes:
        taken.add(KEYFRAME)
    # The actions and the state choose first, then the names that are legal as they stand.
    trained_on = {*dataset.action_columns, *dataset.state_columns}
    direct = [
        name for name in columns if name in trained_on and legal(name) in ("action", "observation.state")
    ]
    order = dict.fromkeys([*direct, *sorted(columns, key=lambda name: legal(name) != name)])
    # LeRobot's tools take a feature with "image" in its name for a camera, and stop at its statistics.
    names = {name: claim(name.replace("image", "img"), taken) for name in order}
    if shortened := [names[name] for name in columns if "image" in name]:
        notes.append(
            f'"image" marks a camera for LeRobot, so these columns have "img": {", ".join(shortened)}'
        )
    sizes = {camera: options.size or usual.sizes[camera] for camera in cameras}
    declared = declared_features(source) if source else {}
    encodings = {
        camera: encoding_for("auto", size)
        if options.reencode
        else choose_encoding(probed, camera, size, declared.get(camera))
        for camera, size in sizes.items()
    }
    return ConversionPlan(
        options,
        fps,
        {name: names[name] for name in columns},
        {name: usual.widest[name] for name in columns},
        joined,
        {camera: claim(camera_name(camera), taken) for camera in cameras},
        sizes,
        {camera: claim(f"depth.{camera}", taken) for camera in depth_sizes},
        depth_sizes,
        usual.keyframes,
        tuple(notes),
        encodings,
        tuple(embedded),
    )


def make_shards(dataset: Dataset, plan: ConversionPlan) -> list[list[int]]:
    """Shards that depend on the dataset alone, so that the result is the same for any number of workers."""
    row_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in plan.kinds.values())
    row_bytes += sum(4 * height * width for height, width in plan.depth_sizes.values())
    frames = _SHARD_FRAMES[1]
    if plan.cameras or plan.embedded:
        frames = int(np.clip(dataset.lengths.sum() // _WANTED_SHARDS, *_SHARD_FRAMES))
    frames = max(1, min(frames, _SHARD_BYTES // max(row_bytes, 1)))
    return split(np.arange(len(dataset)), dataset.lengths, frames)


def _rate(dataset: Dataset, usual: Survey, probed: Sequence[Episode], *, has_columns: bool) -> float:
    if usual.fps is None:
        raise DatasetError(f"{dataset.path} does not say how many steps it has a second; give --fps")
    return usual.fps if has_columns else usual_rate(probed, usual.fps)


def _check_options(dataset: Dataset, options: ConversionOptions) -> None:
    if options.fps is not None and not 0.01 <= options.fps <= 10_000:
        raise DatasetError(f"fps cannot be {options.fps}; give a rate from 0.01 to 10000")
    if options.size and not 0 < min(options.size) <= max(options.size) <= _LARGEST_SIDE:
        raise DatasetError(f"the size cannot be {options.size}; give sides from 1 to {_LARGEST_SIDE}")
    known = (*dataset.columns, *dataset.cameras, *(f"depth.{name}" for name in dataset.depth_cameras))
    if dataset.lengths.any() and (source := lerobot_source(dataset)):
        known += tuple(name for name, dtype in source.files.info.dtypes.items() if dtype == "string")
    for name in options.without:
        if name not in known:
            raise DatasetError(f"{dataset.path} has no {name!r} to leave out; use any of: {', '.join(known)}")
    if not dataset.lengths.any():
        raise DatasetError(f"{dataset.path} has no steps to convert; `episodes check` may tell why")


def _require_readable(
    dataset: Dataset, usual: Survey, columns: Sequence[str], cameras: Sequence[str], depths: Sequence[str]
) -> None:
    unread = [name for name in columns if name not in usual.kinds]
    unread += [camera for camera in cameras if camera not in usual.sizes]
    names = {name: name for name in unread} | {f"depth.{n}": n for n in depths if n not in usual.depth_sizes}
    if names:
        shown, name = next(iter(names.items()))
        cause = usual.failures.get(name, usual.failures.get("", "no episode that was tried has it"))
        raise DatasetError(
            f"{dataset.path}: {shown!r} cannot be read, and --without would leave it out: {cause}"
        )
