"""AgiBot World: a JSON file for each task, which cuts each of its recordings into captioned steps."""

from dataclasses import replace
from pathlib import Path

from ....episode import Dataset
from ....storage.reading import read_json
from ...common.files import laid_out_as
from .. import cells
from ..listing import ListingBuilder, PackedStrings, cached_listing
from ..probing import probe_spans
from ..robots import RobotDataset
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


def _task_files(root: Path) -> list[Path]:
    return children(root / "task_info", r"task_\d+\.json")


def _numbers_file(video: str) -> str:
    _, task, episode, *_ = video.split("/")
    return f"proprio_stats/{task}/{episode}/proprio_stats.h5"


def _list(files: list[Path], builder: ListingBuilder) -> None:
    for file in files:
        task = file.stem.partition("_")[2]
        with laid_out_as("AgiBot World publishes it", file):
            for recording in read_json(file):
                name = f"{task}/{int(recording['episode_id'])}"
                video = f"observations/{name}/videos/head_color.mp4"
                title = cells.text(recording.get("task_name"))
                steps = (recording.get("label_info") or {}).get("action_config")
                for number, step in enumerate(steps or ()):
                    start, end = cells.count(step["start_frame"]) or 0, cells.count(step["end_frame"])
                    if end is not None and end <= start:
                        builder.faults.append(
                            f"{file}: step {number} of {name} runs from frame {start} to {end}; correct it"
                        )
                    else:
                        caption = cells.text(step.get("action_text")) or title
                        builder.add(video, caption, start=start, end=end, fps=_FPS, name=f"{name}/{number}")
                if not steps:
                    builder.add(video, title, fps=_FPS, name=name)
