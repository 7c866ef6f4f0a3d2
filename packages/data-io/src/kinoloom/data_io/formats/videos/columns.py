"""Which column of a manifest holds what, and which of the others look as if they ought to be read."""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from kinoloom.runtime.errors import suggest

from ...errors import DatasetError
from .cells import pair
from .table_row import ColumnAliases, key
from .tables import columns_in

_SECONDS = ("", "_time", "_s", "_sec", "_secs", "_seconds", "_timestamp", "_time_s", "_time_seconds")
_MILLISECONDS = ("_ms", "_time_ms", "_timestamp_ms")
_STARTS = ("start", "begin", "clip_start", "segment_start", "t_start", "time_start", "from")
_ENDS = ("end", "stop", "clip_end", "segment_end", "t_end", "time_end", "to")
COLUMNS = {
    "video": (
        *("video_path", "video", "video_file", "mp4_path", "file_name", "file", "file_path", "path"),
        *("media_path", "clip_path", "video_name", "clip", "video_id"),
        *("image_path", "image_file", "image"),
    ),
    "caption": (
        *("caption", "gemini_caption", "original_caption", "captions", "cap", "text", "prompt"),
        *("instruction", "language_instruction", "task", "description", "narration", "label"),
    ),
    "start": [word + unit for word in _STARTS for unit in _SECONDS],
    "end": [word + unit for word in _ENDS for unit in _SECONDS],
    "start_ms": [word + unit for word in _STARTS for unit in _MILLISECONDS],
    "end_ms": [word + unit for word in _ENDS for unit in _MILLISECONDS],
    "duration": ("duration", "duration_s", "duration_sec", "duration_seconds"),
    "trim_start": ("trim_start", "start_frame", "start_frame_index", "start_frames", "from_frame"),
    "trim_end": ("trim_end", "end_frame", "stop_frame", "end_frame_index", "end_frames", "to_frame"),
    "fps": ("fps", "frame_rate"),
    "n_frames": ("n_frames", "num_frames"),
    "split": ("split",),
    "recording": ("recording", "youtube_key_segment"),
    "stable_background": ("stable_background",),
    "stable_brightness": ("stable_brightness", "stable_brightess"),
} | {f"crop_{side}": (f"crop_{side}",) for side in ("top", "bottom", "left", "right")}

SPANS = (("start", "end", "duration"), ("start_ms", "end_ms"), ("trim_start", "trim_end"))
"""The columns that give a span, by unit."""

_BOUND = re.compile(
    r"t[012]|(clip|segment|action|event|video|trim|cut|t|ts|time|frame)?"
    r"(start|begin|end|stop|finish|from|to|until|in|out|first|last|onset|offset)"
    r"(time|frames?|idx|index|id|number|point|pts|us|ns|s|sec|at|min|tc|code|f){0,3}"
)
_PAIR = re.compile(r"(clip|time|frame)?(timestamps?|times?|segments?|span|interval|range|window)")
_LENGTH = re.compile(r"(clip|segment)?(len|length|dur|duration)(ms|s|sec|frames)?")
_CAPTION = re.compile(r"caption|prompt|descri|instruct|sentence|narrat|summary|text$|^txt$")
_NO_CAPTION = re.compile(r"neg|embed|path|file|mask|token|score|^has|len")
_NO_SPAN = re.compile(
    r"|unnamed\d*|idx|index|n|no|nr|row|(?!.*(frame|start|end|time)).*(id|score|rating|rank|path)"
)
_TIME = re.compile(r"[\d\s.,:;smhf-]*")
_PROSE = re.compile(r"\b[^\W\d_]++ ++[^\W\d_]++\b|[\u3040-\u9fff\uac00-\ud7af]{3}")


def columns_as_stated(stated: Mapping[str, str]) -> tuple[ColumnAliases, dict[str, str]]:
    """`COLUMNS` with the user's names in place of the usual ones, and those names by column."""
    named = {}
    for given, name in stated.items():
        found = [each for each, aliases in COLUMNS.items() if key(given) in map(key, (each, *aliases))]
        if not found:
            raise DatasetError(f"manifest has no column {given!r} to name; {suggest(given, COLUMNS)}")
        named[found[0]] = name
    columns: dict[str, tuple[str, ...]] = {}
    if states_span(named):  # Times would otherwise win over the frames that the user names.
        columns = {each: () for unit in SPANS if named.keys().isdisjoint(unit) for each in unit}
    return COLUMNS | columns | {each: (name,) if name else () for each, name in named.items()}, named


def columns_of(table: Path, columns: ColumnAliases) -> ColumnAliases:
    """A "from" without a "to" says where a video came from, and is no start."""
    if columns_in(table, {"from": ["from"], "end": [*columns["end"], *columns["duration"]]}) != {"from"}:
        return columns
    return {**columns, "start": [name for name in columns["start"] if name != "from"]}


def states_span(named: Mapping[str, str]) -> bool:
    return any(each in named for unit in SPANS for each in unit)


def is_bound(name: str, cell: object, has_start: bool) -> bool:
    """Whether a cell is, by its column's name and its form, a span, an end of one, or its length."""
    if _PAIR.fullmatch(name := key(name)):
        return bool(pair(cell))
    is_named = _BOUND.fullmatch(name) or (has_start and _LENGTH.fullmatch(name))
    return bool(is_named and _TIME.fullmatch(str(cell)) and re.search(r"\d", str(cell)))


@lru_cache(maxsize=1024)
def names_caption(name: str) -> bool:
    return bool(_CAPTION.search(key(name)) and not _NO_CAPTION.search(key(name)))


def may_be_span(name: str, cell: object) -> bool:
    """Whether a cell could tell two clips of one video apart, unlike a row's number or a sentence."""
    has_number = re.search(r"\d", str(cell)) is not None
    return has_number and not _NO_SPAN.fullmatch(key(name)) and not (isinstance(cell, str) and is_prose(cell))


def is_prose(cell: object) -> bool:
    return _PROSE.search(str(cell)) is not None and not re.search(r"\.\w{2,4}$", str(cell))
