"""Captioned videos in a plain folder or with a manifest. `publishers` has the layouts of public datasets."""

import re
from pathlib import Path

from ...episode import Dataset
from ...meaning import FIRST_RELEASE, Stated
from ..common.folders import split_of_folder
from . import manifest
from .columns import columns_as_stated
from .first_release import FirstDataset
from .folder import PICTURE_CAPTIONS, read_folder
from .grouping import group
from .listing import ListingBuilder
from .spans import SpanDataset
from .tables import CSV_SUFFIXES, JSON_LINES_SUFFIXES, SUFFIXES
from .walking import is_picture, is_video, walk
from .wordings import join_wordings

LOOKS_LIKE = "a video, a folder of videos, or a CSV or JSON Lines manifest of them"

_OTHER_FORMATS = re.compile(
    r"chunk-\d+|(episode|demo|traj|proprio).*\.(h5|hdf5)|.*\.(zarr|zarr\.zip|tfrecord.*)|task_info|"
    r"metrics\.jsonl|fho_main\.json|20bn-something.*|(epic_100|panda70m)_.*\.csv|metadata_.*\+.*\.json",
    re.IGNORECASE,
)
_ARRAYS = (".npy", ".pth", ".pkl", ".parquet", ".h5", ".hdf5")
_MAX_ENTRIES = 100_000


def detect(path: Path) -> bool:
    if not path.is_dir():
        if path.suffix.lower() in (".json", ".parquet"):
            return manifest.is_manifest(path)
        return is_video(path.name) or path.suffix.lower() in CSV_SUFFIXES + JSON_LINES_SUFFIXES
    return bool(manifest.manifests_in(path)) or _holds_only_videos(path)


def read(path: Path, *, allow_outside: bool = False, stated: Stated | None = None) -> Dataset:
    stated = stated or {}
    if stated.get("release") == FIRST_RELEASE:
        return FirstDataset(path, allow_outside)
    names = stated.get("manifest", {})
    if tables := manifest.choose(path, columns_as_stated(names)[0]):
        listing = manifest.read_manifests(path, tables, names, allow_outside)
    elif path.is_dir():
        listing = read_folder(path, names, allow_outside, stated.get("pictures") != "ignored")
    else:
        (builder := ListingBuilder()).add(path.name)
        listing = builder.listing()
    if stated.get("wordings") != "apart":
        listing = join_wordings(listing)
    return group(SpanDataset("videos", path, listing))


def _holds_only_videos(root: Path) -> bool:
    """Whether `root` has videos or captioned pictures, and is neither another format nor several datasets."""
    captions = False
    videos = arrays = seen = 0
    pictures, texts = set[str](), set[str]()
    if _OTHER_FORMATS.fullmatch(root.name) and not root.name.startswith("20bn"):
        return False
    for prefix, folders, files in walk(root):
        if any(map(_OTHER_FORMATS.fullmatch, (*folders, *files))):
            return False
        names = [name.lower() for name in files]
        may_be_dataset = prefix and not ("/" not in prefix[:-1] and split_of_folder(prefix))
        has_tables = may_be_dataset and any(name.endswith(SUFFIXES) for name in names)
        if has_tables and manifest.manifests_in(root / prefix):
            return False
        videos += sum(map(is_video, names))
        captions = captions or any(name.endswith(".txt") for name in names)
        if not videos:
            pictures.update(name.partition(".")[0] for name in names if is_picture(name))
            texts.update(name.partition(".")[0] for name in names if name.endswith(PICTURE_CAPTIONS))
        arrays += sum(name.endswith(_ARRAYS) for name in names)
        if (seen := seen + len(folders) + len(files)) > _MAX_ENTRIES:
            break
    if not videos:
        return len(pictures & texts) > max(len(pictures) // 2, arrays // 2)
    return captions or arrays < videos  # Robots' datasets have arrays for each video.
