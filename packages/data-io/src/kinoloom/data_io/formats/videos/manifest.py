"""Tables with a row for each clip and caption."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...episode import Crop
from ...errors import DatasetError
from ...storage import is_file, is_remote
from ...storage.reading import inside
from . import cells
from .listing import ListingBuilder, PackedStrings, VideoListing, cached_listing, split_in, split_named
from .tables import CSV_SUFFIXES, TableRow, columns_in, read_rows
from .walking import children, find_videos, folder_of, is_video, stem, walk

_SECONDS = ("", "_time", "_s", "_sec", "_secs", "_seconds", "_timestamp", "_time_s", "_time_seconds")
_MILLISECONDS = ("_ms", "_time_ms", "_timestamp_ms")
_STARTS = ("start", "begin", "clip_start", "segment_start", "t_start", "time_start")
_ENDS = ("end", "stop", "clip_end", "segment_end", "t_end", "time_end")
COLUMNS = {
    "video": (
        *("video_path", "video", "video_file", "mp4_path", "file_name", "file", "file_path", "path"),
        *("media_path", "clip_path", "video_name", "clip", "video_id"),
    ),
    "caption": (
        *("caption", "gemini_caption", "original_caption", "captions", "text", "prompt", "instruction"),
        *("language_instruction", "task", "description", "narration", "label"),
    ),
    "start": [word + unit for word in _STARTS for unit in _SECONDS],
    "end": [word + unit for word in _ENDS for unit in _SECONDS],
    "start_ms": [word + unit for word in _STARTS for unit in _MILLISECONDS],
    "end_ms": [word + unit for word in _ENDS for unit in _MILLISECONDS],
    "duration": ("duration", "duration_s", "duration_sec", "duration_seconds"),
    "trim_start": ("trim_start", "start_frame", "start_frame_index"),
    "trim_end": ("trim_end", "end_frame", "stop_frame", "end_frame_index"),
    "fps": ("fps", "frame_rate"),
    "n_frames": ("n_frames", "num_frames"),
    "split": ("split",),
    "recording": ("recording", "youtube_key_segment"),
    "stable_background": ("stable_background",),
    "stable_brightness": ("stable_brightness", "stable_brightess"),
} | {f"crop_{side}": (f"crop_{side}",) for side in ("top", "bottom", "left", "right")}

_USUAL_NAMES = ("merged_metadata", "metadata", "manifest", "captions")
_TABLE = r".*\.(csv|tsv|jsonl|ndjson|json)"


def is_manifest(path: Path) -> bool:
    return "video" in columns_in(path, COLUMNS)


def manifests_in(folder: Path) -> list[Path]:
    return list(filter(is_manifest, _tables_in(folder)))


def choose(folder: Path) -> list[Path]:
    """The manifests that together describe a folder: one, or one for each split. A file stands for itself."""
    if not folder.is_dir():
        return [] if is_video(folder.name) else [folder]
    found = manifests_in(folder)
    if not found:
        parts = [child for child in children(folder, "[a-z]+") if split_named(child.name)]
        return [manifest for part in parts if manifests_in(part) for manifest in choose(part)]
    for name in _USUAL_NAMES:
        if len(usual := [table for table in found if table.stem.lower() == name]) == 1:
            return usual
    splits = [split_in(table.stem) for table in found]
    one_for_each_split = all(splits) and len(set(splits)) == len(splits)
    if len(found) > 1 and not one_for_each_split:
        names = ", ".join(table.name for table in found[:8])
        raise DatasetError(f"{folder} has several manifests ({names}); give the path of the one to use")
    return found


def notes_on_unread_tables(folder: Path) -> list[str]:
    """A note on each table of a folder that has no manifest. One that was plainly meant as it is an error."""
    tables = _tables_in(folder)
    for table in tables:
        named = table.stem.lower() in _USUAL_NAMES or split_named(table.stem)
        if named or "caption" in columns_in(table, COLUMNS):
            raise _no_video_column(table)
    return [f"{table.name} is not read, as it has no column of videos" for table in tables[:8]]


def read_manifests(source: Path, tables: Sequence[Path], allow_outside: bool) -> VideoListing:
    root = folder_of(source)

    def fill(builder: ListingBuilder) -> None:
        for table in tables:
            _read(table, root, allow_outside, builder)

    return _locate(root, cached_listing("manifest", source, tables, [str(allow_outside)], fill))


def _tables_in(folder: Path) -> list[Path]:
    """A folder's tables, without those named after a video, which many tools put beside each."""
    if not (tables := children(folder, _TABLE)):
        return []
    videos = {stem(name) for name in next(walk(folder))[2] if is_video(name)}
    alone = len(tables) == 1
    return [t for t in tables if stem(t.stem) not in videos or (alone and t.suffix.lower() != ".json")]


def _no_video_column(table: Path) -> DatasetError:
    return DatasetError(
        f"{table} has no column of videos; name one video_path, in a header or in each object"
    )


def _read(table: Path, root: Path, allow_outside: bool, builder: ListingBuilder) -> None:
    if table.suffix.lower() in CSV_SUFFIXES and not is_manifest(table):
        raise _no_video_column(table)
    prefix = "" if table.parent == root else f"{table.parent.name}/"
    split = split_in(prefix or table.stem)
    dropped = 0
    for row in read_rows(table, COLUMNS):
        if False in (row.get("stable_background", cells.flag), row.get("stable_brightness", cells.flag)):
            dropped += 1
            continue
        video = row.need("video", cells.text).replace("\\", "/")
        is_absolute = video.startswith("/") or is_remote(video)
        video = video.removeprefix(f"{root}/") if is_absolute else prefix + video
        video = inside(video, row, allow_outside=allow_outside)
        start, end, timed = _span(row)
        recording = row.get("recording", cells.text) or ""
        for caption in row.get("caption", _captions) or [""]:
            builder.add(
                video,
                caption,
                start=start,
                end=end,
                timed=timed,
                fps=row.get("fps", cells.number),
                frames=row.get("n_frames", cells.count),
                crop=_crop(row),
                recording=recording.partition("_segment_")[0],
                split=row.get("split", cells.text) or split,
            )
    if dropped:
        builder.notes.append(f"rows of {table.name} left out as not stable in background or light: {dropped}")


def _captions(cell: object) -> list[str]:
    values = cell if isinstance(cell, list) else [cell]
    return [text for text in map(cells.text, values) if text]


def _span(row: TableRow) -> tuple[float | None, float | None, bool]:
    """A row's start and end, and whether they are seconds rather than frames.

    Times win, since tables that have both often count frames at a rate of their own.
    """
    start, end = _time_s(row, "start"), _time_s(row, "end")
    if start is not None and end is None and (duration := row.get("duration", cells.seconds)):
        end = start + duration
    timed = start is not None or end is not None
    if not timed:
        start, end = row.get("trim_start", cells.count), row.get("trim_end", cells.count)
    if end is not None and end <= (start or 0):
        raise row.error(f"it ends at {end:g}, which is not after its start at {start or 0:g}")
    return start, end, timed


def _time_s(row: TableRow, column: str) -> float | None:
    if (seconds := row.get(column, cells.seconds)) is not None:
        return seconds
    milliseconds = row.get(f"{column}_ms", cells.milliseconds)
    return None if milliseconds is None else milliseconds / 1000


def _crop(row: TableRow) -> Crop:
    top, left = row.get("crop_top", cells.count) or 0, row.get("crop_left", cells.count) or 0
    bottom, right = row.get("crop_bottom", cells.count), row.get("crop_right", cells.count)
    if (bottom is not None and bottom <= top) or (right is not None and right <= left):
        raise row.error("its crop is empty: crop_bottom and crop_right count from the top and the left")
    height = bottom - top if bottom else 0
    width = right - left if right else 0
    return top, left, height, width


def _locate(root: Path, listing: VideoListing) -> VideoListing:
    """Find the videos that are named in another letter case, or without their folder or suffix."""
    paths = list(listing.videos)
    lost = [n for n, path in enumerate(paths) if not is_file(f"{root}/{path}")]
    if not lost:
        return listing
    known: dict[str, str | None] = {}
    for path in find_videos(root):
        name = path.rpartition("/")[2]
        for spelling in {path, name, path.rpartition(".")[0], name.rpartition(".")[0]}:
            known[_folded(spelling)] = None if _folded(spelling) in known else path  # None is ambiguous.
    for number in lost:
        paths[number] = known.get(_folded(paths[number])) or paths[number]
    named = any(map(is_video, listing.videos))
    listing = replace(listing, rows=_join_recordings(listing, paths), videos=PackedStrings.of(paths))
    if named and (strays := [number for number in lost if not is_video(paths[number])]):
        note = f"rows left out, as they name no video: {len(strays)}, starting with {paths[strays[0]]!r}"
        return listing.where(~np.isin(listing.rows["video"], strays), note)  # Such as a row of totals.
    return listing


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()


def _join_recordings(listing: VideoListing, paths: list[str]) -> NDArray[Any]:
    """The listing's rows, in which two spellings of one file are one recording."""
    rows, first = listing.rows.copy(), dict[str, int]()
    same = np.array([first.setdefault(path, number) for number, path in enumerate(paths)])[rows["video"]]
    _, starts, files = np.unique(same, return_index=True, return_inverse=True)
    rows["recording"] = rows["recording"][starts][files]
    return rows
