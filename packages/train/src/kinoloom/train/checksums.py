"""Checksums that show damage to what a run stores. They are no defence against a change made on purpose."""

import errno
import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from kinoloom.runtime.errors import UsageError

from .errors import require_version

Checksums = dict[str, str]
"""The XXH3-128 of each file of a folder, by its path within."""

_READERS = 8
_TOML_MARK = "# If you change this file, delete this line. Checksum: "


def checksums_of(folder: Path, known: Mapping[Path, str]) -> Checksums:
    """Those of all files in `folder`. Only the files that are not `known` are read."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): known.get(path) or _of_file(path) for path in files}


def verify_files(folder: Path, checksums: Mapping[str, str]) -> None:
    """Raise `ValueError` if a file is missing or changed."""

    def verify(name: str) -> None:
        path = folder / name
        with lost_as_damage(name):
            # Only regular files: reading a device or a pipe might never end.
            if not path.is_file() or _of_file(path) != checksums[name]:
                raise ValueError(f"{name} is missing or changed")

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(verify, checksums))


@contextmanager
def lost_as_damage(name: str) -> Iterator[None]:
    """Raise `ValueError` for a file that is gone or on a bad sector. Other errors, which may pass, stay."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO):
            raise
        raise ValueError(f"{name}: {error.strerror}") from None


def sealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """A JSON object with a `checksum` of its other keys."""
    rest = {key: value for key, value in record.items() if key != "checksum"}
    return rest | {"checksum": xxh3_128(json.dumps(rest).encode()).hexdigest()}


def is_sealed(record: object) -> bool:
    return isinstance(record, dict) and record.get("checksum") == sealed(record)["checksum"]


def read_manifest(path: Path, newest_version: int) -> dict[str, Any]:
    """The `sealed` object that lists a folder's `files`. That of version 1 has no checksums, and lists none.

    Damage raises `ValueError`.
    """
    with lost_as_damage(path.name):
        content = path.read_bytes()
    try:
        manifest = json.loads(content)
        require_version(path.parent, manifest["version"], newest_version)
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path.name} cannot be read") from None
    if manifest.keys() & {"files", "checksum"} and not is_sealed(manifest):
        raise ValueError(f"{path.name} is changed")
    return {"files": {}, **manifest}


def sealed_toml(text: str) -> str:
    """The text after a comment that holds its checksum."""
    return f"{_TOML_MARK}{xxh3_128(text.encode()).hexdigest()}\n{text}"


def require_unchanged_toml(path: Path) -> None:
    """Refuse a file from `sealed_toml`, if it has changed and still has that comment."""
    text = path.read_text(encoding="utf-8", errors="replace")
    if text.startswith(_TOML_MARK) and text != sealed_toml(text.partition("\n")[2]):
        raise UsageError(
            f"{path} has changed since it was written; if you changed it, delete its first line, "
            "and otherwise replace it with the config.toml of the run's newest checkpoint"
        )


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()
