"""Writing files so that a kill leaves each whole or absent, and locking them."""

import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from .errors import UsageError


def user_cache() -> Path:
    """kinoloom's folder in the user's cache, for files that can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kinoloom"


def require_writable(path: Path) -> None:
    """Refuse now the file or folder that would otherwise fail after all the work."""
    _require_no_device(path)
    path = _behind_link(path.absolute())
    folder = path if path.is_dir() else next(each for each in path.parents if each.exists())
    if not folder.is_dir():
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
    if not os.access(folder, os.W_OK | os.X_OK):
        code = errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES
        raise OSError(code, os.strerror(code), str(folder))


def require_new_file(path: Path, *, overwrite: bool, option: str = "--out") -> None:
    """Refuse now a command's output file that cannot be written, or that would replace one unasked."""
    if path.is_dir():
        raise UsageError(f"{option} {path} is a folder; name the file to write")
    require_writable(path)
    if path.exists() and not overwrite:
        raise UsageError(f"{path} exists; choose another name with {option}, or replace it with --overwrite")


def _behind_link(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _require_no_device(path: Path) -> None:
    """Refuse a device or a pipe. For root, a rename would put a file in the place of /dev/null."""
    if path.exists() and not path.is_dir() and (not path.is_file() or path.parent == Path("/dev")):
        raise UsageError(f"{path} is a device or a pipe; name a file to write")


def is_vacant(path: Path, *ours: str) -> bool:
    """Whether `path` is absent, or a folder with nothing but the names `ours` and a new disk's lost+found."""
    return not path.exists() or (
        path.is_dir() and all(each.name in ("lost+found", *ours) for each in path.iterdir())
    )


def is_fixed_folder(path: Path) -> bool:
    """Whether `path` is a folder that must be filled in place, since no other folder can take its name.

    A mount point cannot be replaced, and a shell would be left in the old working folder.
    """
    return path.is_dir() and (
        path.is_mount()
        or (path / "lost+found").exists()
        or path.samefile(".")
        or not os.access(path.parent, os.W_OK | os.X_OK)
    )


def move_contents(source: Path, target: Path) -> None:
    """Move all that the folder `source` holds into `target` and remove it, or on failure move nothing.

    `meta` goes last, since it is what makes a folder pass for a dataset.
    """
    names = sorted((child.name for child in source.iterdir()), key=lambda name: name == "meta")
    try:
        for name in names:
            (source / name).rename(target / name)
    except BaseException:
        for name in reversed(names):
            if not (source / name).exists():
                (target / name).rename(source / name)
        raise
    source.rmdir()


_unfinished: set[Path] = set()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a name beside `path` to write a file or folder under; success renames it to `path`.

    A symbolic link stays, and what it points to is replaced. What is replaced passes on its mode and group.
    An `OSError` names `path`, since the other name is gone by the time it is read.
    """
    path = Path(os.path.abspath(path))  # noqa: PTH100 - "." and ".." have no name to stand beside
    _require_no_device(path)
    path = _behind_link(path)
    if not path.parent.is_dir():
        require_writable(path)  # Of a file in the way, mkdir would only say that it exists.
        path.parent.mkdir(parents=True, exist_ok=True)
    in_place = is_fixed_folder(path) and is_vacant(path)
    # At four bytes a letter, this much of the stem still fits the 255 bytes that a name may have.
    name = f".{path.stem[:44]}.partial-{secrets.token_hex(4)}{path.suffix[:12]}"
    partial = path / name if in_place else path.with_name(name)
    try:
        _unfinished.add(partial)
        yield partial
        if in_place and partial.is_dir():
            move_contents(partial, path)
        else:
            with suppress(OSError):  # There may be nothing to replace, or a file system without modes.
                shutil.copymode(path, partial)
                os.chown(partial, -1, path.stat().st_gid)
            partial.replace(path)
    except OSError as error:
        named = os.fsdecode(error.filename) if isinstance(error.filename, (str, bytes, Path)) else None
        about_another_file = named is not None and not named.startswith(str(partial))
        if not error.errno or about_another_file:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # PyAV's cannot be changed.
    finally:
        with suppress(OSError):  # The first failure is the one to report.
            remove(partial)
        _unfinished.discard(partial)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """`atomic_write` for a command's result, of which even SIGKILL leaves no part behind.

    A small process outlives this one to tidy up. After a kill of both, the next output in that folder does.
    """
    with atomic_write(path) as partial:
        for lock in partial.parent.glob(".*.partial-*.lock"):
            if lock.with_suffix("") not in _unfinished:  # A process is not kept out by its own locks.
                with suppress(OSError), locked(lock, wait_s=0):
                    remove(lock.with_suffix(""))
                    lock.unlink()
        lock = partial.with_name(f"{partial.name}.lock")
        tidy = ["/bin/sh", "-c", 'read -r _ || rm -rf -- "$@"', "sh", str(partial), str(lock)]
        with locked(lock), Popen(tidy, stdin=PIPE, stdout=DEVNULL, start_new_session=True) as watcher:
            try:
                yield partial
            finally:
                lock.unlink(missing_ok=True)
                watcher.communicate(b"\n")


def discard_unfinished() -> None:
    """Remove what `atomic_write` is writing, for a thread that is about to end the process."""
    for partial in list(_unfinished):
        with suppress(OSError):
            remove(partial)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, and flush it to the disk."""
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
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
