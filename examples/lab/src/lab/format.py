"""A folder with `lab.json`, which lists the runs, and for each run a folder of `.npy` files."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io import Crop, Dataset, DatasetError, Episode, Size, fit_frames

LOOKS_LIKE = "a folder with lab.json"


def detect(path: Path) -> bool:
    return (path / "lab.json").is_file()


def read(path: Path) -> Dataset:
    return LabDataset(path)


class LabDataset(Dataset):
    format = "lab"
    cameras = ("front",)
    columns = ("joints", "targets")

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            runs = json.loads((path / "lab.json").read_bytes())
            self.tasks = [str(run["task"]) for run in runs]
            self.lengths = np.array([run["steps"] for run in runs], np.int64)
        except (ValueError, KeyError, TypeError) as error:
            raise DatasetError(f"{path / 'lab.json'} is no list of runs ({error!r}); restore it") from error

    def _episode(self, index: int) -> Episode:
        return LabEpisode(self, index)


class LabEpisode(Episode):
    dataset: LabDataset

    @property
    def task(self) -> str:
        return self.dataset.tasks[self.index]

    def _column(self, name: str) -> NDArray[Any]:
        return np.array(self._mapped(name))

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        return fit_frames(self._mapped(camera)[steps], size, crop)

    def _mapped(self, name: str) -> NDArray[Any]:
        file = self.dataset.path / f"run{self.index}" / f"{name}.npy"
        try:
            local = isinstance(file, Path)  # A file at a URL has Path's methods, but cannot be mapped.
            rows: NDArray[Any] = np.load(file, "r") if local else np.load(io.BytesIO(file.read_bytes()))
        except (OSError, ValueError, EOFError) as error:
            raise DatasetError(f"{file} cannot be read ({error}); copy it again") from error
        if len(rows) != len(self):
            raise DatasetError(f"{file} has {len(rows)} rows, not {len(self)}; correct lab.json")
        return rows
