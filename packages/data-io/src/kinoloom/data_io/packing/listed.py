"""The raw episodes that an edit list keeps, and the steps and cameras that it keeps of them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..editing.corrections import CorrectedEpisode
from ..editing.cuts import CutEpisode
from ..editing.forwarding import ViewEpisode
from ..episode import Episode
from ..errors import DatasetError
from ..formats.rlbench.listing import DemoFolder
from ..formats.rlbench.reader import RLBenchEpisode
from ..opening import open_dataset


@dataclass
class Listed:
    places: list[tuple[DemoFolder, range | None]] = field(default_factory=list)
    """Each episode, and its steps if it is trimmed."""
    cameras: tuple[str, ...] | None = None
    """None where the list leaves none out."""
    roots: tuple[Path, ...] = ()
    unlisted: list[str] = field(default_factory=list)
    """The folders that could not be looked through."""


def listed_in(path: Path) -> Listed:
    """Failures are left out, as policies leave them out. An edit that packages cannot hold is refused."""
    dataset = open_dataset(path)
    found = Listed(roots=dataset.source_paths)
    for episode in dataset:
        if not isinstance(raw := episode.unedited, RLBenchEpisode):
            raise DatasetError(f"{path}: {raw.dataset.path} is not raw RLBench; list only that for pack")
        if not set(dataset.cameras) <= set(raw.dataset.cameras):
            raise DatasetError(f"{path}: packages know cameras by RLBench's names; leave out `rename`")
        if set(dataset.cameras) != set(raw.dataset.cameras):
            found.cameras = dataset.cameras
        found.unlisted += [cause for cause in raw.dataset.unlisted if cause not in found.unlisted]
        if dataset.failed is None or not dataset.failed[episode.index]:
            found.places.append((raw.dataset.places[raw.index], _trim(episode, path)))
    if not found.places:
        raise DatasetError(f"{path} has only failed episodes; name fewer in `failed`")
    return found


def _trim(episode: Episode, path: Path) -> range | None:
    steps = np.arange(len(episode))
    while isinstance(episode, ViewEpisode):
        if isinstance(episode, CutEpisode):
            steps = np.asarray(episode.dataset.cuts[episode.index].steps, np.int64)[steps]
        elif isinstance(episode, CorrectedEpisode):
            raise DatasetError(f"{path}: packages hold pictures as stored; leave out `channels` and `way_up`")
        episode = episode.source
    if (np.diff(steps) != 1).any():
        raise DatasetError(f"{path}: keyframes are found among all steps; leave out `fps`")
    return None if len(steps) == len(episode) else range(steps[0], steps[-1] + 1)
