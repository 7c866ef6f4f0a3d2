"""Tables with a row for each clip and caption: which of a folder's files they are."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...errors import DatasetError
from ...meaning import unstated
from ...storage.reading import read_json
from ..common.folders import split_named, split_of_folder
from .columns import COLUMNS, columns_as_stated
from .listing import ListingBuilder, VideoListing, cached_listing, split_in
from .locating import locate
from .rows import Manifest
from .table_row import ColumnAliases
from .tables import JSON_SUFFIXES, columns_in, head_of
from .walking import children, find_videos, folder_of, is_picture, is_video, stem, videos_in, walk

_USUAL_NAMES = ("merged_metadata", "metadata", "manifest", "captions")
_TABLE = r".*\.(csv|tsv|jsonl|ndjson|json)|metadata\.parquet"
_FILE_NAME = re.compile(r"[^\s\"',;|/\\]+")


def is_manifest(path: Path, columns: ColumnAliases = COLUMNS) -> bool:
    return "video" in columns_in(path, columns)


def manifests_in(folder: Path, columns: ColumnAliases = COLUMNS) -> list[Path]:
    return [table for table in _tables_in(folder) if is_manifest(table, columns)]


def choose(folder: Path, columns: ColumnAliases) -> list[Path]:
    """The manifests that together describe a folder: one, or one for each split. A file stands for itself."""
    if not folder.is_dir():
        return [] if is_video(folder.name) else [folder]
    found = manifests_in(folder, columns)
    if not found:
        parts = [part for part in _split_folders(folder) if manifests_in(part, columns)]
        return [manifest for part in parts for manifest in choose(part, columns)]
    for name in _USUAL_NAMES:
        if len(usual := [table for table in found if table.stem.lower() == name]) == 1:
            return usual
    splits = [split_in(table.stem) or split_of_folder(table.stem) for table in found]
    one_for_each_split = all(splits) and len(set(splits)) == len(splits)
    if len(found) > 1 and not one_for_each_split:
        names = ", ".join(table.name for table in found[:8])
        raise DatasetError(f"{folder} has several manifests ({names}); give the path of the one to use")
    return found


def refuse_unread_table(root: Path, name: str, uncaptioned: Sequence[str]) -> None:
    """Raise if a table that is no manifest was plainly meant as one, or names videos that lack captions."""
    table = root / name
    is_named = table.stem.lower() in _USUAL_NAMES or split_named(table.stem)
    is_meant = (uncaptioned or "/" not in name) and (is_named or "caption" in columns_in(table, COLUMNS))
    head = head_of(table) if uncaptioned or "/" not in name else ""  # It raises if it cannot be read.
    named = set(filter(is_video, _FILE_NAME.findall(head)))
    if is_meant or (named and any(_FILE_NAME.findall(video)[-1] in named for video in uncaptioned)):
        if table.suffix.lower() == ".json" and not head.lstrip().startswith(("{", "[")):
            read_json(table)  # It raises, and says where.
        raise _no_video_column(root, table)


def read_manifests(
    source: Path, tables: Sequence[Path], stated: Mapping[str, str], allow_outside: bool
) -> VideoListing:
    root, columns = folder_of(source), columns_as_stated(stated)[0]
    # A split that has no manifest beside others that do is a plain folder of videos.
    folders = {table.parent for table in tables}
    plain = [] if root in folders else [part for part in _split_folders(root) if part not in folders]
    added = [f"{part.name}/{video}" for part in plain for video in find_videos(part)]

    def fill(builder: ListingBuilder) -> None:
        for table in tables:
            if table.suffix.lower() not in JSON_SUFFIXES and not is_manifest(table, columns):
                head_of(table)  # It raises if the cause is that the table cannot be read.
                raise _no_video_column(source, table)
            Manifest(table, source, root, stated, allow_outside).add_rows(builder)
        for video in added:
            builder.add(video)

    settings = [str(allow_outside), repr(sorted(stated.items())), *added]
    listing = cached_listing("manifest", source, tables, settings, fill)
    present: set[str] = set()
    if source == root:
        with suppress(OSError):  # A folder that cannot be listed may still hold what the rows name.
            present = set(videos_in(root))
    return locate(root, listing, present)


def _split_folders(folder: Path) -> list[Path]:
    names = next(walk(folder))[1]
    return [folder / name for name in names if split_of_folder(name)]


def _tables_in(folder: Path) -> list[Path]:
    """A folder's tables, without those named after a video, which many tools put beside each."""
    if not (tables := children(folder, _TABLE)):
        return []
    names = next(walk(folder))[2]
    videos = {name.rpartition(".")[0] for name in names if is_video(name) or is_picture(name)}
    alone = len(tables) == 1
    return [t for t in tables if stem(t.stem) not in videos or (alone and t.suffix.lower() != ".json")]


def _no_video_column(source: Path, table: Path) -> DatasetError:
    cause = (
        f"{table.name} has no column of videos (name one video_path, in a header or in each object; "
        'video = "" says that it is no manifest)'
    )
    return unstated(source, cause, "manifest", {"video": "footage"})
