"""Replay buffers of Diffusion Policy and UMI: zarr v2 or v3, as a folder or a zip file."""

import zipfile
from itertools import islice
from pathlib import Path

from ...episode import Dataset
from ...errors import DatasetError
from ...meaning import Stated
from ...storage import open_for_library, scandir
from ..common.folders import DETECTION_LIMIT, walk
from .stores import ENDS

LOOKS_LIKE = "a zarr replay buffer with meta/episode_ends, as a folder or a zip file"

_SUFFIXES = (".zarr", ".zarr.zip")


def detect(path: Path) -> bool:
    return bool(_find(path))


def read(path: Path, *, stated: Stated | None = None) -> Dataset:
    from .reader import ZarrDataset

    # A link into the Hub's cache has lost its name by now.
    found = [path] if path.is_file() or _find(path) == [path] else _at_any_depth(path)
    found = [one for one in found if one.suffix != ".zip" or one.with_suffix("") not in found]
    if len(found) > 1:
        names = ", ".join(one.relative_to(path).as_posix() for one in found)
        raise DatasetError(f"{path} holds {len(found)} replay buffers; give one of them: {names}")
    return ZarrDataset(found[0], stated or {})


def _find(path: Path) -> list[Path]:
    """The buffer at `path`, or those in it that are named like one."""
    try:
        if path.is_file():
            return [path] if path.name.lower().endswith(".zarr.zip") or _zip_has_buffer(path) else []
        if (path / ENDS).is_dir() or (path / ".zgroup").is_file() or (path / "zarr.json").is_file():
            return [path]
        with scandir(path) as entries:
            names = [e.name for e in islice(entries, DETECTION_LIMIT) if not e.name.startswith(".")]
        return sorted(path / name for name in names if name.lower().endswith(_SUFFIXES))
    except OSError:
        return []


def _at_any_depth(root: Path) -> list[Path]:
    """The stores under a folder that are replay buffers, or all of them if none is."""
    stores: list[Path] = []
    for folder, folders, files in walk(root, []):
        stores += [folder / name for name in (*folders, *files) if name.lower().endswith(_SUFFIXES)]
        folders[:] = [name for name in folders if name != "videos" and not name.lower().endswith(_SUFFIXES)]
    return [store for store in stores if store.is_file() or (store / ENDS).is_dir()] or stores


def _zip_has_buffer(path: Path) -> bool:
    if path.suffix.lower() != ".zip":
        return False
    try:
        with open_for_library(path) as source, zipfile.ZipFile(source) as archive:
            return any(f"{ENDS}/" in name for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
