"""Tells the pointer that Git LFS leaves in a file's place from a file that is damaged."""

from contextlib import suppress
from pathlib import Path

from ..errors import DatasetError
from . import open_binary

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: str | Path) -> None:
    """Raise `DatasetError` if the file is a Git LFS pointer. Call it once reading the file has failed."""
    with suppress(OSError), open_binary(str(path)) as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise DatasetError(
                f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`"
            ) from None
