"""Raw DROID: a folder for each trajectory, with its metadata, its numbers and an MP4 file for each camera."""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....episode import Dataset
from ....errors import DatasetError
from ....meaning import FIRST_RELEASE, Stated
from ....storage.reading import read_json
from ....storage.retries import RequestRefused
from ...common.files import laid_out_as
from ...common.folders import subfolders
from .. import cells
from ..listing import ListingBuilder, PackedStrings, VideoListing, cached_listing
from ..probing import probe_spans
from ..robots import RobotDataset, own_array
from ..walking import children, walk
from ..wordings import join_wordings

LOOKS_LIKE = "raw DROID's folders with trajectory.h5"

_FPS = 15
"""The rate of control, at which frames were kept. The MP4 headers give the camera's rate instead."""
_CAMERAS = ("ext1", "ext2", "wrist")
_ENABLED = "observation/controller_info/movement_enabled"
"""False while the operator had let go of the controller: the step is recorded, but no action is sent."""
_MORE_COLUMNS = (
    _ENABLED,
    *(f"action/{n}" for n in ("cartesian_velocity", "gripper_velocity", "joint_position", "joint_velocity")),
    *(f"observation/robot_state/{name}" for name in ("joint_positions", "joint_velocities")),
)
_ALL_FAILED = "all trajectories here are failures"
_METADATA = r"metadata_.*\.json"
_ANNOTATIONS = r"(aggregated-annotations.*|droid_language_annotations)\.json"
_SEPARATOR = "|"
"""Separates a recording's folder from the names of its cameras' files, in `VideoListing.videos`."""


def detect(path: Path) -> bool:
    above = ("", "*/", "[0-9].[0-9].[0-9]/*/")
    places = ["", "*/", *(f"{lab}{outcome}/*/*/" for lab in above for outcome in ("success", "failure"))]
    if path.name in ("success", "failure"):
        places.append("*/*/")
    if not subfolders(path, sys.maxsize):  # Each pattern would list the folder again, and it may be huge.
        places = [""]
    parts = (part for p in places for name in ("trajectory.h5", "recordings") for part in path.glob(p + name))
    return path.is_dir() and any(children(part.parent, _METADATA) for part in parts)


def read(path: Path, *, stated: Stated | None = None) -> Dataset:
    return Droid(path, stated or {})


class Droid(RobotDataset):
    robot = "franka"
    clock_ms = "observation/timestamp/control/step_start"

    def __init__(self, path: Path, stated: Stated) -> None:
        # A trajectory without metadata is listed under a name that is missing, so that it is reported.
        metadata = [
            path / prefix / min(names or ["metadata_*.json"])
            for prefix, _, files in walk(path, skip=("recordings",))
            if (names := list(filter(re.compile(_METADATA).fullmatch, files))) or "trajectory.h5" in files
        ]
        # A lab, a day or one trajectory may be opened on its own, and the instructions lie at the top.
        above = [*children(path, r"\d\.\d\.\d"), path, *path.parents[:4]]
        annotations = next((files for folder in above if (files := _annotations_in(folder, path))), [])
        fill = partial(_list, path, metadata, annotations)
        listing = cached_listing("droid", path, [*annotations, *metadata], (), fill)
        if stated.get("release") == FIRST_RELEASE:
            listing = listing.where(~listing.rows["is_lost"])
        elif stated.get("wordings") != "apart":
            listing = join_wordings(listing)
        self._files = listing.videos
        views = [_listing_for(camera, listing) for camera in _CAMERAS]
        # The publisher's videos often lack the last step, and the cameras need not agree on that.
        spans = np.stack(
            [probe_spans(path, v, slack=1, kind=f"spans-{c}") for c, v in zip(_CAMERAS, views, strict=True)]
        )
        chosen = np.lexsort((spans["length"], spans["unread"]), axis=0)[0]
        shortest = spans[chosen, np.arange(spans.shape[1])]
        super().__init__("droid", path, views[0], shortest)
        self.find_cameras_and_columns("droid", (), _MORE_COLUMNS)
        if _ENABLED in self.columns:
            self.know("executed", _ENABLED)
        self.failed = np.full(len(self), _ALL_FAILED in self.notes)

    def stand_in(self, file: Any, name: str, rows: int) -> NDArray[Any] | None:
        """As in DROID's own loader, a trajectory that does not say was enabled throughout."""
        return np.ones(rows, bool) if name == _ENABLED and own_array(file, name) is None else None

    def file(self, index: int, camera: str) -> str:
        return _file(self._files[self.listing.rows["video"][index]], camera)

    def numbers_file(self, index: int) -> Path:
        return (self.root / self.file(index, _CAMERAS[0])).parents[2] / "trajectory.h5"


def _annotations_in(folder: Path, root: Path) -> list[Path]:
    try:
        return children(folder, _ANNOTATIONS)
    except RequestRefused:
        if folder.is_relative_to(root):
            raise
        return []  # Keys to a bucket often open one prefix alone.


def _file(files: str, camera: str) -> str:
    folder, *names = files.rsplit(_SEPARATOR, len(_CAMERAS))
    return f"{folder}recordings/MP4/{names[_CAMERAS.index(camera)]}"


def _listing_for(camera: str, listing: VideoListing) -> VideoListing:
    return replace(listing, videos=PackedStrings.of(_file(files, camera) for files in listing.videos))


def _list(root: Path, metadata: list[Path], annotations: list[Path], builder: ListingBuilder) -> None:
    instructions: dict[str, list[str]] = {}
    for file in annotations:
        with laid_out_as("DROID publishes it", file):
            for uuid, fields in read_json(file).items():
                texts = (cells.caption(fields.get(f"language_instruction{n}")) for n in (1, 2, 3))
                instructions[uuid] = list(dict.fromkeys(filter(None, texts)))
    trajectories = []
    for file in sorted(metadata):
        try:
            trajectories.append(_described(root, file, read_json(file)))
        except DatasetError as error:
            trajectories.append(_lost(root, file, str(error)))
        except OSError as error:
            fault = f"{file} cannot be read ({error.strerror or error}); check it"
            trajectories.append(_lost(root, file, fault))
            builder.may_pass = True
    kept = [each for each in trajectories if each.success] or trajectories
    for each in kept:
        for caption in instructions.get(each.uuid) or [each.task]:
            text, is_lost = each.fault or caption, bool(each.fault)
            builder.add(each.files, text, is_lost=is_lost, end=each.steps, fps=_FPS, name=each.uuid)
    if kept and not kept[0].success:
        builder.notes.append(_ALL_FAILED)
    if failed := len(trajectories) - len(kept):
        builder.notes.append(f"failed trajectories left out: {failed}")
    if plain := sum(not (each.fault or instructions.get(each.uuid)) for each in kept):
        builder.notes.append(f"trajectories with no instruction, which get their current_task: {plain}")


class _Trajectory(NamedTuple):
    files: str
    uuid: str
    task: str
    steps: int | None
    success: bool
    fault: str = ""


def _lost(root: Path, file: Path, fault: str) -> _Trajectory:
    """What its place tells of a trajectory whose metadata cannot be read. The file is named by its uuid."""
    fields = {"uuid": file.stem.removeprefix("metadata_"), "trajectory_length": 1}
    return _described(root, file, fields)._replace(fault=fault)


def _described(root: Path, file: Path, fields: Any) -> _Trajectory:
    folder = "" if file.parent == root else f"{file.parent.relative_to(root)}/"
    with laid_out_as("DROID publishes it", file):
        # Only the names are taken: copies rename folders, whose colons some file systems refuse.
        paths = [fields.get(f"{c}_mp4_path") or f"{fields.get(f'{c}_cam_serial', c)}.mp4" for c in _CAMERAS]
        return _Trajectory(
            _SEPARATOR.join((folder, *(re.split(r"[/\\|\0]", path)[-1] for path in paths))),
            str(fields["uuid"]),
            cells.caption(fields.get("current_task")),
            cells.count(fields["trajectory_length"]) or None,
            fields.get("success") is not False and "failure" not in (*Path(folder).parts, *file.parts[-4:-3]),
        )
