"""What `train init` fits to a dataset for any recipe: the cameras, the shape of the pictures and the rate."""

import math
from functools import cached_property

import numpy as np

from kinoloom.data_io import Dataset, DatasetError, Size
from kinoloom.data_io.stats import survey

from ..config.templates import Template

_ASPECT_WEIGHT = 3
"""How much worse it is to crop a share of the picture than to give up that share of the pixels."""


class Filling:
    """A template that is being fitted to a dataset. A recipe's `Config.fill_function` completes it."""

    def __init__(self, template: Template, dataset: Dataset) -> None:
        self.template, self.dataset, self._usual = template, dataset, survey(dataset)
        self.width = self._usual.width
        self.rate: float | None = self._usual.fps if np.isfinite(dataset.rates()).any() else None
        """The steps in a second, where the dataset states them."""
        episodes = f"{len(dataset):,} episode{'s' * (len(dataset) != 1)}"
        template.heading += [
            f"Filled in from {episodes} in the format {dataset.format}.",
            f"  actions: {self._listed(dataset.action_columns)}",
            f"  state: {self._listed(dataset.state_columns)}",
        ]

    @cached_property
    def cameras(self) -> list[str]:
        """Those that can be read. A dataset with none is refused."""
        dataset, failures = self.dataset, self._usual.failures
        if readable := [camera for camera in dataset.cameras if camera in self._usual.sizes]:
            return readable
        causes = [failures[name] for name in (*dataset.cameras, "") if name in failures]
        fault = f"no camera that can be read ({causes[0]})" if causes else "no camera"
        raise DatasetError(f"{dataset.path} has {fault}; training needs a dataset with video")

    def set_size(self, pixels: int, unit: Size) -> Size:
        """Set `data.size`, in whole units and with at most `pixels`, near the first camera's aspect."""
        source = self._usual.sizes[self.cameras[0]]

        def loss(size: Size) -> float:
            cropped = abs(math.log(size[0] * source[1] / (size[1] * source[0])))
            return _ASPECT_WEIGHT * cropped + math.log(pixels / math.prod(size))

        heights = range(unit[0], pixels // unit[1] + 1, unit[0])
        size = min(((h, w) for h in heights for w in range(unit[1], pixels // h + 1, unit[1])), key=loss)
        self.template.set("data.size", size, f"[height, width]; the camera's is {list(source)}.")
        return size

    def _listed(self, columns: tuple[str, ...]) -> str:
        sized = (f"{name} [{self.width(name)}]" if self.width(name) else name for name in columns)
        return " + ".join(sized) or "none"
