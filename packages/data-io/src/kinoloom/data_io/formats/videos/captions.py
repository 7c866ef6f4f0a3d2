"""Captions that lie in files of their own."""

from pathlib import Path

from ...errors import DatasetError
from ...storage.reading import read_json, read_text
from . import cells
from .columns import COLUMNS, names_caption
from .table_row import key


def beside(video: Path) -> Path | None:
    """The text file that is named after a video, if there is one."""
    names = (video.with_suffix(".txt"), video.with_suffix(".TXT"), video.with_name(f"{video.name}.txt"))
    return next((path for path in names if path.is_file()), None)


def read_caption(path: Path) -> str:
    """A text file with its lines joined, or the caption in a JSON object."""
    if path.suffix.lower() != ".json":
        return cells.caption(" ".join(read_text(path).split()))
    fields = document if isinstance(document := read_json(path), dict) else {}
    by_key = {key(name): value for name, value in fields.items()}
    for alias in COLUMNS["caption"]:
        value = by_key.get(key(alias))
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str) and (caption := cells.caption(first)):
            return caption
    if unread := [name for name, value in fields.items() if names_caption(name) and cells.has_words(value)]:
        raise DatasetError(f'{path} has no "caption", and {unread[0]!r} is not read; rename the one to use')
    return ""


def read_lines(path: Path) -> list[str]:
    """The lines of a list, without the blank ones at its end."""
    # Not `splitlines`, which also breaks at separators that a caption may hold.
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n").rstrip(" \t\n\x1a")
    return [line.strip() for line in text.split("\n")]
