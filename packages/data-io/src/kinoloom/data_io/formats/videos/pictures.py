"""A still picture among a dataset's videos: an episode of one step."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...episode import Crop, Size
from ...errors import DatasetError
from ...media.pictures import decode_frames, fit_frames
from ...storage.lfs import refuse_lfs_pointer
from .episode import SpanEpisode
from .walking import PICTURE_SUFFIXES


class PictureEpisode(SpanEpisode):
    @property
    def timestamps_s(self) -> None:
        return None

    def video(self, camera: str) -> None:
        return None

    def problems(self) -> Iterator[str]:
        return iter(())

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        return fit_frames(self._picture, size, crop).repeat(len(steps), axis=0)

    def _frame_size(self, camera: str) -> Size:
        return self._picture.shape[1], self._picture.shape[2]

    @cached_property
    def _picture(self) -> NDArray[np.uint8]:
        """[1, H, W, 3], with the crop of its row."""
        camera = self.dataset.cameras[0]
        if not (path := self._path(camera)).is_file():
            raise DatasetError(f"{path}, the picture of episode {self.index}, is missing; download it")
        if path.suffix.lower() not in PICTURE_SUFFIXES:
            raise DatasetError(f"{path} is in a format that cannot be decoded; save it as PNG or JPEG")
        try:
            whole = decode_frames([path.read_bytes()], None, None, str(path))
        except OSError as error:
            raise DatasetError(f"{path} cannot be read ({error.strerror or error}); check it") from None
        except DatasetError:
            refuse_lfs_pointer(path)
            raise
        top, left, height, width = self._window((whole.shape[1], whole.shape[2]), camera)
        return whole[:, top : top + height, left : left + width]
