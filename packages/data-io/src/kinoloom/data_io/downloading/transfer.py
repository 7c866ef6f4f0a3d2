"""Fetches files into a folder so that a kill, a dropped connection or a changed source loses nothing."""

import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from kinoloom.runtime.files import is_vacant, locked, write_text
from kinoloom.runtime.terminal import progress, say

from ..errors import DatasetError
from ..storage.reading import read_text
from .remotes import Remote, RemoteFile

STATE = ".kinoloom-download-v1"
"""Within the target: its source's address, the files known to be whole, and the parts of the others."""

_WAITS_S = (0.2, 1, 2, 4, 8)
_MEGABYTE = 10**6
_CHECKSUMS = ("md5:", "sha256:", "git:")

Result = TypeVar("Result")


def require_inside(files: Sequence[RemoteFile], url: str) -> None:
    for file in files:
        parts = file.name.replace("\\", "/").split("/")
        if "\0" in file.name or not {"", ".", "..", STATE}.isdisjoint(parts):
            raise DatasetError(
                f"{url} lists {file.name!r}, which is no plain path within its folder, so nothing was "
                "downloaded; tell its publisher, or choose other files with --include"
            )


def retrying(attempt: Callable[[], Result], reached: Callable[[], int] = int) -> Result:
    """Give up only after several tries in a row that `reached` no further."""
    failures, furthest = 0, reached()
    while True:
        try:
            return attempt()
        except ConnectionError as error:
            if reached() > furthest:
                failures, furthest = 0, reached()
            if failures == len(_WAITS_S):
                raise ConnectionError(f"{error}; run the command again to resume") from error
            time.sleep(_WAITS_S[failures])
            failures += 1


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


@contextmanager
def transfer_to(folder: Path, url: str, remote: Remote, workers: int) -> Iterator["Transfer"]:
    """Take a folder that is new, empty, or an earlier download of the same address."""
    source = folder / STATE / "source"
    earlier = read_text(source) if source.exists() else None
    if earlier != url and not is_vacant(folder, STATE):
        holds = f"a download of {earlier}" if earlier else "other files"
        raise DatasetError(f"{folder} holds {holds}; give a new or empty folder")
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / STATE / "lock", wait_s=0))
        except TimeoutError:
            raise DatasetError(f"another download into {folder} is running; wait for it to end") from None
        write_text(source, url)
        yield Transfer(folder, remote, workers)


class Transfer:
    def __init__(self, folder: Path, remote: Remote, workers: int) -> None:
        self.folder, self.state = folder, folder / STATE
        self._remote, self._workers = remote, workers
        self._journal = self.state / "whole"
        self._whole = set(self._journal.read_bytes().split()) if self._journal.exists() else set()
        self._stop, self._lock = threading.Event(), threading.Lock()

    def fetch(self, files: Sequence[RemoteFile], into: Path, *, show: bool = False) -> None:
        wanted = [file for file in files if self._receipt(file, into) not in self._whole]
        total = sum(file.size for file in files)
        have = {file.name: _size(self._part(file)) for file in wanted}
        done = total - sum(file.size - have[file.name] for file in wanted)
        needed = total - done - sum(_size(into / file.name) for file in wanted)
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise DatasetError(
                f"{self.folder} has {size_text(free)} free, and {size_text(needed)} are still to come; "
                "choose another disk, or a part with --episodes or --include"
            )
        waiting, megabytes = iter(wanted), -(-total // _MEGABYTE)
        with progress(
            "downloading", megabytes, start=done // _MEGABYTE, show=show and bool(wanted)
        ) as advance:

            def report(file: RemoteFile, size: int) -> None:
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
        """Ctrl-C does not wait for a slow server, as it would with the threads of a pool."""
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

    def _fetch(self, file: RemoteFile, into: Path, report: Callable[[RemoteFile, int], None]) -> None:
        path, part = into / file.name, self._part(file)
        if not (path.is_file() and file.version.startswith(_CHECKSUMS) and _matches(path, file)):
            for last in (False, True):
                retrying(lambda: self._continue(file, part, report), lambda: _size(part))
                if self._stop.is_set():
                    return
                if _matches(part, file):
                    break
                part.unlink()
                if last:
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

    def _continue(self, file: RemoteFile, part: Path, report: Callable[[RemoteFile, int], None]) -> None:
        with part.open("ab") as sink:
            if sink.tell() < file.size and not self._stop.is_set():
                for block in self._remote.stream(file, sink.tell()):
                    if self._stop.is_set():  # Another run may have the folder by now.
                        return
                    sink.write(block)
                    sink.flush()
                    report(file, min(sink.tell(), file.size))
                    if self._stop.is_set() or sink.tell() > file.size:
                        return
                if sink.tell() < file.size:
                    raise ConnectionError(f"{file.name} ended after {sink.tell()} of {file.size} bytes")
            os.fsync(sink.fileno())

    def _part(self, file: RemoteFile) -> Path:
        return self.state / f"{_digest(file).decode()}.part"

    def _receipt(self, file: RemoteFile, into: Path) -> bytes:
        try:
            stat = (into / file.name).stat()
        except OSError:
            return b""
        return _digest(file, stat.st_size, stat.st_mtime_ns)  # These outlast a move of the folder.


def _matches(path: Path, file: RemoteFile) -> bool:
    if _size(path) != file.size or not file.version.startswith(_CHECKSUMS):
        return _size(path) == file.size
    kind, _, expected = file.version.partition(":")
    start = (f"blob {file.size}\0" if kind == "git" else "").encode()
    with path.open("rb") as source:
        digest = hashlib.new("sha1" if kind == "git" else kind, start, usedforsecurity=False)
        return hashlib.file_digest(source, lambda: digest).hexdigest() == expected


def _digest(*things: object) -> bytes:
    return hashlib.blake2b(ascii(things).encode(), digest_size=16).hexdigest().encode()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
