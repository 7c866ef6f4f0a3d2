"""The pictures, depth maps and text in a LeRobot source's tables, which a conversion copies as they are.

LeRobot merges no dataset that lacks one of its source's features, or that has video in place of pictures.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..editing.cuts import CutDataset
from ..editing.joining import JoinedDataset
from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..formats.lerobot.pictures import holds_arrays, stored_files
from ..formats.lerobot.reader import LeRobotDataset
from ..stats.pictures import evenly_spaced
from ..writers.lerobot.content import EpisodeContent
from ..writers.lerobot.summary import COUNTED_FRAMES, PixelHistogram
from .naming import camera_name

_PICTURE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_DECODED_FRAMES = 16
_COUNTED_DEPTHS = 4096
"""How many values of each depth map go into the statistics."""


def embedded_features(
    dataset: Dataset, probed: Sequence[Episode], *, cameras: bool, depths: bool
) -> list[str]:
    """The features that can be copied: none if an edit list does more than choose one source's steps."""
    source = dataset
    while isinstance(source, CutDataset | JoinedDataset) and len(origins := source.origins()) == 1:
        source = origins[0][0]
    if not isinstance(source, LeRobotDataset):
        return []
    pictures = [name for name in source.cameras if cameras and camera_name(name) == name]
    pictures += [n for n in source.depth_cameras if depths and source.fact("depth", n).origin != "user"]
    return [
        name
        for name, dtype in source.files.info.dtypes.items()
        if (dtype == "string" or (dtype == "image" and name in pictures)) and _is_stored(probed, name)
    ]


def verify_embedded(episode: Episode, names: Collection[str], steps: NDArray[np.int64]) -> None:
    """Raise if a row is missing or does not decode."""
    for name in names:
        cells = _cells(episode, name, steps)
        for start in range(0, len(steps), _DECODED_FRAMES):
            if name in episode.cameras:
                episode.frames(name, steps[start : start + _DECODED_FRAMES])
            elif name in episode.depth_cameras:
                _depths(episode, name, cells[start : start + _DECODED_FRAMES])


def with_embedded(
    content: EpisodeContent, episode: Episode, names: Collection[str], steps: NDArray[np.int64]
) -> EpisodeContent:
    """An episode's content with those features, and what their statistics are made of."""
    embedded = {name: _cells(episode, name, steps) for name in names}
    counted, histograms, depths = evenly_spaced(len(steps), COUNTED_FRAMES), dict(content.histograms), {}
    for name, cells in embedded.items():
        if name in episode.cameras:
            histograms[name] = PixelHistogram.of(episode.frames(name, steps[counted]))
        elif name in episode.depth_cameras:
            maps = _depths(episode, name, cells.take(counted)).reshape(len(counted), -1)
            # LeRobot gives three channels to what is not declared as depth, and adds up only equal shapes.
            channels = 1 if name in _source_of(episode).files.info.depths else 3
            depths[name] = maps[:, evenly_spaced(maps.shape[1], _COUNTED_DEPTHS), None].repeat(channels, 2)
    return replace(content, embedded=embedded, histograms=histograms, depths=depths)


def _is_stored(probed: Sequence[Episode], name: str) -> bool:
    """Whether the first table that can be read has a feature as text, or as the files of pictures."""
    for episode in filter(len, probed):
        with suppress(DatasetError):
            return not holds_arrays(_column(episode, name))
    return False


def _source_of(episode: Episode) -> LeRobotDataset:
    return cast(LeRobotDataset, episode.unedited.dataset)


def _column(episode: Episode, name: str) -> pa.ChunkedArray:
    files = _source_of(episode).files
    return files.tables.read_arrow(files.rows(episode.unedited.index), name)[1]


def _cells(episode: Episode, name: str, steps: NDArray[np.int64]) -> pa.Array:
    column, rows, info = _column(episode, name), episode.unedited_steps[steps], _source_of(episode).files.info
    if info.dtypes[name] == "image":
        files = stored_files(column, rows, info, f"{name} of {episode}")
        return pa.array([{"bytes": file} for file in files], _PICTURE)
    try:
        return column.take(rows).combine_chunks().cast(pa.string())
    except pa.ArrowException:
        raise DatasetError(f"its column {name!r} is no text; leave that out with --without") from None


def _depths(episode: Episode, name: str, cells: pa.Array) -> NDArray[Any]:
    from ..formats.lerobot.depth import from_files  # It imports PyAV and Pillow, which are slow to load.

    return from_files(cells.field("bytes").to_pylist(), f"{name} of {episode}")
