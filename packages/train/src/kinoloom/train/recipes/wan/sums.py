"""The SHA-256 of each file of an exported folder, in a list that `sha256sum --check` reads too."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from kinoloom.runtime.errors import UsageError

_NAME = "kinoloom-v1.sha256"
_DEEPEST = 3
"""The longest way to the list: from a transformer's file, through its folder, to that of the model."""


def sha256_of(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def write_sums(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    lines = [f"{sha256_of(path)}  {path.relative_to(folder).as_posix()}\n" for path in files]
    (folder / _NAME).write_text("".join(lines), encoding="utf-8")


def require_as_exported(place: Path, digest: Callable[[Path], str]) -> None:
    """Refuse a file or folder of an export that has changed since. Other models have no list, and pass."""
    for folder in (place, *place.parents)[:_DEEPEST]:
        if (sums := folder / _NAME).is_file():
            text = sums.read_text(encoding="utf-8", errors="replace")
            for expected, name in re.findall(r"^([0-9a-f]{64})  (.+?)\r?\n", text, re.MULTILINE):
                path = folder / name
                if path.is_relative_to(place) and not (path.is_file() and digest(path) == expected):
                    raise UsageError(
                        f"{path} is missing or has changed since it was exported; copy or export the model "
                        f"again, or if you changed it, delete {sums}"
                    )
