"""EPIC-KITCHENS-100: long videos, and a CSV row for each narrated action."""

from pathlib import Path

from ....episode import Dataset
from ....storage.reading import inside
from .. import cells
from ..listing import ListingBuilder, cached_listing, split_in
from ..spans import SpanDataset
from ..tables import CSV_SUFFIXES, columns_in, read_rows
from ..walking import children, folder_of, videos_by_stem

LOOKS_LIKE = "EPIC-KITCHENS' EPIC_100_train.csv"

# start_frame and stop_frame count at 50 or 60 a second whatever the video's rate, so only the times are used.
_COLUMNS = {n: [n] for n in ("narration_id", "video_id", "start_timestamp", "stop_timestamp", "narration")}
_INFO = {"video_id": ["video_id"], "fps": ["fps"]}


def detect(path: Path) -> bool:
    return bool(_annotations(path))


def read(path: Path) -> Dataset:
    files = _annotations(path)
    infos = children(files[0].parent, r"EPIC_100_video_info\.csv")
    found = videos_by_stem(folder_of(path), skip=("rgb_frames", "flow_frames", "frames_rgb_flow"))
    found = {name.upper(): video for name, video in found.items()}

    def fill(builder: ListingBuilder) -> None:
        rates = {
            row.need("video_id", cells.text).upper(): row.get("fps", cells.number)
            for info in infos
            for row in read_rows(info, _INFO)
        }
        seen = set()
        for file in files:
            for row in builder.read(file, _COLUMNS):
                name, video = row.need("narration_id", cells.text), row.need("video_id", cells.text).upper()
                start = row.need("start_timestamp", cells.seconds)
                end = row.need("stop_timestamp", cells.seconds)
                if end < start:
                    raise row.error("it stops before it starts")
                if name not in seen:
                    seen.add(name)
                    usual = f"EPIC-KITCHENS/{video.partition('_')[0]}/videos/{video}.MP4"
                    builder.add(
                        found.get(video) or inside(usual, row),
                        row.get("narration", cells.caption) or "",
                        start=start,
                        end=end,
                        timed=True,
                        fps=rates.get(video),
                        name=name,
                        split=split_in(file.stem),
                    )

    listing = cached_listing("epic_kitchens", path, [*files, *infos], found.values(), fill)
    return SpanDataset("epic_kitchens", path, listing.downloaded(set(found.values())))


def _annotations(path: Path) -> list[Path]:
    if path.is_dir():
        folders = [path, *children(path, "annotations|epic-kitchens-100-annotations")]
        files = [file for folder in folders for file in children(folder, r"EPIC_100_.*\.[ct]sv")]
    else:
        files = [path] if path.suffix.lower() in CSV_SUFFIXES else []
    return [file for file in files if columns_in(file, _COLUMNS) == set(_COLUMNS)]
