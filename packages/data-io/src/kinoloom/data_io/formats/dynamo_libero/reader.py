from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...episode import Crop, Size, VideoSpan
from ...errors import DatasetError
from ...storage.fingerprints import file_fingerprint
from ..common.facts import Facts, FactsDataset, FactsEpisode
from .demo import CAMERAS, COLUMNS, STATE_COLUMNS, frame_size, picture_file, read_column, read_frames


class LiberoDataset(FactsDataset):
    format = "libero"
    fps = 20.0
    """The rate of LIBERO's controller. The files do not record it."""
    _state_names = tuple(name for name in STATE_COLUMNS if name.startswith("robot0_"))
    _action_names = ("actions",)

    def __init__(self, path: Path, folders: list[Path], unlisted: Sequence[str] = ()) -> None:
        self.path, self.folders, self.unlisted = path, folders, unlisted

    def _places(self) -> Sequence[Path]:
        return self.folders

    def _parts(self, place: Path) -> Sequence[Path]:
        return [place, *sorted(place.glob("*.npy"))]

    def _facts(self, index: int) -> Facts:
        folder = self.folders[index]
        length = len(read_column(folder, COLUMNS[0]))
        shapes = {name: list(read_column(folder, name, length).shape[1:]) for name in COLUMNS}
        return Facts(length, list(CAMERAS), shapes)

    def _episode(self, index: int) -> "LiberoEpisode":
        return LiberoEpisode(self, index)


class LiberoEpisode(FactsEpisode):
    dataset: LiberoDataset

    @property
    def _folder(self) -> Path:
        return self.dataset.folders[self.index]

    @property
    def name(self) -> str:
        return f"{self._folder.parent.name}/{self._folder.name}"

    @property
    def task(self) -> str:
        return self._folder.parent.name.removesuffix("_demo").replace("_", " ")

    def fingerprint(self, camera: str) -> str | None:
        with suppress(DatasetError, OSError):
            return None if self._fault else file_fingerprint(picture_file(self._folder, camera))
        return None

    def video(self, camera: str) -> VideoSpan | None:
        self.frame_size(camera)
        path = picture_file(self._folder, camera)
        return VideoSpan(path, 0) if path.suffix == ".mp4" else None

    def _column(self, name: str) -> NDArray[Any]:
        return read_column(self._folder, name, len(self))

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        return read_frames(picture_file(self._folder, camera), len(self), steps, size, crop)

    def _frame_size(self, camera: str) -> Size:
        return frame_size(picture_file(self._folder, camera), len(self))
