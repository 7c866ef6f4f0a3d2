"""Tells whether files have changed between two runs, without reading them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import RemotePath, is_remote, scandir

_PICTURES = (".mp4", ".mkv", ".webm", ".png", ".jpg", ".jpeg")
_LOGS = (".log", ".out", ".err")
"""Logs are no part of a dataset, and a command that runs in its folder may be writing one."""


def file_fingerprint(path: str | Path) -> str:
    """Text that changes when the file is edited or replaced, even with its modification time restored."""
    if is_remote(path):
        remote = RemotePath(str(path))
        entry = remote.entry()
        contents = "/".join(remote.names()) if entry.is_folder else f"{entry.size}:{entry.version}"
        return f"{remote}:{contents}"
    stat = os.stat(path)  # noqa: PTH116 - on the loader's hot path, where a Path costs more than the call
    return f"{path}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def fingerprint_or_absent(path: str | Path) -> str:
    try:
        return file_fingerprint(path)
    except OSError:
        return f"{path}:absent"


def folder_fingerprints(root: Path, cache: Path, *, pictures: bool) -> Iterator[str]:
    """The fingerprint of each file at or under `root`, but for those in hidden folders or in `cache`."""
    if root.is_dir():
        yield from _walk(root, _LOGS if pictures else _LOGS + _PICTURES, {cache.resolve()})
    else:  # Where a web server lists nothing, a change could not be told, so nothing is reused.
        yield file_fingerprint(root) if root.exists() else secrets.token_hex()


def _walk(folder: Path, ignored: tuple[str, ...], seen: set[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    entries = []
    with suppress(OSError), scandir(folder) as listing:  # What cannot be listed cannot be read either.
        for entry in listing:
            with suppress(OSError):  # A link that leads to itself.
                entries.append((entry.is_dir(), entry.name))
    prefix = f"{folder}/"
    for is_folder, name in sorted(entries):
        if is_folder and not name.startswith("."):
            yield from _walk(folder / name, ignored, seen)
        elif not is_folder and not name.lower().endswith(ignored):
            with suppress(OSError):  # A dangling link.
                yield file_fingerprint(folder / name if is_remote(folder) else prefix + name)
