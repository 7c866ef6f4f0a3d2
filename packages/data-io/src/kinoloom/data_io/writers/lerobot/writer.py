"""Writes LeRobot v3.0 datasets."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kinoloom.runtime.files import atomic_write, is_vacant

from ...errors import DatasetError
from ...media.encoding import Quality, encoding_for
from ...stats.surveying import Kind, kind_of
from ...storage import local_path
from .assembly import Assembly
from .content import EpisodeContent
from .rolling import DATA_FILE_MB, OWN_COLUMNS, VIDEO_FILE_MB, VIDEO_PATH, RollingVideo, prepare_path
from .summary import PixelHistogram


def require_vacant(path: Path, *ours: str) -> None:
    """Refuse a path that holds anything but the entries named `ours`."""
    if not is_vacant(path, *ours):
        raise DatasetError(f"{path} already exists; choose a new or empty folder")


class LeRobotWriter:
    """Writes a LeRobot v3.0 dataset, which appears at `path` only when the `with` block ends well.

    Columns are stored bit for bit, and pictures as H.264. The first episode fixes the features.
    `names` labels the dimensions of columns. `quality` is "auto", which keeps colour at full resolution in
    small pictures, "compact", which never does, or "lossless".
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fps: float,
        *,
        robot: str | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
        quality: Quality = "auto",
        data_file_mb: float = DATA_FILE_MB,
        video_file_mb: float = VIDEO_FILE_MB,
    ) -> None:
        if not 0 < fps < np.inf:
            raise DatasetError(f"{path}: fps must be positive, not {fps}")
        if quality not in get_args(Quality):
            choices = ", ".join(get_args(Quality))
            raise DatasetError(f"{path}: there is no quality {quality!r}; use one of: {choices}")
        self._path = local_path(path).expanduser().resolve()
        self._fps, self._quality = fps, quality
        self._robot, self._names = robot, names or {}
        self._data_file_mb, self._video_file_mb = data_file_mb, video_file_mb
        self._features: dict[str, Kind] = {}
        self._videos: dict[str, RollingVideo] = {}
        self._root: Path | None = None

    def __enter__(self) -> Self:
        self._context = self._writing()
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)

    def add_episode(
        self,
        task: str,
        columns: Mapping[str, ArrayLike],
        videos: Mapping[str, NDArray[np.uint8]] | None = None,
    ) -> None:
        """Append `columns`, each [T, ...] numbers, and `videos`, each [T, H, W, 3] uint8 RGB."""
        if self._root is None:
            raise RuntimeError("use LeRobotWriter in a `with` block")
        arrays = {name: np.array(values) for name, values in columns.items()}  # Copies: they wait their turn.
        videos = videos or {}
        length = self._check(arrays, videos)
        positions = {}
        for camera, frames in videos.items():
            if camera not in self._videos:
                path_of = partial(prepare_path, self._root, VIDEO_PATH, camera=camera)
                size = frames.shape[1:3]
                encoding = encoding_for(self._quality, size)
                self._videos[camera] = RollingVideo(path_of, size, self._fps, encoding, self._video_file_mb)
            positions[camera] = self._videos[camera].encode(frames)
        histograms = {camera: PixelHistogram.of(frames) for camera, frames in videos.items()}
        self._assembly.add(EpisodeContent(length, [(0, task)], arrays, positions, histograms))

    def _check(self, arrays: dict[str, NDArray[Any]], videos: Mapping[str, NDArray[np.uint8]]) -> int:
        where = f"{self._path}: episode {self._assembly.numbering.episodes}"
        for name, values in arrays.items():
            if name in OWN_COLUMNS or name in videos:
                raise DatasetError(f"{where}: the column name {name!r} is taken; leave it out or rename it")
            if values.dtype.kind not in "biuf" or not values.ndim or 0 in values.shape[1:]:
                raise DatasetError(f"{where}: column {name!r} must be an array of numbers, [T, ...]")
        for name, frames in videos.items():
            if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
                raise DatasetError(f"{where}: camera {name!r} must be uint8 [T, H, W, 3]")
        for name in (*arrays, *videos):
            if "/" in name or "\\" in name or not name.strip("."):
                raise DatasetError(f"{where}: {name!r} cannot name a feature; use dots in place of slashes")
        lengths = {name: len(values) for name, values in (*arrays.items(), *videos.items())}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise DatasetError(f"{where}: the features need one length, at least 1, but have {lengths}")
        features = {name: kind_of(values) for name, values in arrays.items()}
        features |= {name: ("video", frames.shape[1:]) for name, frames in videos.items()}
        if self._features and features != self._features:
            raise DatasetError(
                f"{where} has the features {features}; make them those of episode 0, {self._features}"
            )
        self._features = features
        return next(iter(lengths.values()))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        require_vacant(self._path)
        with atomic_write(self._path) as root:
            root.mkdir()
            self._root = root
            self._assembly = Assembly(root, self._fps, self._data_file_mb, self._video_file_mb)
            try:
                yield
                if not self._assembly.numbering.episodes:
                    raise DatasetError(
                        f"{self._path}: a dataset needs at least one episode; call add_episode"
                    )
                for video in self._videos.values():
                    video.close()
                self._assembly.finish(self._robot, self._names)
            finally:
                self._root = None
                for close in (self._assembly.close, *(video.close for video in self._videos.values())):
                    with suppress(
                        Exception
                    ):  # Only a failure leaves any open, and that is the one to report.
                        close()
