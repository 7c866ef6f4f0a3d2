"""The rows of a manifest as episodes. What a row may say in a column that is not read is asked about."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...episode import Crop
from ...errors import DatasetError
from ...meaning import unstated
from ..common.folders import split_of_folder
from . import cells
from .captions import beside
from .columns import (
    SPANS,
    columns_as_stated,
    columns_of,
    is_bound,
    is_prose,
    may_be_span,
    names_caption,
    states_span,
)
from .listing import ListingBuilder, split_in
from .locating import path_from
from .table_row import ColumnAliases, TableRow
from .tables import read_rows

_PROBED_ROWS = 32
"""How many rows without a caption are searched for a column of text."""


@dataclass(frozen=True)
class Manifest:
    """One table of the dataset at `source`, whose folder is `root`. `stated` is the user's `manifest`."""

    table: Path
    source: Path
    root: Path
    stated: Mapping[str, str]
    allow_outside: bool

    def add_rows(self, builder: ListingBuilder) -> None:
        columns, named = columns_as_stated(self.stated)
        columns = columns_of(self.table, columns)
        prefix = "" if self.table.parent == self.root else f"{self.table.parent.name}/"
        split = split_in(prefix or self.table.stem) or split_of_folder(prefix or self.table.stem)
        unseen = {column for column, name in named.items() if name}
        asks_span, asks_caption = not states_span(named), "caption" not in named
        dropped, has_captions = 0, False
        counts, whole, uncaptioned = Counter[str](), set[str](), list[tuple[TableRow, str]]()
        for row in builder.read(self.table, columns):
            unseen = unseen and unseen - row.columns
            if False in (row.get("stable_background", cells.flag), row.get("stable_brightness", cells.flag)):
                dropped += 1
                continue
            counts[name := row.need("video", cells.text)] += 1
            video = path_from(self.root, prefix, name, row, self.allow_outside)
            start, end, timed = _span(row)
            if end is None or start is None:
                if asks_span:
                    self._refuse_unread_bounds(row, start is not None)
                if start is None and end is None:
                    whole.add(name)
            captions = row.get("caption", cells.wordings) or [""]
            if any(map(str.isalpha, captions[0])):
                has_captions = True
            elif asks_caption:
                self._refuse_unread_caption(row, video, by_name=True)
                uncaptioned += [(row, video)][: _PROBED_ROWS - len(uncaptioned)]
            recording = row.get("recording", cells.caption) or ""
            for caption in captions:
                in_file = caption.lower().endswith(".txt") and " " not in caption
                builder.add(
                    video,
                    path_from(self.root, prefix, caption, row, self.allow_outside) if in_file else caption,
                    caption_is_file=in_file,
                    start=start,
                    end=end,
                    timed=timed,
                    fps=row.get("fps", cells.number),
                    frames=row.get("n_frames", cells.count),
                    crop=crop_of(row),
                    recording=recording.partition("_segment_")[0],
                    split=row.get("split", cells.caption) or split,
                )
        if unseen:
            missing = named[min(unseen)]
            raise DatasetError(f"{self.table} has no column {missing!r}; correct the name in `manifest`")
        for row, video in () if has_captions else uncaptioned:
            self._refuse_unread_caption(row, video, by_name=False)
        if repeated := {video for video in whole if counts[video] > 1}:
            self._refuse_unread_spans(columns, repeated, asks_span)
        if dropped:
            note = f"rows of {self.table.name} left out as not stable in background or light: {dropped}"
            builder.notes.append(note)

    def _refuse_unread_bounds(self, row: TableRow, has_start: bool) -> None:
        if names := [name for name, cell in row.unread() if is_bound(name, cell, has_start)]:
            raise self._no_span(f"{row} has no span that is known, or only half of one", names)

    def _refuse_unread_spans(self, columns: ColumnAliases, repeated: set[str], asks: bool) -> None:
        """Rows with the same whole video are wordings of it, unless they differ in what may be a span."""
        first: dict[str, dict[str, object]] = {}
        for row in read_rows(self.table, columns):
            if (video := row.get("video", cells.text) or "") not in repeated or _span(row)[:2] != (
                None,
                None,
            ):
                continue
            _refuse_unknown_bound(row)
            earlier = first.setdefault(video, unread := dict(row.unread()))
            names = [n for n, cell in unread.items() if cell != earlier.get(n) and may_be_span(n, cell)]
            if names and asks:
                raise self._no_span(f"{row} names {video} once more, with no span that is known", names)

    def _no_span(self, cause: str, names: list[str]) -> DatasetError:
        return unstated(
            self.source,
            f"{cause}, and {', '.join(map(repr, names[:8]))} would not be read (name them as start and "
            'end for seconds or as start_frame and end_frame, or say start = "" for whole videos)',
            "manifest",
            {"start": names[0], "end": names[:2][-1]},
        )

    def _refuse_unread_caption(self, row: TableRow, video: str, *, by_name: bool) -> None:
        names = [
            name
            for name, cell in row.unread()
            if (names_caption(name) and cells.has_words(cell) if by_name else is_prose(cell))
        ]
        if names and beside(self.root / video) is None:
            raise unstated(
                self.source,
                f"{row} has no caption, but text in {', '.join(map(repr, names[:8]))}, which would not be "
                'read (caption = "" says that there is none)',
                "manifest",
                {"caption": names[0]},
            )


def _span(row: TableRow) -> tuple[float | None, float | None, bool]:
    """A row's start and end, and whether they are seconds rather than frames.

    Times win, since tables that have both often count frames at a rate of their own.
    """
    if row.shares_cell("start", "end") and (times := row.get("start", _times_s)):
        start, end = times
    else:
        start, end = time_s(row, "start"), time_s(row, "end")
    if end is None and (duration := row.get("duration", cells.seconds)):
        if start is not None:
            end = start + duration
        elif row.get("trim_end", cells.count) is None:
            _refuse_unknown_bound(row)
    timed = start is not None or end is not None
    if not timed:
        start, end = row.get("trim_start", cells.count), row.get("trim_end", cells.count)
    if (start is None) != (end is None):
        _refuse_unknown_bound(row)
    if end is not None and end <= (start or 0):
        raise row.error(f"it ends at {end:g}, which is not after its start at {start or 0:g}")
    return start, end, timed


def _refuse_unknown_bound(row: TableRow) -> None:
    """An empty cell is the video's own start or end, but "NaN" says that nobody knows where the clip is."""
    for unit in SPANS:
        for column in unit[:2]:
            if word := row.get(column, cells.unknown):
                raise row.error(f"its {column} is {word!r}, and only an empty cell means the video's own")


def _times_s(cell: object) -> list[float | None]:
    return list(map(cells.seconds, cells.pair(cell)))


def time_s(row: TableRow, column: str) -> float | None:
    if (seconds := row.get(column, cells.seconds)) is not None:
        return seconds
    milliseconds = row.get(f"{column}_ms", cells.milliseconds)
    return None if milliseconds is None else milliseconds / 1000


def crop_of(row: TableRow) -> Crop:
    top, left = row.get("crop_top", cells.count) or 0, row.get("crop_left", cells.count) or 0
    bottom, right = row.get("crop_bottom", cells.count), row.get("crop_right", cells.count)
    if (bottom is not None and bottom <= top) or (right is not None and right <= left):
        raise row.error("its crop is empty: crop_bottom and crop_right count from the top and the left")
    height = bottom - top if bottom else 0
    width = right - left if right else 0
    return top, left, height, width
