"""The folder of a table's videos: what each was made from, which are still missing, and their pages."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import locked, remove, require_writable, write_text

from ..errors import require_version
from ..report.page import render
from .table import Row

_INDEX, _VERSION = "sampled.json", 1
_VIDEO = re.compile(r"[0-9]{5}\.mp4")
_PER_PAGE = 200
"""A browser plays only so many videos in one page."""
_LOCK_WAIT_S = 3.0
_REMEDY = "choose another folder with --out, or replace what differs with --overwrite"


class VideoFolder:
    """`sampled.json` is written before any video, and a video takes its name only once it is whole."""

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self.path, self._rows = path, rows

    def video(self, number: int) -> Path:
        return self.path / f"{number:05d}.mp4"

    def page(self, number: int = 0) -> Path:
        return self.path / (f"page-{number + 1}.html" if number else "index.html")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other commands out, and clear away what a killed one was writing."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"--out {self.path} is a file; with --prompts, name a folder")
        require_writable(self.path)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".prompts.lock", wait_s=_LOCK_WAIT_S))
            except TimeoutError:
                raise UsageError(
                    f"another command is writing to {self.path}; stop it, or choose another --out"
                ) from None
            for leftover in self.path.glob(".[0-9][0-9][0-9][0-9][0-9].partial-*.mp4"):
                remove(leftover)
            yield

    def start(self, model: Mapping[str, Any], *, overwrite: bool) -> list[int]:
        """Record what is asked, and return the rows that need a video.

        Videos of other rows or by another `model`, and files that are not ours, are refused or overwritten.
        """
        entries, then = self._entries(), self._read()
        wanted = {each["file"]: each["key"] for each in entries}
        made = {name: key for name, key in then.get("keys", {}).items() if (self.path / name).exists()}
        before = then.get("model", {})
        changes = [
            f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(model.get(key))}"
            for key in {**model, **before}
            if before.get(key) != model.get(key)
        ]
        stale = [name for name, key in made.items() if changes or wanted.get(name) != key]
        ours = () if then else (_INDEX, *(self.page(n).name for n in range(self._pages)))
        foreign = [name for name in (*ours, *wanted) if name not in made and (self.path / name).exists()]
        if foreign and not overwrite:
            raise UsageError(f"{self.path / foreign[0]} exists, and is not from this command; {_REMEDY}")
        if stale and not overwrite:
            cause = changes[0] if changes else f"the row of {stale[0]} has changed or is gone"
            raise UsageError(f"{self.path} holds other videos: {cause}; go back to that, {_REMEDY}")
        spare_pages = range(self._pages, -(-len(then.get("keys", ())) // _PER_PAGE))
        for path in (*(self.path / name for name in (*stale, *foreign)), *map(self.page, spare_pages)):
            path.unlink(missing_ok=True)
        index = {"version": _VERSION, "model": model, "videos": entries}
        write_text(self.path / _INDEX, json.dumps(index, indent=1) + "\n")
        # After a power cut, a file may have its name and nothing in it.
        videos = map(self.video, range(len(self._rows)))
        return [number for number, it in enumerate(videos) if not (it.exists() and it.stat().st_size)]

    def write_pages(self, run: str, step: int | None) -> None:
        """They name every video, so they show those that are made meanwhile when they are loaded again."""
        names = [self.page(number).name for number in range(self._pages)]
        for number in range(self._pages):
            shown = range(len(self._rows))[number * _PER_PAGE :][:_PER_PAGE]
            videos = [(self.video(each).name, self._rows[each]) for each in shown]
            values = {"run": run, "step": step, "count": len(self._rows), "pages": names, "page": number}
            write_text(self.page(number), render("prompts.html", videos=videos, **values))

    @property
    def _pages(self) -> int:
        return -(-len(self._rows) // _PER_PAGE)

    def _entries(self) -> list[dict[str, Any]]:
        """A row's `key` follows what its files hold, so they may move."""
        digest = cache(lambda path: xxh3_128(path.read_bytes()).hexdigest())
        entries = []
        for number, row in enumerate(self._rows):
            cells: dict[str, Any] = {"prompt": row.prompt, "seed": row.seed}
            cells |= {"robot": row.robot} if row.robot else {}
            held = json.dumps(cells | {name: digest(path) for name, path in row.files.items()})
            files = {name: str(path.absolute()) for name, path in row.files.items()}
            key = xxh3_128(held.encode()).hexdigest()
            entries.append({"file": self.video(number).name, **cells, **files, "key": key})
        return entries

    def _read(self) -> dict[str, Any]:
        """The `model` and the videos' `keys` in the index, or nothing if there is none of ours."""
        try:
            index = json.loads((self.path / _INDEX).read_bytes())
            require_version(self.path / _INDEX, index["version"], _VERSION)
            keys = {each["file"]: each["key"] for each in index["videos"] if _VIDEO.fullmatch(each["file"])}
            return {"model": dict(index["model"]), "keys": keys}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
