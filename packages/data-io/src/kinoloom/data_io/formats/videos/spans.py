"""The base of all video datasets: an episode is a caption and a span of frames, in one file per camera."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Dataset, Episode, Size, VideoSpan
from ...errors import DatasetError
from ...storage import open_video
from ...storage.reading import read_text
from ..common.files import part_fingerprint
from .listing import VideoListing
from .probing import probe_spans
from .walking import folder_of

_SAME_RATE = 1.005


class SpanDataset(Dataset):
    """The episodes of a `VideoListing`."""

    needs_files = has_fixed_tasks = True
    cameras: tuple[str, ...] = ("video",)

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
        self.notes = tuple(listing.notes)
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
        return SpanEpisode(self, index)

    def rates(self) -> NDArray[np.float64]:
        return np.where(np.isnan(self.spans["fps"]), self.fps or np.nan, self.spans["fps"])

    def distinct(self, episodes: NDArray[np.int64]) -> NDArray[np.int64]:
        rows, spans = self.listing.rows[episodes], self.spans[episodes]
        footage = np.column_stack([rows["video"], rows["crop"], spans["first"], spans["length"]])
        return episodes[np.sort(np.unique(footage, axis=0, return_index=True)[1])]

    def file(self, index: int, camera: str) -> str:
        """The video of one camera, as a path from `root`."""
        return self.listing.videos[self.listing.rows["video"][index]]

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


class SpanEpisode(Episode):
    """A span of a video. Without a caption in the listing, its task is the text file beside the video."""

    dataset: SpanDataset

    def __init__(self, dataset: SpanDataset, index: int) -> None:
        super().__init__(dataset, index)
        self._row, self._first = dataset.listing.rows[index], int(dataset.spans["first"][index])

    @property
    def name(self) -> str:
        listing = self.dataset.listing
        return listing.names[self._row["name"]] or listing.videos[self._row["video"]]

    @property
    def task(self) -> str:
        if caption := self.dataset.listing.captions[self._row["caption"]]:
            return caption
        video = self._path(self.dataset.cameras[0])
        for beside in (
            video.with_suffix(".txt"),
            video.with_suffix(".TXT"),
            video.with_name(f"{video.name}.txt"),
        ):
            try:
                if beside.is_file():
                    return " ".join(read_text(beside).split())
            except OSError as error:
                raise DatasetError(f"{beside} cannot be read ({error.strerror or error}); check it") from None
        return ""

    @property
    def fps(self) -> float | None:
        rate = float(self.dataset.spans["fps"][self.index])
        return self.dataset.fps if np.isnan(rate) else rate

    def video(self, camera: str) -> VideoSpan | None:
        self.frame_size(camera)
        return None if self._row["crop"].any() else VideoSpan(self._path(camera), self._first)

    def fingerprint(self, camera: str) -> str | None:
        return part_fingerprint(self._path(camera), f"{self._first}:{len(self)}:{self._row['crop'].tolist()}")

    def problems(self) -> Iterator[str]:
        declared = int(self._row["frames"])
        is_whole_video = self._row["start"] == 0 and np.isinf(self._row["end"])
        if declared and is_whole_video and declared != len(self):
            yield (
                f"{self._path(self.dataset.cameras[0])} has {len(self)} frames, but {self.dataset.path} says "
                f"{declared}; correct that, or restore the video"
            )

    def _column(self, name: str) -> NDArray[Any]:
        raise NotImplementedError

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        with self._video(camera) as video:
            if self._row["crop"].any():
                top, left, height, width = self._window(video, camera)
                crop = crop or (0, 0, height, width)
                if min(crop) < 0 or crop[0] + crop[2] > height or crop[1] + crop[3] > width:
                    raise ValueError(f"the crop {crop} leaves the pictures")
                crop = (top + crop[0], left + crop[1], crop[2], crop[3])
            return video.frames(steps + self._first, size, crop=crop)

    def _frame_size(self, camera: str) -> Size:
        with self._video(camera) as video:
            return self._window(video, camera)[2:]

    def _window(self, video: fastdecode.VideoReader, camera: str) -> Crop:
        top, left, height, width = self._row["crop"].tolist()
        height, width = height or video.height - top, width or video.width - left
        if not (0 < height <= video.height - top and 0 < width <= video.width - left):
            raise DatasetError(
                f"the crop of episode {self.index} leaves {self._path(camera)}, which is {video.width} wide "
                f"and {video.height} high; correct it in {self.dataset.path}"
            )
        return top, left, height, width

    def _path(self, camera: str) -> Path:
        return self.dataset.root / self.dataset.file(self.index, camera)

    @contextmanager
    def _video(self, camera: str) -> Iterator[fastdecode.VideoReader]:
        path = self._path(camera)
        try:
            if not path.is_file():
                raise DatasetError(f"{path}, the video of episode {self.index}, is missing; download it")
            video = open_video(path)
            if len(video) < self._first + len(self):
                raise DatasetError(
                    f"{path} has {len(video)} frames, but episode {self.index} runs from frame "
                    f"{self._first} to {self._first + len(self)}; correct that, or download the video again"
                )
            yield video
        except OSError as error:
            raise DatasetError(f"{path} cannot be read ({error.strerror or error}); check it") from None
        except fastdecode.DecodeError as error:
            raise DatasetError(f"episode {self.index}: {error}") from error
