"""What a dataset's annotations say of its episodes, as a few arrays, since there can be millions."""

import json
import math
import re
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.terminal import say

from ...episode import Crop
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.indexes import Arrays, cached_index
from ..common.folders import split_named
from .table_row import ColumnAliases, TableRow
from .tables import read_rows

_VERSION = 5
_ROW = np.dtype(
    [
        *((name, np.int32) for name in ("video", "caption", "name", "recording", "split", "frames")),
        ("start", np.float64),
        ("end", np.float64),
        ("fps", np.float64),
        *((name, np.bool_) for name in ("timed", "caption_is_file", "is_lost")),
        ("crop", np.int32, 4),
        *((name, np.int32) for name in ("row", "item")),
    ]
)
_BLOCK_ROWS = 1 << 16
_SLOW_BYTES = 20 << 20


def split_in(name: str) -> str:
    """The split that a file or folder is named after, or ""."""
    return next(filter(None, map(split_named, re.findall("[a-z]+", name.lower()))), "")


def first_of_each(values: NDArray[Any], groups: NDArray[Any]) -> NDArray[Any]:
    """For each row, the value that the first row of its group has."""
    _, firsts, owners = np.unique(groups, return_index=True, return_inverse=True)
    return values[firsts][owners]


@dataclass(frozen=True)
class PackedStrings:
    """Strings, end to end in one buffer."""

    data: NDArray[np.uint8]
    bounds: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        data, bounds = bytearray(), array("q", [0])
        for text in texts:
            data += text.encode(errors="surrogatepass")
            bounds.append(len(data))
        return cls(np.frombuffer(data, np.uint8), np.frombuffer(bounds, np.int64))

    @classmethod
    def within(cls, arrays: Arrays, name: str) -> Self:
        return cls(arrays[f"{name}_data"], arrays[f"{name}_bounds"])

    def arrays(self, name: str) -> Arrays:
        return {f"{name}_data": self.data, f"{name}_bounds": self.bounds}

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> str:
        return self.data[self.bounds[index] : self.bounds[index + 1]].tobytes().decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return self.at(np.arange(len(self)))

    def at(self, indices: NDArray[Any]) -> Iterator[str]:
        """Many of them, more quickly than one by one."""
        data = self.data.data
        for start, stop in zip(self.bounds[indices].tolist(), self.bounds[indices + 1].tolist(), strict=True):
            yield str(data[start:stop], "utf-8", "surrogatepass")


@dataclass(frozen=True)
class VideoListing:
    """The episodes of a video dataset: for each its video, caption, span and split."""

    rows: NDArray[Any]
    """One record for each episode. Its text fields are positions in the `PackedStrings` below."""
    videos: PackedStrings
    """The videos' paths from the dataset's folder."""
    captions: PackedStrings
    names: PackedStrings
    splits: PackedStrings
    takes: PackedStrings
    """The name of each recording, or "" where it is just one video."""
    notes: PackedStrings
    faults: PackedStrings
    """Why recordings that ought to be listed are not."""
    tables: PackedStrings
    """As JSON, the path and the columns of each table. An episode's `row` counts through all of them."""
    further: NDArray[Any] = field(default_factory=lambda: np.empty(0, _ROW))
    """The records that only give an episode another wording."""
    owners: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """The episode of each of those, rising."""

    def where(self, kept: NDArray[np.bool_], *notes: str) -> Self:
        """The listing with only the `kept` rows, and with further notes."""
        return replace(self, rows=self.rows[kept], notes=PackedStrings.of((*self.notes, *notes)))

    def downloaded(self, present: Collection[str]) -> Self:
        """The listing without the absent videos, if under half are `present`.

        So few are taken for a chosen part of a published set, and not for the whole with files missing.
        """
        here, wanted = np.array([video in present for video in self.videos], bool), len(self.videos)
        if not 0 < (count := int(here.sum())) < wanted / 2:
            return self
        return self.where(
            here[self.rows["video"]],
            f"{count} of the {wanted} annotated videos are here; the episodes of the others are left out",
        )


class ListingBuilder:
    """Collects the rows of a `VideoListing`."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.faults: list[str] = []
        self.may_pass = False
        """Whether one of the faults, such as a lack of permission, may be gone the next time."""
        self._texts: dict[str, dict[str, int]] = {n: {} for n in ("videos", "captions", "names", "splits")}
        self._recordings: dict[str, int] = {}
        self._takes: set[str] = set()
        self._blocks: list[NDArray[Any]] = []
        self._rows: list[tuple[Any, ...]] = []
        self._tables: list[str] = []
        self._row, self._rows_read = -1, 0

    def read(self, table: Path, columns: ColumnAliases) -> Iterator[TableRow]:
        """The rows of a table. Episodes that are added meanwhile can be filtered by their row's cells."""
        self._tables.append(json.dumps([str(table), columns]))
        for row in read_rows(table, columns):
            self._row, self._rows_read = self._rows_read, self._rows_read + 1
            yield row
        self._row = -1

    def add(
        self,
        video: str,
        caption: str = "",
        *,
        caption_is_file: bool = False,
        is_lost: bool = False,
        start: float | None = None,
        end: float | None = None,
        timed: bool = False,
        fps: float | None = None,
        frames: int | None = None,
        crop: Crop | None = None,
        name: str = "",
        recording: str = "",
        split: str = "",
        item: int = -1,
    ) -> None:
        """Add an episode.

        `start` and `end` are frames, or seconds if `timed`; the end is excluded. `frames` is what the
        annotations say that the file holds. A `crop` of no height or width runs to the picture's edge.
        `item` is the episode's place in a row whose cells list several. One that `is_lost` only keeps the
        later ones at their numbers, and its `caption` says why it cannot be read.
        """
        videos, captions, names, splits = self._texts.values()
        if split:
            split = unicodedata.normalize("NFKC", split)
            split = split_named(split) or split
        if recording:
            self._takes.add(recording)
        self._rows.append(
            (
                videos.setdefault(video, len(videos)),
                captions.setdefault(caption, len(captions)),
                names.setdefault(name, len(names)),
                self._recordings.setdefault(recording or video, len(self._recordings)),
                splits.setdefault(split, len(splits)),
                frames or 0,
                start or 0,
                math.inf if end is None else end,
                fps or math.nan,
                timed,
                caption_is_file,
                is_lost,
                crop or (0, 0, 0, 0),
                self._row,
                item,
            )
        )
        if len(self._rows) == _BLOCK_ROWS:
            self._blocks.append(np.array(self._rows, _ROW))
            self._rows.clear()

    def arrays(self) -> Arrays:
        arrays: Arrays = {"rows": np.concatenate([*self._blocks, np.array(self._rows, _ROW)])}
        takes = (name if name in self._takes else "" for name in self._recordings)
        others = {"takes": takes, "notes": self.notes, "faults": self.faults, "tables": self._tables}
        for name, strings in (*self._texts.items(), *others.items()):
            arrays |= PackedStrings.of(strings).arrays(name)
        return arrays

    def listing(self) -> VideoListing:
        return _unpack(self.arrays())


def cached_listing(
    kind: str,
    source: Path,
    files: Collection[Path],
    settings: Iterable[str],
    fill: Callable[[ListingBuilder], None],
) -> VideoListing:
    """What `fill` lists, parsed again only when the annotation `files` or the `settings` change."""

    def build() -> Arrays:
        if sum(file.stat().st_size for file in files if file.exists()) > _SLOW_BYTES:
            say(f"reading the annotations of {source}, which is needed only once")
        fill(builder := ListingBuilder())
        return builder.arrays() | {"may_pass": np.array(builder.may_pass)}

    keys = [*map(fingerprint_or_absent, files), *settings]
    return _unpack(cached_index(f"{kind}-{_VERSION}", source, keys, build, lambda made: not made["may_pass"]))


def _unpack(arrays: Arrays) -> VideoListing:
    names = ("videos", "captions", "names", "splits", "takes", "notes", "faults", "tables")
    texts: list[Any] = [PackedStrings.within(arrays, name) for name in names]
    return VideoListing(arrays["rows"], *texts)
