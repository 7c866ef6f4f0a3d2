"""HDF5 as robomimic, LIBERO and ALOHA write it: one file, or a folder of them."""

import os
from itertools import islice
from pathlib import Path

from ...episode import Dataset
from ..arrays import natural

LOOKS_LIKE = "an HDF5 file of robomimic, LIBERO or ALOHA, or a folder of them"

_SUFFIXES = (".hdf5", ".h5", ".hdf")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_DEPTH = 2
_PROBED_ENTRIES = 200


def detect(path: Path) -> bool:
    if path.is_file():
        with path.open("rb") as file:
            return path.suffix.lower() in _SUFFIXES or file.read(len(_SIGNATURE)) == _SIGNATURE
    try:
        return bool(_files(path, _DEPTH, _PROBED_ENTRIES))
    except OSError:
        return False


def read(path: Path, *, allow_outside: bool = False) -> Dataset:
    from .reader import Hdf5Dataset

    files = [path] if path.is_file() else _files(path, _DEPTH, None)
    return Hdf5Dataset(path, sorted(files, key=lambda file: natural(str(file))), allow_outside)


def _files(folder: Path, depth: int, limit: int | None) -> list[Path]:
    """The files in a folder, or else those of the folders in it, provided that each of them has some."""
    with os.scandir(folder) as listing:
        entries = [entry for entry in islice(listing, limit) if not entry.name.startswith((".", "__MACOSX"))]
    files = [Path(e) for e in entries if e.name.lower().endswith(_SUFFIXES) and not e.is_dir()]
    if files or not depth:
        return files
    for entry in filter(os.DirEntry.is_dir, entries):
        if not (found := _files(Path(entry), depth - 1, limit)):
            return []
        files += found
    return files
