"""What a policy learns from: the pictures and state up to a step, and the chunk of actions from it on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode, Size
from .cameras import RandomCrop, View
from .frame_cache import FrameCache
from .rows import Rows
from .samples import EpisodeSamples, Sample, chosen_episodes, strides


@dataclass(frozen=True)
class Window(Sample):
    """The observations around one step of an episode, and the chunk of actions from it on."""

    frames: dict[str, NDArray[np.uint8]]
    """The pictures of each camera, [N, H, W, 3] RGB."""
    state: NDArray[np.float32] | None
    """The robot's state, [N, D] float32, or None where the dataset has none."""
    actions: NDArray[np.float32] | None
    """The actions, [N, D] float32, or None where the dataset has none."""
    padded: dict[str, NDArray[np.bool_]]
    """For "frames", "state" and "actions", [N]: true where a row lies outside the episode."""
    task: str
    episode: int
    step: int


class Windows(EpisodeSamples[Window]):
    """A window about every step of the chosen episodes.

    `frames`, `state` and `actions` are offsets from that step, as in `frames=[-1, 0], actions=range(50)`.
    They count steps, or with `fps`, intervals of `1 / fps` seconds. Rows outside the episode repeat its first
    or last step, and `Window.padded` marks them. `cameras` is by default all of them, and `tiled` makes
    them one picture of that name. The other options are those of `Clips`.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        frames: Sequence[float] = (0,),
        state: Sequence[float] = (0,),
        actions: Sequence[float] = (0,),
        cameras: Sequence[str] | None = None,
        tiled: bool = False,
        size: Size | None = None,
        fps: float | None = None,
        episodes: Sequence[int] | None = None,
        cache: FrameCache | None = None,
        crop: RandomCrop | None = None,
        skip_bad: bool = False,
    ) -> None:
        if fps is not None and not fps > 0:
            raise ValueError(f"fps must be positive, not {fps}")
        if cameras is None:
            cameras = dataset.cameras
        names = [cameras] if isinstance(cameras, str) else cameras
        self.cameras = tuple(names) if len(frames) else ()
        shown = {"tiled": self.cameras} if tiled and len(frames) else {name: (name,) for name in self.cameras}
        self._views = {name: View(dataset, each, size, cache, crop) for name, each in shown.items()}
        offsets = {"frames": frames, "state": state, "actions": actions}
        self._offsets = {name: np.asarray(each, np.float64) for name, each in offsets.items()}
        self._strides, self._rows = strides(dataset, fps), Rows(dataset, finite=True)
        chosen = chosen_episodes(dataset, episodes)
        super().__init__(dataset, chosen, dataset.lengths[chosen], skip_bad)

    def _read(self, episode: Episode, number: int, rng_key: str | None) -> Window:
        steps, padded = {}, {}
        for name, offsets in self._offsets.items():
            wanted = number + np.rint(offsets * self._strides[episode.index]).astype(np.int64)
            steps[name] = wanted.clip(0, len(episode) - 1)
            padded[name] = steps[name] != wanted
        rows = {name: values[steps[name]] for name, values in self._rows.of(episode.index).items()}
        frames = {name: view.frames(episode, steps["frames"], rng_key) for name, view in self._views.items()}
        task = episode.task_at(number)
        return Window(frames, rows.get("state"), rows.get("actions"), padded, task, episode.index, number)
