"""The folder of a preview. It may hold other files too, and only an earlier preview's are replaced."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_output, remove, require_writable, write_text

FILES = "preview-files"
_INDEX, _VERSION = "samples.json", 1


class PreviewFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.page, self.shares = path, path / "index.html", path / "shares.json"
        if path.exists() and not path.is_dir():
            raise UsageError(f"--out {path} is a file; name a folder")
        require_writable(path)
        for each in () if (path / FILES / _INDEX).is_file() else (self.page, self.shares, path / FILES):
            if each.exists():
                raise UsageError(
                    f"{each} exists, and is not from a preview; choose another folder with --out"
                )

    def require_outside(self, datasets: Iterable[Path]) -> None:
        for dataset in datasets:
            if self.path.resolve().is_relative_to(dataset.resolve()):
                raise UsageError(
                    f"--out {self.path} lies within {dataset}, where its videos could be taken for episodes; "
                    "choose a folder outside it"
                )

    @contextmanager
    def new_files(self) -> Iterator[Path]:
        """An empty folder, which on success takes the place of the page's files."""
        is_new = not self.path.exists()
        try:
            with atomic_output(self.path / FILES) as partial:
                partial.mkdir()
                yield partial
                for each in (self.page, self.shares, self.path / FILES):
                    remove(each)
        except BaseException:
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()
            raise


def write_index(files: Path, samples: Iterable[Mapping[str, Any]]) -> None:
    write_text(files / _INDEX, f'{{"version": {_VERSION}, "samples": {_listed(samples)}}}\n')


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, _listed(rows) + "\n")


def _listed(rows: Iterable[Mapping[str, Any]]) -> str:
    return "[" + ",".join(f"\n {json.dumps(row)}" for row in rows) + "\n]"
