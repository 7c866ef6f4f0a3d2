"""Reading the text files of a dataset, and following the paths that they name."""

import json
import os
from pathlib import Path
from typing import Any

from kinoloom.runtime.text import decode_text

from ..errors import DatasetError
from .lfs import refuse_lfs_pointer

RESTORE = "download or export the dataset again"
"""The remedy for a missing or damaged file, to end a message with."""


def inside(relative: str, named_by: object, *, allow_outside: bool = False) -> str:
    """Tidy a path from the metadata file `named_by`, which must stay within the dataset's folder.

    It is judged on its text alone, so that symbolic links, as in the Hub's cache, still work.
    """
    relative = os.path.normpath(relative.replace("\\", "/"))
    if "\0" in relative:
        raise DatasetError(f"{named_by} names {relative!r}, which is no path; correct it")
    if not allow_outside and (relative.startswith(("/", "../")) or relative == ".."):
        raise DatasetError(
            f"{named_by} names {relative!r}, which is outside the dataset; link the file into the dataset's "
            "folder and correct the path, or if you trust it, use --allow-outside (data.allow_outside)"
        )
    return relative


def well_formed(text: str) -> str:
    """Text without the halves of characters that JSON's escapes allow, as where an emoji was cut in two."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")


def read_text(path: Path) -> str:
    """The text of a dataset's file. One that is missing or wrongly encoded raises `DatasetError`."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise DatasetError(f"{path} is missing; {RESTORE}") from None
    if data.startswith(b"version "):
        refuse_lfs_pointer(path)
    return decode_text(data, path, DatasetError)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid JSON ({error}); correct it, or {RESTORE}") from None
