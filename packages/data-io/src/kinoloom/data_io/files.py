"""Reading what a dataset names, writing that survives a kill, and telling whether a file has changed."""

import errno
import fcntl
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import DatasetError
from .storage import RemotePath, is_remote

RESTORE = "download or export the dataset again"


def user_cache() -> Path:
    """The folder for what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kinoloom"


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


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except FileNotFoundError:
        raise DatasetError(f"{path} is missing; {RESTORE}") from None
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid JSON ({error}); correct it, or {RESTORE}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name beside `path` to write a file or folder under; success renames it to `path`."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - "." and ".." have no name to stand beside
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, wait_s: float | None = None) -> Iterator[None]:
    """Keep other processes out, or raise `TimeoutError` after `wait_s`.

    The lock ends with the process that took it, and forked children do not inherit it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with path.open("a") as file:
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    break  # Some cluster file systems have no locks; refusing would make them unusable.
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
            if wait_s is not None and time.monotonic() - start > wait_s:
                raise TimeoutError(f"another process holds {path}")
            time.sleep(0.1)
        yield


def stamp(path: str | Path) -> str:
    """Text that changes when the file is edited or replaced, even with its modification time restored."""
    if is_remote(path):
        return RemotePath(str(path)).stamp()
    stat = os.stat(path)  # noqa: PTH116 - on the loader's hot path, where a Path costs more than the call
    return f"{path}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def stamp_or_absent(path: str | Path) -> str:
    try:
        return stamp(path)
    except OSError:
        return f"{path}:absent"
