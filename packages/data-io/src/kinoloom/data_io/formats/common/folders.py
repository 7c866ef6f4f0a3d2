"""Looking through folders in which each episode is a file or a folder of its own."""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ...storage import scandir

DETECTION_LIMIT = 200
"""How many entries of a folder `detect` looks at, so that it stays quick in a large one of another format."""


def subfolders(folder: Path, limit: int | None = None) -> list[Path]:
    """The visible folders in a folder, by name. With a `limit` it is a glance, which never fails."""
    absent = OSError if limit else NotADirectoryError
    with suppress(absent), scandir(folder) as entries:
        names = [e.name for e in islice(entries, limit) if not e.name.startswith(".") and e.is_dir()]
        return [folder / name for name in sorted(names) if name != "lost+found"]  # Only root may list it.
    return []


def numbered(folder: Path, pattern: re.Pattern[str], limit: int | None = None) -> list[tuple[int, str]]:
    """(number, name) of the entries that match a pattern whose first group is a number, in its order."""
    absent = (OSError,) if limit else (NotADirectoryError, FileNotFoundError)
    with suppress(*absent), scandir(folder) as entries:
        matches = (pattern.fullmatch(entry.name) for entry in islice(entries, limit))
        return sorted((int(match[1]), match[0]) for match in matches if match)
    return []
