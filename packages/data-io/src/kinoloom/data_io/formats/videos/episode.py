"""An episode of a video dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Dataset, Episode, Size, VideoSpan
from ...errors import DatasetError
from ...storage import open_video
from ..common.files import part_fingerprint
from .captions import beside, read_caption
from .listing import VideoListing

_NEAR_RATE = 0.05


class ListedVideos(Dataset):
    """What a `SpanEpisode` needs of its dataset."""

    root: Path
    listing: VideoListing
    spans: NDArray[Any]

    def file(self, index: int, camera: str) -> str:
        """The video of one camera, as a path from `root`."""
        return self.listing.videos[self.listing.rows["video"][index]]


class SpanEpisode(Episode):
    """A span of a video. Without a caption in the listing, its task is the text file beside the video."""

    dataset: ListedVideos

    def __init__(self, dataset: ListedVideos, index: int) -> None:
        super().__init__(dataset, index)
        self._row, self._first = dataset.listing.rows[index], int(dataset.spans["first"][index])

    @property
    def name(self) -> str:
        listing = self.dataset.listing
        return listing.names[self._row["name"]] or listing.videos[self._row["video"]]

    @property
    def task(self) -> str:
        return self._caption(self._row) or self._further()[0]

    @property
    def wordings(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self._caption(self._row), *self._further()]))) or [""]

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        """The frames' own times, from 0. A rate that the annotations give speeds them up or slows them."""
        with self._video(self.dataset.cameras[0]) as video:
            times_s, rate = video.seconds(range(self._first, self._first + len(self))), video.fps
        stated = self.fps or rate
        # An uneven video is often listed at its camera's rate, which is above its mean.
        is_nominal = len(self) > 1 and abs(np.diff(times_s).min() * stated - 1) < _NEAR_RATE
        speed = 1 if is_nominal and abs(stated / rate - 1) > _NEAR_RATE else stated / rate
        return np.asarray((times_s - times_s[0]) / speed)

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

    def _caption(self, row: Any) -> str:
        caption = self.dataset.listing.captions[row["caption"]]
        if caption and not row["caption_is_file"]:
            return caption
        try:
            path = self.dataset.root / caption if caption else beside(self._path(self.dataset.cameras[0]))
            return read_caption(path) if path else ""
        except OSError as error:
            raise DatasetError(f"{error.filename} cannot be read ({error.strerror}); check it") from None

    def _further(self) -> list[str]:
        """The captions of the episode's other rows, or only "" if they have none."""
        listing = self.dataset.listing
        first, stop = listing.owners.searchsorted([self.index, self.index + 1])
        return list(filter(None, map(self._caption, listing.further[first:stop]))) or [""]

    def _column(self, name: str) -> NDArray[Any]:
        raise NotImplementedError

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        with self._video(camera) as video:
            if self._row["crop"].any():
                top, left, height, width = self._window((video.height, video.width), camera)
                crop = crop or (0, 0, height, width)
                if min(crop) < 0 or crop[0] + crop[2] > height or crop[1] + crop[3] > width:
                    raise ValueError(f"the crop {crop} leaves the pictures")
                crop = (top + crop[0], left + crop[1], crop[2], crop[3])
            return video.frames(steps + self._first, size, crop=crop)

    def _frame_size(self, camera: str) -> Size:
        with self._video(camera) as video:
            return self._window((video.height, video.width), camera)[2:]

    def _window(self, whole: Size, camera: str) -> Crop:
        top, left, height, width = self._row["crop"].tolist()
        height, width = height or whole[0] - top, width or whole[1] - left
        if not (0 < height <= whole[0] - top and 0 < width <= whole[1] - left):
            raise DatasetError(
                f"the crop of episode {self.index} leaves {self._path(camera)}, which is {whole[1]} wide "
                f"and {whole[0]} high; correct it in {self.dataset.path}"
            )
        return top, left, height, width

    def _require_length(self) -> None:
        """Refuse an episode whose length only its video could have told, even if that opens by now."""
        if self.dataset.spans["unread"][self.index] and (self._row["timed"] or np.isinf(self._row["end"])):
            video = self.dataset.root / self.dataset.listing.videos[self._row["video"]]
            raise DatasetError(
                f"the length of episode {self.index} is not known, as {video} could not be read when the "
                "dataset was opened; restore it, and open the dataset again"
            )

    def _path(self, camera: str) -> Path:
        return self.dataset.root / self.dataset.file(self.index, camera)

    @contextmanager
    def _video(self, camera: str) -> Iterator[fastdecode.VideoReader]:
        path = self._path(camera)
        try:
            if not path.is_file():
                raise DatasetError(f"{path}, the video of episode {self.index}, is missing; download it")
            video = open_video(path)
            self._require_length()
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
