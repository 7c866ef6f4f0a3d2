"""Fetches a dataset by its name in the catalogue, its Hub repository or its URL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say

from ..catalogue import Entry, lookup
from ..errors import DatasetError, StorageError
from ..storage.retries import AccessDenied, RequestRefused
from ..storage.store import ListedFile, ObjectStore
from .remotes import HubRepository, other_store_for, store_for
from .subsets import first_episodes
from .transfer import format_size, require_inside, transfer_to

_METADATA = ("meta/*", "task_info/*", "*dataset_info.json", "*features.json", "*aggregated-annotations*")
"""What the formats need in order to open, whichever of their other files are chosen."""


@dataclass(frozen=True)
class DownloadSource:
    """Where a dataset comes from, with its entry if the catalogue named it."""

    url: str
    entry: Entry | None

    @classmethod
    def named(cls, name: str) -> "DownloadSource":
        if "/" in name:
            return cls(name.rstrip("/"), None)
        entry = lookup(name)
        if entry.source is None:
            raise DatasetError(
                f"{entry.title or entry.name} cannot be downloaded from here.\n{terms_of(entry)}"
            )
        return cls(entry.source, entry)


def terms_of(entry: Entry) -> str:
    """The terms of a dataset's use, and how to obtain it, as text for the user."""
    terms = f"Terms: {entry.terms or 'set by the publisher'}"
    if entry.homepage:
        terms += f". See {entry.homepage}"
    return f"{terms}\n{entry.obtain}" if entry.obtain else terms


def list_files(source: DownloadSource, include: Sequence[str]) -> list[ListedFile]:
    """The files that `download` would fetch."""
    with _explained(source):
        return _listed(source, include)[1]


def download(
    source: DownloadSource,
    folder: Path,
    *,
    episodes: int | None = None,
    include: Sequence[str] = (),
    workers: int = 8,
) -> None:
    """Fetch a dataset, or its first `episodes`, or the files that match `include`, into `folder`."""
    with _explained(source):
        (store, files), finish = _listed(source, include), None
        with transfer_to(folder, store, workers) as transfer:
            if episodes is not None:
                files, finish = first_episodes(files, episodes, transfer)
            say(f"{len(files)} files, {format_size(sum(file.size for file in files))}, from {source.url}")
            transfer.fetch(files, folder, show=True)
            if finish:
                finish()


@contextmanager
def _explained(source: DownloadSource) -> Iterator[None]:
    """Reword storage's errors for a download, which resumes."""
    try:
        yield
    except RequestRefused as error:
        if isinstance(error, AccessDenied) and isinstance(store_for(source.url), HubRepository):
            raise DatasetError(
                f"{source.url} is private, gated or not there; check the name, accept the terms on its "
                "page, and log in with `hf auth login`"
            ) from None
        raise DatasetError(str(error)) from None
    except StorageError as error:
        raise StorageError(f"{error} to resume") from None


def _walk(url: str) -> tuple[ObjectStore, list[ListedFile]]:
    """The store that is let in, and all its files."""
    try:
        return (store := store_for(url)), list(store.walk())
    except AccessDenied:
        if other := other_store_for(url):
            with suppress(AccessDenied):
                return other, list(other.walk())
        raise


def _listed(source: DownloadSource, include: Sequence[str]) -> tuple[ObjectStore, list[ListedFile]]:
    say(f"listing {source.url}")
    skip = source.entry.skip if source.entry else ()
    store, listed = _walk(source.url)
    if not listed:
        raise DatasetError(f"{source.url} holds no files, or does not exist; check the address")
    patterns = [each for pattern in include for each in (pattern, f"{pattern.rstrip('/')}/*")] or ["*"]
    if not any(_matches(file, patterns) for file in listed):
        raise UsageError(f"--include matches none of the {len(listed)} files, such as {listed[-1].name}")
    patterns += _METADATA
    files = [file for file in listed if _matches(file, patterns) and not _matches(file, skip)]
    require_inside(files, source.url)
    return store, files


def _matches(file: ListedFile, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(file.name, pattern) for pattern in patterns)
