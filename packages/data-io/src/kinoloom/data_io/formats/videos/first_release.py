"""The episodes and captions that release 0.2 found in a folder or a manifest. Its runs go on with them."""

import codecs
import json
from pathlib import Path
from typing import Any

from ...episode import Episode
from ...errors import DatasetError
from ..common.folders import split_named
from . import cells, manifest
from .captions import beside
from .columns import COLUMNS
from .episode import SpanEpisode
from .listing import ListingBuilder, VideoListing, cached_listing, split_in
from .locating import locate, path_from
from .rows import crop_of, time_s
from .spans import SpanDataset
from .table_row import TableRow
from .tables import JSON_SUFFIXES, head_of, read_rows
from .walking import find_videos, folder_of

_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".mpeg", ".mpg", ".mts", ".ogv", ".wmv")
_LATER = ("from", "to_", "image", "start_frames", "end_frames")
_COLUMNS = {
    column: [name for name in names if name not in ("cap", "to") and not name.startswith(_LATER)]
    for column, names in COLUMNS.items()
}


class FirstDataset(SpanDataset):
    def __init__(self, path: Path, allow_outside: bool) -> None:
        super().__init__("videos", path, _listing(path, allow_outside))

    def _episode(self, index: int) -> Episode:
        return _FirstEpisode(self, index)


class _FirstEpisode(SpanEpisode):
    def _caption(self, row: Any) -> str:
        if caption := self.dataset.listing.captions[row["caption"]]:
            return caption
        video = self._path(self.dataset.cameras[0])
        try:
            return " ".join(path.read_text(_encoding_of(path)).split()) if (path := beside(video)) else ""
        except (OSError, UnicodeError) as error:
            raise DatasetError(f"the caption of {video} cannot be read ({error}); save it as UTF-8") from None


def _listing(path: Path, allow_outside: bool) -> VideoListing:
    root = folder_of(path)
    if tables := [
        table for table in manifest.choose(path, _COLUMNS) if table == path or _was_seen(table, root)
    ]:

        def fill(builder: ListingBuilder) -> None:
            for table in tables:
                _add_rows(table, root, allow_outside, builder)

        return locate(root, cached_listing("first-manifest", path, tables, [str(allow_outside)], fill))
    builder = ListingBuilder()
    for video in find_videos(path) if path.is_dir() else [path.name]:
        if video.lower().endswith(_SUFFIXES):
            builder.add(video, split=split_named(video.partition("/")[0]))
    return builder.listing()


def _was_seen(table: Path, root: Path) -> bool:
    """A manifest in JSON was passed over unless its first row ended within its head."""
    if table.suffix.lower() in JSON_SUFFIXES:
        try:
            json.JSONDecoder().raw_decode(head := head_of(table), head.index("{"))
        except ValueError:
            return False
    return table.suffix.lower() != ".parquet" and (
        table.parent == root or bool(split_named(table.parent.name))
    )


def _add_rows(table: Path, root: Path, allow_outside: bool, builder: ListingBuilder) -> None:
    prefix = "" if table.parent == root else f"{table.parent.name}/"
    split = split_in(prefix or table.stem)
    for row in read_rows(table, _COLUMNS, _encoding_of(table)):
        if False in (row.get("stable_background", cells.flag), row.get("stable_brightness", cells.flag)):
            continue
        start, end, timed = _span(row)
        for caption in row.get("caption", _captions) or [""]:
            builder.add(
                path_from(root, prefix, row.need("video", cells.text), row, allow_outside),
                caption.encode(errors="replace").decode(),
                start=start,
                end=end,
                timed=timed,
                fps=row.get("fps", cells.number),
                frames=row.get("n_frames", cells.count),
                crop=crop_of(row),
                recording=(row.get("recording", cells.text) or "").partition("_segment_")[0],
                split=row.get("split", cells.text) or split,
            )


def _captions(cell: object) -> list[str]:
    return list(filter(None, map(cells.text, cell if isinstance(cell, list) else [cell])))


def _span(row: TableRow) -> tuple[float | None, float | None, bool]:
    start, end = time_s(row, "start"), time_s(row, "end")
    if start is None and end is None:
        return row.get("trim_start", cells.count), row.get("trim_end", cells.count), False
    if start is not None and end is None and (duration := row.get("duration", cells.seconds)):
        end = start + duration
    return start, end, True


def _encoding_of(path: Path) -> str:
    """UTF-8, -16 or -32, or else Windows-1252."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        try:
            for _ in codecs.iterdecode(file, encoding):
                pass
        except UnicodeDecodeError:
            return "cp1252"
    return encoding
