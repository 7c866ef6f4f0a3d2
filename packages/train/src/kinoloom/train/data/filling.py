"""What `train init` fits to a dataset for any recipe: the cameras, the shape of the pictures and the rate."""

import math
from functools import cached_property

import numpy as np

from kinoloom.data_io import Dataset, DatasetError, Size
from kinoloom.data_io.curating import glance
from kinoloom.data_io.stats import survey

from ..config.templates import Template

_ASPECT_WEIGHT = 3
"""How much worse it is to crop a share of the picture than to give up that share of the pixels."""


def size_near(source: Size, pixels: int, unit: Size) -> Size:
    """A size in whole units and with at most `pixels`, near the aspect of `source`."""

    def loss(size: Size) -> float:
        cropped = abs(math.log(size[0] * source[1] / (size[1] * source[0])))
        return _ASPECT_WEIGHT * cropped + math.log(pixels / math.prod(size))

    heights = range(unit[0], pixels // unit[1] + 1, unit[0])
    return min(((h, w) for h in heights for w in range(unit[1], pixels // h + 1, unit[1])), key=loss)


class Filling:
    """A template that is being fitted to a dataset. A recipe's `Config.fill_function` completes it."""

    def __init__(self, template: Template, dataset: Dataset) -> None:
        self.template, self.dataset, self._usual = template, dataset, survey(dataset)
        self.width = self._usual.width
        self.rate: float | None = self._usual.fps if np.isfinite(dataset.rates()).any() else None
        """The steps in a second, where the dataset states them."""
        self.curation, self._takes = glance(dataset, self._usual)
        """What `episodes curate` would propose, as far as a few episodes tell."""
        episodes = f"{len(dataset):,} episode{'s' * (len(dataset) != 1)}"
        template.heading += [
            f"Filled in from {episodes} in the format {dataset.format}.",
            f"  actions: {self._listed(dataset.action_columns)}",
            f"  state: {self._listed(dataset.state_columns)}",
        ]

    @cached_property
    def cameras(self) -> list[str]:
        """Those that can be read, and are least often black or frozen. A dataset with none is refused."""
        dataset, failures = self.dataset, self._usual.failures
        if readable := [camera for camera in dataset.cameras if camera in self._usual.sizes]:
            return self._alive(readable)
        causes = [failures[name] for name in (*dataset.cameras, "") if name in failures]
        fault = f"no camera that can be read ({causes[0]})" if causes else "no camera"
        raise DatasetError(f"{dataset.path} has {fault}; training needs a dataset with video")

    @property
    def camera_size(self) -> Size:
        """The usual size of the first camera."""
        return self._usual.sizes[self.cameras[0]]

    def set_size(self, pixels: int, unit: Size) -> Size:
        """Set `data.size`, in whole units and with at most `pixels`, near the first camera's aspect."""
        size = size_near(self.camera_size, pixels, unit)
        self.template.set("data.size", size, f"[height, width]; the camera's is {list(self.camera_size)}.")
        return size

    def _alive(self, cameras: list[str]) -> list[str]:
        dead = {
            camera: [(it.episode, it.outages[camera]) for it in self._takes if it.is_dead(camera)]
            for camera in cameras
        }
        fewest = min(map(len, dead.values()))
        outages = [outage for some in dead.values() for _, outage in some]
        # Without a robot that moves meanwhile, a still picture may be meant.
        is_sure = self.dataset.state_columns or all(it.kind == "black" and it.is_whole for it in outages)
        if is_sure and 0 < fewest == sum(not it.fault for it in self._takes):
            kinds = " or ".join(sorted({it.kind for it in outages}))
            raise DatasetError(
                f"{self.dataset.path} is {kinds} in every camera and episode that was looked at; check it "
                "with `episodes view`, or leave its cameras out in an edit list with cameras = []"
            )
        for camera, some in dead.items():
            if len(some) > fewest:
                self.template.heading.append(
                    f"  Left out: {camera}, which is {some[0][1]} in episode {some[0][0]}."
                )
        return [camera for camera in cameras if len(dead[camera]) == fewest]

    def _listed(self, columns: tuple[str, ...]) -> str:
        sized = (f"{name} [{self.width(name)}]" if self.width(name) else name for name in columns)
        return " + ".join(sized) or "none"
