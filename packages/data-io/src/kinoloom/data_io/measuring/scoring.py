"""Motion, cuts and brightness for each episode of a dataset."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..editing import EditedDataset
from ..editing.scores import scored_checksum
from ..episode import Dataset, Episode, Size
from ..errors import DatasetError
from ..parallel import ResultSpec, Runner, split
from ..stats.surveying import survey
from ..storage.lru import sweep_caches
from .cuts import find_cuts
from .pictures import Measures, skim

_SHARD_PIXELS = 1 << 28
_EPISODE_PIXELS = 1 << 18
"""Opening an episode and reading its numbers takes about as long as decoding this many pixels."""


@dataclass(frozen=True, slots=True)
class Score:
    """What one camera shows in one episode. The figures are in the levels of a pixel, from 0 to 255."""

    episode: int
    name: str
    checksum: str
    """Tells later whether the episode of this number is still the same."""
    motion: float | None = None
    """How much the picture changes in a quarter of a second, on average, and apart from cuts."""
    brightness: float | None = None
    cuts: tuple[int, ...] = ()
    """The first step of each shot but the first."""
    fault: str = ""
    """Why the episode has no figures."""


def score_dataset(
    dataset: Dataset,
    camera: str | None = None,
    *,
    workers: int = 1,
    executor: Executor | None = None,
    show_progress: bool = False,
    resume: bool = False,
) -> list[Score]:
    """The `motion`, `brightness` and `cuts` of each episode, in one camera: by default the first.

    The other arguments are those of `check_dataset`.
    """
    with Runner(dataset, workers, executor, show_progress, processes=True, resume=resume) as runner:
        return score(runner, camera)


def score(runner: Runner, camera: str | None) -> list[Score]:
    dataset, scores = runner.dataset, list[Score]()
    if not dataset.cameras:
        raise DatasetError(f"{dataset.path} has no camera to score; use a dataset with video")
    seen = EditedDataset(dataset, cameras=[camera := camera or dataset.cameras[0]])
    shards = shards_for(dataset.lengths, survey(seen).sizes.values())
    keep = ResultSpec(camera, (Score,), "pictures")
    runner.map("scoring", partial(_score_shard, camera), shards, scores.extend, keep)
    return scores


def shards_for(frames: NDArray[np.int64], sizes: Iterable[Size]) -> list[list[int]]:
    """Shards of equal work, for decoding so many frames of each episode in cameras of these sizes."""
    work = _EPISODE_PIXELS + frames * sum(height * width for height, width in sizes)
    return split(np.arange(len(frames)), work, _SHARD_PIXELS)


def _score_shard(camera: str, dataset: Dataset, shard: list[int]) -> list[Score]:
    scores = []
    for index in shard:
        sweep_caches()
        own = Score(index, "", "")
        try:
            episode = dataset[index]
            own = Score(index, episode.name or "", scored_checksum(episode))
            own = _scored(own, episode, camera)
        except DatasetError as error:
            own = replace(own, fault=str(error))
        scores.append(own)
    return scores


def _scored(blank: Score, episode: Episode, camera: str) -> Score:
    if not len(episode):
        return replace(blank, fault="it has no steps")
    measures = skim(episode, camera)
    cuts = find_cuts(episode, camera, measures)
    brightness = float(np.average(measures.brightness, weights=np.diff(measures.steps, append=len(episode))))
    return replace(blank, motion=_motion(measures, cuts), brightness=brightness, cuts=tuple(cuts))


def _motion(measures: Measures, cuts: list[int]) -> float:
    shots = np.searchsorted(cuts, measures.steps, "right")
    counted = shots == shots[measures.earlier]
    counted[: np.count_nonzero(measures.earlier == 0) - 1] = False  # Too near the start to look back.
    return float(measures.drift[counted].mean()) if counted.any() else 0.0
