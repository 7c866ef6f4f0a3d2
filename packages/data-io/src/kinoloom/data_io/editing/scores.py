"""Reads a table with a row for each episode: that of `episodes score`, or one from another tool."""

from contextlib import suppress
from pathlib import Path

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..formats.videos import cells
from ..formats.videos.table_row import TableRow, key
from ..formats.videos.tables import read_rows
from .checksums import checksum_of

VERSION = 1
"""Each cell of the column `checksum` begins with it."""

_CHECKED_EPISODES = 64
_COLUMNS = {"episode": ["episode", "episode_index"], "name": ["name", "video_path", "video", "file_name"]}
_OURS = {"steps": ["steps"], "checksum": ["checksum"]}


def read_scores(path: Path, dataset: Dataset, wanted: set[str]) -> dict[str, list[str] | None]:
    """The table's other columns. Those whose `key` is `wanted` have a cell for each episode."""
    columns: dict[str, list[str] | None] = {}
    by_name: dict[str, list[int]] = {}
    seen, checksums, lengths = set[int](), dict[int, str](), dataset.lengths.tolist()
    try:
        for row in read_rows(path, _COLUMNS | _OURS):
            if (number := row.get("episode", cells.count)) is None:
                if "name" not in row.columns:
                    raise row.error("it has neither an episode's number nor its name")
                by_name = by_name or _by_name(dataset)
                numbers = by_name.get(row.need("name", cells.text), [])
            elif number >= len(lengths):
                raise _outdated(path, dataset, f"it has no episode {number}")
            else:
                numbers = [number]
                if (checksum := _checksum(row)) is not None:
                    checksums[number] = checksum
                    if row.get("steps", cells.count) not in (None, lengths[number]):
                        raise _outdated(path, dataset, f"episode {number} has another length")
            if seen.intersection(numbers):
                raise row.error(f"it is the second about episode {numbers[0]}")
            seen.update(numbers)
            for name, cell in row.unread():
                if name not in columns:
                    columns[name] = [""] * len(lengths) if key(name) in wanted else None
                if (column := columns[name]) is not None:
                    for each in numbers:
                        column[each] = "" if cell is None else str(cell).strip()
    except OSError as error:
        raise DatasetError(
            f"{path} cannot be read ({error.strerror or error}); check it, or run `episodes score`"
        ) from None
    if not seen:
        raise DatasetError(f"{path} names no episode of {dataset.path}; give it a column episode or name")
    if checksums and len(seen) < len(lengths):
        raise _outdated(path, dataset, f"it has {len(lengths)} episodes, and the table {len(seen)}")
    for number in sorted(checksums)[:: -(len(checksums) // _CHECKED_EPISODES + 1)]:
        if checksums[number] and scored_checksum(dataset[number]) not in ("", checksums[number]):
            raise _outdated(path, dataset, f"episode {number} is not the one that was scored")
    return columns


def scored_checksum(episode: Episode) -> str:
    """Of the episode and its first picture, since clips are often made anew under their old names."""
    stored = episode.unedited
    with suppress(DatasetError):
        first = "".join(stored.digest(camera, range(len(stored))[:1])[:8] for camera in stored.cameras[:1])
        return (checksum := checksum_of(episode) or "") and checksum + first
    return ""


def _checksum(row: TableRow) -> str | None:
    """None in a table that `episodes score` did not write."""
    version, colon, checksum = (row.get("checksum", cells.text) or "").partition(":")
    if not (colon and version[:1] == "v" and version[1:].isdecimal()):
        return None
    if version != f"v{VERSION}":
        raise DatasetError(f"{row} was written by another kinoloom; run `episodes score` again")
    return checksum


def _by_name(dataset: Dataset) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for episode in dataset:
        numbers.setdefault(episode.name or "", []).append(episode.index)
    return numbers


def _outdated(path: Path, dataset: Dataset, cause: str) -> DatasetError:
    return DatasetError(f"{path} is not about {dataset.path} as it is now ({cause}); score that again")
