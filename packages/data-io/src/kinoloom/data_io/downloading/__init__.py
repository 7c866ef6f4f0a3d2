"""Fetches a dataset by its name in the catalogue, its Hub repository or its URL."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kinoloom.runtime.terminal import say

from ..catalogue import Entry, lookup
from ..errors import DatasetError
from .remotes import Remote, RemoteFile, remote_at
from .subsets import first_episodes
from .transfer import require_inside, retrying, size_text, transfer_to

_METADATA = ("meta/*", "task_info/*", "*dataset_info.json", "*features.json", "*aggregated-annotations*")
"""What the formats need in order to open, whichever of their other files are chosen."""


@dataclass(frozen=True)
class Source:
    url: str
    entry: Entry | None

    @classmethod
    def named(cls, name: str) -> "Source":
        if "/" in name:
            return cls(name.rstrip("/"), None)
        entry = lookup(name)
        if entry.source is None:
            raise DatasetError(
                f"{entry.title or entry.name} cannot be downloaded from here.\n{terms_of(entry)}"
            )
        return cls(entry.source, entry)


def terms_of(entry: Entry) -> str:
    terms = f"Terms: {entry.terms or 'set by the publisher'}" + (
        f". See {entry.homepage}" if entry.homepage else ""
    )
    return f"{terms}\n{entry.obtain}" if entry.obtain else terms


def list_files(source: Source, include: Sequence[str]) -> list[RemoteFile]:
    return _listed(source, remote_at(source.url), include)


def download(
    source: Source,
    folder: Path,
    *,
    episodes: int | None = None,
    include: Sequence[str] = (),
    workers: int = 8,
) -> None:
    remote = remote_at(source.url)
    files = _listed(source, remote, include)
    with transfer_to(folder, remote.url, remote, workers) as transfer:
        files, finish = (files, None) if episodes is None else first_episodes(files, episodes, transfer)
        say(f"{len(files)} files, {size_text(sum(file.size for file in files))}, from {source.url}")
        transfer.fetch(files, folder, show=True)
        if finish:
            finish()


def _listed(source: Source, remote: Remote, include: Sequence[str]) -> list[RemoteFile]:
    say(f"listing {source.url}")
    skip = source.entry.skip if source.entry else ()
    if not (listed := retrying(lambda: list(remote.files()))):
        raise DatasetError(f"{source.url} holds no files; check the address")
    patterns = [each for pattern in include for each in (pattern, f"{pattern.rstrip('/')}/*")] or ["*"]
    if not any(_matches(file, patterns) for file in listed):
        raise DatasetError(f"--include matches none of the {len(listed)} files, such as {listed[-1].name}")
    patterns += _METADATA
    files = [file for file in listed if _matches(file, patterns) and not _matches(file, skip)]
    require_inside(files, source.url)
    return files


def _matches(file: RemoteFile, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(file.name, pattern) for pattern in patterns)
