"""From the names that a table gives its videos to their files."""

import unicodedata
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...storage import is_file, is_remote
from ...storage.reading import inside
from .listing import PackedStrings, VideoListing, first_of_each
from .walking import find_videos, is_picture, is_video


def path_from(root: Path, prefix: str, name: str, named_by: object, allow_outside: bool) -> str:
    """The path from `root` of a file that a table in the folder `prefix` names."""
    name = name.replace("\\", "/")
    is_absolute = name.startswith("/") or is_remote(name)
    name = name.removeprefix(f"{root}/") if is_absolute else prefix + name
    return inside(name, named_by, allow_outside=allow_outside)


def locate(root: Path, listing: VideoListing, present: Collection[str] = ()) -> VideoListing:
    """Find the videos that are named in another letter case, or without their folder or suffix.

    `present` holds the folder's videos, where they are known. Those that no row names get a note.
    """
    paths = list(listing.videos)
    lost = [n for n, path in enumerate(paths) if path not in present and not is_file(f"{root}/{path}")]
    notes, strays = [], []
    if lost:
        named = any(map(is_video, paths)) or any(map(is_picture, paths))
        known: dict[str, str | None] = {}
        for path in present or find_videos(root):
            name = path.rpartition("/")[2]
            for spelling in {path, name, path.rpartition(".")[0], name.rpartition(".")[0]}:
                known[_folded(spelling)] = None if _folded(spelling) in known else path  # None is ambiguous.
        for number in lost:
            paths[number] = known.get(_folded(paths[number])) or paths[number]
        first = dict[str, int]()
        files = np.array([first.setdefault(path, number) for number, path in enumerate(paths)])
        rows = listing.rows.copy()
        rows["video"] = files[rows["video"]]
        rows["recording"] = first_of_each(rows["recording"], rows["video"])
        listing = replace(listing, rows=rows, videos=PackedStrings.of(paths))
        if named and (strays := [n for n in lost if not (is_video(paths[n]) or is_picture(paths[n]))]):
            # Such as a row of totals.
            notes.append(
                f"rows left out, as they name no video: {len(strays)}, starting with {paths[strays[0]]!r}"
            )
    if unlisted := set(present).difference(paths):
        notes.append(f"videos left out, as no row names them: {len(unlisted)}, starting with {min(unlisted)}")
    return listing.where(~np.isin(listing.rows["video"], strays), *notes) if notes else listing


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()
