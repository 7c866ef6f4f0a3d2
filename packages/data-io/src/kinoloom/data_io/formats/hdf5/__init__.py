"""HDF5 as robomimic, LIBERO and ALOHA write it: one file, or a folder of them."""

from itertools import islice
from pathlib import Path

from ...episode import Dataset
from ...storage import scandir
from ..common.arrays import natural
from ..common.folders import DETECTION_LIMIT

LOOKS_LIKE = "an HDF5 file of robomimic, LIBERO or ALOHA, or a folder of them"

_SUFFIXES = (".hdf5", ".h5", ".hdf")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_DEPTH = 2


def detect(path: Path) -> bool:
    if path.is_file():
        with path.open("rb") as file:
            return path.suffix.lower() in _SUFFIXES or file.read(len(_SIGNATURE)) == _SIGNATURE
    try:
        return bool(_files(path, _DEPTH, DETECTION_LIMIT))
    except OSError:
        return False


def read(path: Path, *, allow_outside: bool = False) -> Dataset:
    from .reader import Hdf5Dataset

    files = [path] if path.is_file() else _files(path, _DEPTH, None)
    return Hdf5Dataset(path, sorted(files, key=lambda file: natural(str(file))), allow_outside)


def _files(folder: Path, depth: int, limit: int | None) -> list[Path]:
    """The files in a folder, or else those of the folders in it, provided that each of them has some."""
    with scandir(folder) as listing:
        entries = [entry for entry in islice(listing, limit) if not entry.name.startswith((".", "__MACOSX"))]
    files = [folder / e.name for e in entries if e.name.lower().endswith(_SUFFIXES) and not e.is_dir()]
    if files or not depth:
        return files
    for entry in (entry for entry in entries if entry.is_dir()):
        if not (found := _files(folder / entry.name, depth - 1, limit)):
            return []
        files += found
    return files
