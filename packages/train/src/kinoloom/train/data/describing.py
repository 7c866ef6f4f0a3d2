"""What a run records of a dataset's robot, so that a policy can hold observations against it later."""

from collections.abc import Sequence
from contextlib import suppress

from kinoloom.data_io import DatasetError, Size
from kinoloom.data_io.sampling import evenly

from .embodiments import ASPECT_TOLERANCE, Embodiment
from .members import SplitDataset

_FOR_INSTRUCTIONS, _FOR_SIZES = 200, 16
"""How many training episodes are looked at."""


def embodiment_of(name: str, source: SplitDataset, crop: Sequence[float] | None) -> Embodiment:
    dataset, cameras = source.dataset, cameras_of(source)
    sizes = {camera: size for camera in cameras if (size := _size_of(source, camera))}
    ways = {camera: dataset.fact("way_up", camera) for camera in cameras}
    way_up = {  # Reading sets the other ways upright.
        camera: "mirrored" if way.value == "mirrored" else "upright"
        for camera, way in ways.items()
        if way.origin != "unknown"
    }
    stored = dataset[source.training[0]].unedited.dataset.cameras
    unused = [camera for camera in dict.fromkeys((*dataset.cameras, *stored)) if camera not in cameras]
    columns = dataset.state_columns, dataset.action_columns
    return Embodiment(name, cameras, *columns, rate_of(source), crop, sizes, way_up, unused)


def cameras_of(source: SplitDataset) -> tuple[str, ...]:
    camera = source.settings.camera
    return (camera,) if isinstance(camera, str) else camera or source.dataset.cameras[:1]


def rate_of(source: SplitDataset) -> float | None:
    return source.settings.source_fps or source.dataset.fps


def instructions_of(source: SplitDataset) -> list[str]:
    """Up to two different instructions. The empty one counts only where there are no two others."""
    found: dict[str, None] = {}
    for index in evenly(source.training, _FOR_INSTRUCTIONS):
        with suppress(DatasetError):  # Training names or skips the episode.
            found |= dict.fromkeys(task for _, task in source.dataset[index].tasks_by_step())
        if len(told := list(filter(None, found))) > 1:
            return told[:2]
    return list(found)


def _size_of(source: SplitDataset, camera: str) -> Size | None:
    """The largest size of a camera's pictures, or None if they have several shapes."""
    sizes: set[Size] = set()
    for index in evenly(source.training, _FOR_SIZES):
        with suppress(DatasetError):
            sizes.add(source.dataset[index].frame_size(camera))
    aspects = [width / height for height, width in sizes]
    return max(sizes) if sizes and max(aspects) <= (1 + ASPECT_TOLERANCE) * min(aspects) else None
