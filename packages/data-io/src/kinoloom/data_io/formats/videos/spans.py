"""The base of all video datasets: an episode is a caption and a span of frames, in one file per camera."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from ...episode import Episode
from ...errors import DatasetError
from ...storage import listdir, map_concurrently
from ...storage.fingerprints import fingerprint_or_absent
from .annotations import read_annotations
from .episode import ListedVideos, SpanEpisode
from .listing import VideoListing
from .pictures import PictureEpisode
from .probing import probe_spans
from .walking import folder_of, is_picture

_SAME_RATE = 1.005
_BESIDE = (".txt", ".TXT")


class SpanDataset(ListedVideos):
    """The episodes of a `VideoListing`."""

    needs_files = has_fixed_tasks = True
    cameras: tuple[str, ...] = ("video",)
    takes: Mapping[int, str] = MappingProxyType({})
    """For each video that is a scene of a longer take, the name of that take."""

    def __init__(
        self, format: str, path: Path, listing: VideoListing, spans: NDArray[Any] | None = None
    ) -> None:
        if not len(listing.rows):
            reasons = "".join(f" ({note})" for note in (*listing.notes, *islice(listing.faults, 1)))
            raise DatasetError(f"{path} lists no episode{reasons}; give the path of a dataset that has some")
        self.format, self.path, self.root, self.listing = format, path, folder_of(path), listing
        self.spans = probe_spans(path, listing) if spans is None else spans
        self.lengths = self.spans["length"].copy()
        self.recordings = np.unique(listing.rows["recording"], return_inverse=True)[1].astype(np.int64)
        parts = {name: np.flatnonzero(listing.rows["split"] == n) for n, name in enumerate(listing.splits)}
        self.splits = {name: episodes for name, episodes in parts.items() if name and len(episodes)}
        self.notes, self.has_wordings = tuple(listing.notes), len(listing.further) > 0
        if len(listing.faults):
            self.notes += (f"recordings left out: {len(listing.faults)}, the first as {listing.faults[0]}",)
        if len(rates := self.spans["fps"][~np.isnan(self.spans["fps"])]):
            if rates.max() <= rates.min() * _SAME_RATE:
                self.fps = float(np.quantile(rates, 0.5, method="lower"))
            else:
                self.notes += (f"the episodes have rates from {rates.min():.4g} to {rates.max():.4g} fps",)
        if len(unread := np.unique(listing.rows["video"][self.spans["unread"]])):
            first = listing.videos[unread[0]]
            self.notes += (f"missing or unreadable videos: {len(unread)}, starting with {first}",)

    def _episode(self, index: int) -> Episode:
        return (PictureEpisode if is_picture(self.file(index, self.cameras[0])) else SpanEpisode)(self, index)

    def rates(self) -> NDArray[np.float64]:
        return np.where(np.isnan(self.spans["fps"]), self.fps or np.nan, self.spans["fps"])

    def annotations(self, wanted: Collection[str]) -> dict[str, list[str] | None]:
        return read_annotations(self.path, self.listing, wanted)

    def cut_from(self, index: int) -> str | Path | None:
        row = self.listing.rows[index]
        if take := self.listing.takes[row["recording"]] or self.takes.get(int(row["video"])):
            return take
        is_whole = row["start"] == 0 and np.isinf(row["end"]) and not row["crop"].any()
        return None if is_whole else self.root / self.file(index, self.cameras[0])

    def fingerprints(self) -> Iterable[str] | None:
        listing = self.listing
        described = (listing.rows, self.spans, listing.names.data, listing.takes.data)
        unprobed = np.unique(listing.rows["video"][self.spans["files"] == 0])
        videos = (f"{self.root}/{listing.videos[video]}" for video in unprobed)
        return [
            *(xxh3_128_hexdigest(each.tobytes()) for each in described),
            *map_concurrently(fingerprint_or_absent, videos, self.root),
        ]

    def caption_fingerprints(self) -> Iterable[str]:
        listing = self.listing
        rows = np.concatenate([listing.rows, listing.further])
        files = set(listing.captions.at(rows["caption"][rows["caption_is_file"]]))
        bare = rows["video"][np.diff(listing.captions.bounds)[rows["caption"]] == 0]
        for folder in {video[: video.rfind("/") + 1] for video in listing.videos.at(bare)}:
            with suppress(FileNotFoundError):
                files.update(folder + name for name in listdir(self.root / folder) if name[-4:] in _BESIDE)
        places = map(f"{self.root}/".__add__, sorted(files))
        return [
            *(
                xxh3_128_hexdigest(each.tobytes())
                for each in (rows, listing.captions.data, listing.captions.bounds)
            ),
            *map_concurrently(fingerprint_or_absent, places, self.root),
        ]

    def problems(self) -> Iterator[str]:
        yield from self.listing.faults
        assert self.recordings is not None
        training = self.recordings[self.splits.get("train", [])]
        for name, episodes in self.splits.items():
            if name != "train" and len(shared := episodes[np.isin(self.recordings[episodes], training)]):
                yield (
                    f"{self.path}: {len(shared)} of the episodes in split {name} share a recording with "
                    f"split train, starting with {self[shared[0]].name}; put each video in one split"
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)  # The arrays are large and never change.
