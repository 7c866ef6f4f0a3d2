"""Fetches files into a folder so that a kill, a dropped connection or a changed source loses nothing."""

import hashlib
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kinoloom.runtime.files import is_vacant, locked, write_text
from kinoloom.runtime.terminal import progress, say

from ..errors import DatasetError
from ..storage.reading import read_text
from ..storage.store import ListedFile, ObjectStore

STATE = ".kinoloom-download-v1"
"""The folder in a download that holds its address, a journal of the whole files, and parts of the others."""

_MEGABYTE = 10**6
_CHECKSUMS = ("md5:", "sha256:", "git:")


def require_inside(files: Sequence[ListedFile], url: str) -> None:
    """Refuse a listing with a name that would lead out of the download's folder."""
    for file in files:
        parts = file.name.replace("\\", "/").split("/")
        if "\0" in file.name or not {"", ".", "..", STATE}.isdisjoint(parts):
            raise DatasetError(
                f"{url} lists {file.name!r}, which is no plain path within its folder, so nothing was "
                "downloaded; tell its publisher, or choose other files with --include"
            )


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


@contextmanager
def transfer_to(folder: Path, store: ObjectStore, workers: int) -> Iterator["Transfer"]:
    """Take a folder that is new, empty, or an earlier download of the same address."""
    source = folder / STATE / "source"
    earlier = read_text(source) if source.exists() else None
    if earlier != store.origin and not is_vacant(folder, STATE):
        holds = f"a download of {earlier}" if earlier else "other files"
        raise DatasetError(f"{folder} holds {holds}; give a new or empty folder")
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / STATE / "lock", wait_s=0))
        except TimeoutError:
            raise DatasetError(f"another download into {folder} is running; wait for it to end") from None
        write_text(source, store.origin)
        yield Transfer(folder, store, workers)


class Transfer:
    """Fetches files of `store` into `folder`, several at a time, and resumes within each."""

    def __init__(self, folder: Path, store: ObjectStore, workers: int) -> None:
        self.folder, self.state = folder, folder / STATE
        self._store, self._workers = store, workers
        self._journal = self.state / "whole"
        self._whole = set(self._journal.read_bytes().split()) if self._journal.exists() else set()
        self._stop, self._lock = threading.Event(), threading.Lock()

    def fetch(self, files: Sequence[ListedFile], into: Path, *, show: bool = False) -> None:
        """Fetch the `files` that are not yet whole in the folder `into`, with a progress bar if `show`."""
        wanted = [file for file in files if self._receipt(file, into) not in self._whole]
        total = sum(file.size for file in files)
        have = {file.name: _size(self._part(file)) for file in wanted}
        done = total - sum(file.size - have[file.name] for file in wanted)
        needed = total - done - sum(_size(into / file.name) for file in wanted)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise DatasetError(
                f"{self.folder} has {format_size(free)} free, and {format_size(needed)} are still to come; "
                "choose another disk, or a part with --episodes or --include"
            )
        waiting, megabytes = iter(wanted), math.ceil(total / _MEGABYTE)
        with progress(
            "downloading", megabytes, start=done // _MEGABYTE, show=show and bool(wanted)
        ) as advance:

            def report(file: ListedFile, size: int) -> None:
                nonlocal done
                with self._lock:
                    gained, have[file.name] = size - have[file.name], size
                    done += gained
                    if gained:
                        advance(megabytes if done == total else done // _MEGABYTE, "MB")

            def work() -> None:
                while not self._stop.is_set() and (file := next(waiting, None)):
                    self._fetch(file, into, report)

            self._in_threads(work)

    def _in_threads(self, work: Callable[[], None]) -> None:
        """Run `work` in daemon threads. With those of a pool, Ctrl-C would wait for a slow server."""
        failures: list[BaseException] = []

        def run() -> None:
            try:
                work()
            except BaseException as error:
                if isinstance(error, OSError) and error.errno and not error.filename:
                    error.filename = str(self.folder)
                failures.append(error)
                self._stop.set()

        threads = [threading.Thread(target=run, daemon=True) for _ in range(self._workers)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException:
            self._stop.set()
            raise
        if failures:
            raise failures[0]

    def _fetch(self, file: ListedFile, into: Path, report: Callable[[ListedFile, int], None]) -> None:
        path, part = into / file.name, self._part(file)
        is_verified = path.is_file() and file.version.startswith(_CHECKSUMS) and _matches(path, file)
        if not is_verified:
            for is_last_try in (False, True):
                self._continue(file, part, report)
                if self._stop.is_set():
                    return
                if _matches(part, file):
                    break
                part.unlink()
                if is_last_try:
                    raise OSError(
                        f"{file.name} arrived twice with the wrong size or checksum; try again later"
                    )
            if path.is_file() and into == self.folder:
                kept = self.state / "replaced" / file.name
                kept.parent.mkdir(parents=True, exist_ok=True)
                path.replace(kept)
                say(f"{path} was not as the source has it now, and is kept as {kept}")
            path.parent.mkdir(parents=True, exist_ok=True)
            part.replace(path)
        report(file, file.size)
        with self._lock, self._journal.open("ab") as journal:
            journal.write(b"\n" + self._receipt(file, into))

    def _continue(self, file: ListedFile, part: Path, report: Callable[[ListedFile, int], None]) -> None:
        with part.open("ab") as sink:
            if sink.tell() < file.size and not self._stop.is_set():
                for block in self._store.stream(file, sink.tell()):
                    if self._stop.is_set():  # Another run may have the folder by now.
                        return
                    sink.write(block)
                    sink.flush()
                    report(file, min(sink.tell(), file.size))
                    if self._stop.is_set() or sink.tell() > file.size:
                        return
            os.fsync(sink.fileno())

    def _part(self, file: ListedFile) -> Path:
        return self.state / f"{_digest(file).decode()}.part"

    def _receipt(self, file: ListedFile, into: Path) -> bytes:
        """The journal's line for a file as it now lies in the folder `into`."""
        try:
            stat = (into / file.name).stat()
        except OSError:
            return b""
        return _digest(file, stat.st_size, stat.st_mtime_ns)  # These outlast a move of the folder.


def _matches(path: Path, file: ListedFile) -> bool:
    """Whether `path` has the size of `file`, and its checksum if it has one."""
    has_size = _size(path) == file.size
    if not has_size or not file.version.startswith(_CHECKSUMS):
        return has_size
    kind, _, expected = file.version.partition(":")
    start = (f"blob {file.size}\0" if kind == "git" else "").encode()
    with path.open("rb") as source:
        digest = hashlib.new("sha1" if kind == "git" else kind, start, usedforsecurity=False)
        return hashlib.file_digest(source, lambda: digest).hexdigest() == expected


def _digest(file: ListedFile, *numbers: int) -> bytes:
    """Names a version of a file. Earlier downloads have stored these, so the hashed text cannot change."""
    described = f"RemoteFile(name={file.name!a}, size={file.size}, version={file.version!a})"
    text = f"({described}, {', '.join(map(str, numbers))})" if numbers else f"({described},)"
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest().encode()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
