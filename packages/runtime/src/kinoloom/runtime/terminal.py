"""What the commands show people: results on stdout, progress on stderr, and one line for a failure."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

_LOG_EVERY_S = 10.0
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP)

Advance = Callable[[int, str], None]
"""Reports how much is done, with a note to show beside it."""


def printable(text: object) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def say(message: str) -> None:
    """Tell a person, on stderr. The work goes on even if the log's disk is full or its reader has left."""
    with suppress(OSError):
        sys.stderr.write(printable(message) + "\n")
        sys.stderr.flush()


def show(result: str) -> None:
    """Print what a command was asked for, on stdout."""
    try:
        print(printable(result), flush=True)
    except OSError as error:
        error.filename = "standard output"
        raise


@contextmanager
def progress(label: str, total: int, *, start: int = 0, show: bool = True) -> Iterator[Advance]:
    """A bar with the time left on a terminal, and a plain line now and then elsewhere."""
    if not show:
        yield lambda done, note: None
    elif sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        with bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[note]}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=4,
        ) as bar:
            task = bar.add_task(label, total=total, completed=start, note="")
            yield lambda done, note: bar.update(task, completed=done, note=note)
    else:
        began = logged = time.monotonic()

        def log(done: int, note: str) -> None:
            nonlocal logged
            now = time.monotonic()
            if done > start and (done == total or now - logged >= _LOG_EVERY_S):
                logged = now
                left = timedelta(seconds=round((now - began) / (done - start) * (total - done)))
                say(f"{label} {done}/{total}, {left} left  {note}".rstrip())

        yield log


def describe_os_error(error: OSError) -> tuple[str, int]:
    """A message and an exit status: 2 where the user named a path that cannot work, else 1."""
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    message = f"{error.filename}: {cause}" if error.filename else cause
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{message}; free some space and run the command again", 1
    if error.errno == errno.EROFS:
        return f"{message}; choose a place that can be written to", 2
    if error.errno in (errno.EACCES, errno.EPERM):
        return f"{message}; change its permissions or choose another place", 2
    if error.errno in _BAD_PATH:
        return f"{message}; check the path", 2
    return message, 1
