"""Views that apply facts: pictures as RGB and the right way up, and steps at the rate that a user states."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_128_hexdigest

from ..episode import Crop, Dataset, Episode, Size, VideoSpan
from ..meaning import unstated
from .forwarding import View, ViewEpisode

_ROWS, _COLUMNS, _CHANNELS = 1, 2, 3
_TURNED_AXES = {"upside_down": (_ROWS,), "rotated": (_ROWS, _COLUMNS)}
"""A mirrored picture stays so, since the policies that others trained on such data expect it."""


def corrected(dataset: Dataset) -> Dataset:
    """A reader's dataset with its `channels` and `way_up` applied; itself, if they ask for nothing."""
    axes = {}
    is_known = all(dataset.fact("channels", camera).value for camera in dataset.cameras)
    for camera in (*dataset.cameras, *dataset.depth_cameras):
        turned = _TURNED_AXES.get(dataset.fact("way_up", camera).value, ())
        is_bgr = camera in dataset.cameras and dataset.fact("channels", camera).value == "bgr"
        if turned or is_bgr:
            axes[camera] = (*turned, _CHANNELS) if is_bgr else turned
    return CorrectedDataset(dataset, axes) if axes or not is_known else dataset


class CorrectedDataset(View):
    """`axes` holds, for some cameras, the axes of [N, H, W, 3] that are reversed."""

    def __init__(self, source: Dataset, axes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(source)
        self.axes = axes

    def __getattr__(self, name: str) -> Any:
        """It stands in for a reader's dataset, so it has the format's own attributes, as RLDS's `name`."""
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def _episode(self, index: int) -> Episode:
        return CorrectedEpisode(self, index, self.source._episode(index))


class CorrectedEpisode(ViewEpisode):
    dataset: CorrectedDataset

    def digest(self, name: str, indices: ArrayLike | None = None) -> str:
        digest, axes = super().digest(name, indices), self.dataset.axes.get(name)
        return xxh3_128_hexdigest(f"{digest}{axes}".encode()) if axes else digest

    def fingerprint(self, camera: str) -> str | None:
        fingerprint, axes = self.source.fingerprint(camera), self.dataset.axes.get(camera)
        return f"{fingerprint} reversed {axes}" if fingerprint and axes else fingerprint

    def video(self, camera: str) -> VideoSpan | None:
        is_stored_right = camera not in self.dataset.axes and self.dataset.fact("channels", camera).value
        return self.source.video(camera) if is_stored_right else None

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        if self.dataset.fact("channels", camera).value is None:
            cause = f"{camera} was published as BGR, and nothing says whether this copy has corrected that"
            raise unstated(self.dataset.path, cause, "channels", {camera: "bgr"})
        axes = self.dataset.axes.get(camera, ())
        if crop and _ROWS in axes:
            (top, left, height, width), (rows, columns) = crop, self._frame_size(camera)
            if min(top, left, rows - top - height, columns - left - width) >= 0:  # The source refuses others.
                crop = (
                    rows - top - height,
                    columns - left - width if _COLUMNS in axes else left,
                    height,
                    width,
                )
        return _reversed(self.source._frames(camera, steps, size, crop), axes)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        axes = tuple(axis for axis in self.dataset.axes.get(camera, ()) if axis != _CHANNELS)
        return _reversed(self.source._depth(camera, steps), axes)


class RetimedDataset(View):
    """Every step is kept, and `fps` is their true rate."""

    def __init__(self, source: Dataset, fps: float) -> None:
        super().__init__(source)
        self.know("fps", fps, origin="user")

    def rates(self) -> NDArray[np.float64]:
        return Dataset.rates(self)

    def _episode(self, index: int) -> Episode:
        return RetimedEpisode(self, index, self.source._episode(index))


class RetimedEpisode(ViewEpisode):
    @property
    def fps(self) -> float | None:
        return self.dataset.fps

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        times, stored = self.source.timestamps_s, self.source.fps
        return times * (stored / self.fps) if times is not None and stored and self.fps else times


def _reversed(pictures: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    if _CHANNELS not in axes:
        return np.ascontiguousarray(np.flip(pictures, axes))
    # Copying a channel at a time is several times as fast as copying pixels backwards.
    return np.stack([np.flip(pictures[..., channel], axes[:-1]) for channel in (2, 1, 0)], axis=_CHANNELS)
