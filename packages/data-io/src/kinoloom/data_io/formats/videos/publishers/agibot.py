"""AgiBot World: a JSON file for each task, which cuts each of its recordings into captioned steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....episode import Dataset
from ....errors import DatasetError
from ....storage.reading import read_json
from ...common.files import laid_out_as
from .. import cells
from ..listing import ListingBuilder, PackedStrings, cached_listing
from ..probing import probe_spans
from ..robots import RobotDataset, own_array
from ..walking import children

LOOKS_LIKE = "AgiBot World's task_info/task_*.json"

_FPS = 30
_FISHEYES = tuple(
    f"{n}_fisheye" for n in ("head_center", "head_left", "head_right", "back_left", "back_right")
)
_MORE_COLUMNS = tuple(f"{side}/end/{n}" for side in ("action", "state") for n in ("position", "orientation"))


def detect(path: Path) -> bool:
    return bool(_task_files(path))


def read(path: Path) -> Dataset:
    return AgiBot(path)


class AgiBot(RobotDataset):
    robot = "a2d"

    def __init__(self, path: Path) -> None:
        files = _task_files(path)
        listing = cached_listing("agibot", path, files, (), lambda builder: _list(files, builder))
        present = {video for video in listing.videos if (path / video).parent.exists()}
        if not present:
            present = {video for video in listing.videos if (path / _numbers_file(video)).exists()}
        listing = listing.downloaded(present)
        if len(present) < len(listing.videos) and (packed := next(path.glob("observations/*/*.tar"), None)):
            note = f"videos are read only once unpacked; if {packed} is not, unpack it in its own folder"
            listing = replace(listing, notes=PackedStrings.of((*listing.notes, note)))
        super().__init__("agibot", path, listing, probe_spans(path, listing, slack=1))
        self.find_cameras_and_columns("agibot_world", _FISHEYES, _MORE_COLUMNS)

    def file(self, index: int, camera: str) -> str:
        return super().file(index, camera).replace("head_color", f"{camera}_color")

    def numbers_file(self, index: int) -> Path:
        return self.root / _numbers_file(self.file(index, "head"))

    def stand_in(self, file: Any, name: str, rows: int) -> NDArray[Any] | None:
        """Actions are stored only for the steps in `action/PART/index`. At the others the part kept still."""
        side, part, kind = name.split("/")
        if side != "action":
            return None
        stored, state = own_array(file, name), own_array(file, f"state/{part}/{kind}")
        if kind == "velocity":
            still = np.zeros((rows, 2))
        elif state is not None and len(state) == rows:
            still = np.array(state)
        else:
            return None
        if stored is None:
            if own_array(file, name, may_be_empty=True) is None:
                return None
            return np.zeros_like(still) if part == "effector" and still.shape[1:] == (2,) else still
        commands = np.array(stored)
        index = own_array(file, f"action/{part}/index")
        if index is None and part == "end":  # The flanges were moved by way of the joints.
            index = own_array(file, "action/joint/index")
        steps = np.array(() if index is None else index).reshape(-1).astype(np.int64)
        fits = len(steps) == len(commands) and commands.shape[1:] == still.shape[1:]
        if not fits or steps[0] < 0 or steps[-1] >= rows or (np.diff(steps) <= 0).any():
            return None
        if part == "effector" and commands.shape[1:] == (2,) and 0 <= commands.min() <= commands.max() <= 1:
            # A gripper is told a share of closing but reports millimetres, so its last command holds.
            return commands[np.maximum(steps.searchsorted(np.arange(rows), "right") - 1, 0)]
        whole = still.astype(commands.dtype)
        whole[steps] = commands
        return whole


def _task_files(root: Path) -> list[Path]:
    return children(root / "task_info", r"task_\d+\.json")


def _numbers_file(video: str) -> str:
    _, task, episode, *_ = video.split("/")
    return f"proprio_stats/{task}/{episode}/proprio_stats.h5"


def _list(files: list[Path], builder: ListingBuilder) -> None:
    for file in files:
        with _as_fault(file, builder):
            for recording in read_json(file):
                with _as_fault(file, builder):
                    _add_steps(file, recording, builder)


@contextmanager
def _as_fault(file: Path, builder: ListingBuilder) -> Iterator[None]:
    """Damage to one task's file, or to one recording in it, leaves out no more than that."""
    try:
        with laid_out_as("AgiBot World publishes it", file):
            yield
    except DatasetError as error:
        builder.faults.append(str(error))


def _add_steps(file: Path, recording: dict[str, Any], builder: ListingBuilder) -> None:
    name = f"{file.stem.partition('_')[2]}/{int(recording['episode_id'])}"
    video = f"observations/{name}/videos/head_color.mp4"
    title = cells.caption(recording.get("task_name"))
    steps = (recording.get("label_info") or {}).get("action_config")
    for number, step in enumerate(steps or ()):
        try:
            start, end, caption = _step(file, step, f"step {number} of {name}")
        except DatasetError as error:
            builder.add(video, str(error), is_lost=True, end=1, fps=_FPS, name=f"{name}/{number}")
        else:
            builder.add(video, caption or title, start=start, end=end, fps=_FPS, name=f"{name}/{number}")
    if not steps:
        builder.add(video, title, fps=_FPS, name=name)


def _step(file: Path, step: Any, what: str) -> tuple[int, int | None, str]:
    with laid_out_as("AgiBot World publishes it", file):
        start, end = cells.count(step["start_frame"]) or 0, cells.count(step["end_frame"])
        caption = cells.caption(step.get("action_text"))
    if end is not None and end <= start:
        raise DatasetError(f"{file}: {what} runs from frame {start} to {end}; correct it")
    return start, end, caption
