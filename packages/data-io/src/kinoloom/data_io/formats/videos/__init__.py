"""Captioned videos in a plain folder or with a manifest. `publishers` has the layouts of public datasets."""

import re
from pathlib import Path

from ...episode import Dataset
from . import manifest
from .listing import ListingBuilder, split_named
from .spans import SpanDataset
from .tables import CSV_SUFFIXES, JSON_LINES_SUFFIXES, SUFFIXES
from .walking import find_videos, is_video, walk

LOOKS_LIKE = "a video, a folder of videos, or a CSV or JSON Lines manifest of them"

_OTHER_FORMATS = re.compile(
    r"chunk-\d+|.*\.(parquet|h5|hdf5|zarr|zarr\.zip|tfrecord.*)|metrics\.jsonl|task_info|fho_main\.json|"
    r"20bn-something.*|(epic_100|panda70m)_.*\.csv|metadata_.*\+.*\.json",
    re.IGNORECASE,
)
_ARRAYS = (".npy", ".pth", ".pkl")
_MAX_ENTRIES = 100_000


def detect(path: Path) -> bool:
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            return manifest.is_manifest(path)
        return is_video(path.name) or path.suffix.lower() in CSV_SUFFIXES + JSON_LINES_SUFFIXES
    return bool(manifest.manifests_in(path)) or _holds_only_videos(path)


def read(path: Path, *, allow_outside: bool = False) -> Dataset:
    if tables := manifest.choose(path):
        return SpanDataset("videos", path, manifest.read_manifests(path, tables, allow_outside))
    builder = ListingBuilder()
    builder.notes += manifest.notes_on_unread_tables(path)
    videos = find_videos(path) if path.is_dir() else [path.name]
    for video in videos:
        builder.add(video, split=split_named(video.partition("/")[0]))
    return SpanDataset("videos", path, builder.listing())


def _holds_only_videos(root: Path) -> bool:
    """Whether `root` has videos, and is neither of another format, however damaged, nor several datasets."""
    videos = captions = arrays = False
    seen = 0
    if _OTHER_FORMATS.fullmatch(root.name) and not root.name.startswith("20bn"):
        return False
    for prefix, folders, files in walk(root):
        if any(map(_OTHER_FORMATS.fullmatch, (*folders, *files))):
            return False
        names = [name.lower() for name in files]
        may_be_dataset = prefix and not split_named(prefix[:-1])
        has_tables = any(name.endswith(SUFFIXES) for name in names)
        if may_be_dataset and has_tables and manifest.manifests_in(root / prefix):
            return False
        videos = videos or any(map(is_video, names))
        captions = captions or any(name.endswith(".txt") for name in names)
        arrays = arrays or any(name.endswith(_ARRAYS) for name in names)
        if (seen := seen + len(folders) + len(files)) > _MAX_ENTRIES:
            break
    return videos and (captions or not arrays)
