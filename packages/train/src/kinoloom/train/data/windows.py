"""Windows of frames, state and actions, from datasets that may differ in all three."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kinoloom.data_io import DatasetError, Window, Windows
from kinoloom.data_io.sampling import evenly

from ..assets import Assets
from ..config import Config
from ..recipes.base import Batch
from .embodiments import Embodiment, Embodiments, embodiments_asset
from .run_data import RunData
from .sources import SplitDataset

_PROBED_EPISODES = 200


@dataclass(frozen=True)
class WindowLayout:
    """Which observations a model is given. Offsets rise, and count steps, or intervals of `1 / data.fps`."""

    frames: Sequence[int] = (0,)
    """The offsets of the pictures from the present. Those above 0 are targets, which only `loss` is given."""
    state: Sequence[int] = (0,)
    """The offsets of the state, which end in 0."""
    tiled: bool = False
    """Whether all cameras make one picture."""

    def __post_init__(self) -> None:
        frames, state = list(self.frames), list(self.state)
        if frames != sorted(frames) or state != sorted(state) or state[-1:] != [0]:
            raise ValueError(f"{self} needs rising offsets, and those of the state must end in 0")
        if 0 not in self.frames:
            raise ValueError(f"{self} needs the present picture, at offset 0")

    @property
    def past_frames(self) -> list[int]:
        return [offset for offset in self.frames if offset <= 0]


@dataclass(frozen=True)
class ChunkLayout:
    """The actions that a policy learns: `steps` of them, at the dataset's own rate."""

    steps: int
    relative: Mapping[str, Sequence[int]]
    """For each member of the mixture, the dimensions that are differences from the state."""


class WindowData(RunData[Window]):
    """A run's windows. Without a `chunk`, a window has the actions that lie between its frames."""

    def __init__(self, config: Config, part: slice, layout: WindowLayout, chunk: ChunkLayout | None) -> None:
        self._layout, self._chunk = layout, chunk
        super().__init__(config, part)
        if not any(source.dataset.action_columns for source in self.sources.named.values()):
            paths = ", ".join(str(source.dataset.path) for source in self.sources.named.values())
            raise DatasetError(f"{paths} has no actions; use a dataset that has, or a recipe for video")

    def assets(self) -> Assets:
        embodiments, options = [], dict[str, dict[str, Any]]()
        for key, source in self.sources.named.items():
            dataset = source.dataset
            relative = list(self._chunk.relative[key]) if self._chunk and dataset.action_columns else []
            options[key] = {"episodes": source.training}
            if self._chunk and relative:
                options[key] |= {"relative": relative, "chunk_steps": self._chunk.steps}
            columns = dataset.state_columns, dataset.action_columns
            embodiments.append(Embodiment(key, _cameras(source), *columns, relative, dataset.fps))
        steps = len(self._action_offsets(next(iter(self.sources.named.values()))))
        instructions = {key: _instructions(source) for key, source in self.sources.named.items()}
        return self.sources.assets(options) | embodiments_asset(embodiments, steps, instructions)

    def held_out_without_frames(self) -> list[Window]:
        """The held-out windows without their pictures, which together can be large."""
        return [replace(self.held_out(number), frames={}) for number in range(self.held_out_count)]

    def _samples(self, source: SplitDataset, episodes: list[int]) -> Windows:
        data = self._config.data
        return Windows(
            source.dataset,
            frames=self._layout.frames,
            state=self._layout.state,
            actions=self._action_offsets(source),
            cameras=_cameras(source),
            tiled=self._layout.tiled,
            size=data.size,
            fps=data.fps,
            episodes=episodes,
            cache=self._cache,
            crop=self._crop(source.settings.crop),
            skip_bad=data.skip_bad > 0,
        )

    def _action_offsets(self, source: SplitDataset) -> list[float]:
        """The offsets of a window's actions, in intervals between frames."""
        fps = self._config.data.fps
        if self._chunk:
            return [step / steps_per_frame(source.dataset.fps, fps) for step in range(self._chunk.steps)]
        acting = [each.dataset for each in self.sources.named.values() if each.dataset.action_columns]
        between = max([1, *(round(steps_per_frame(each.fps, fps)) for each in acting)])
        return [step / between for step in range(self._layout.frames[-1] * between)]


def steps_per_frame(dataset_fps: float | None, fps: float | None) -> float:
    return dataset_fps / fps if dataset_fps and fps else 1.0


def model_inputs_of(window: Window, layout: WindowLayout, embodiments: Embodiments) -> Batch:
    """What a model may see of a window, in training and when it acts: nothing that lies in the future."""
    normalizer, past = embodiments.named[window.source], len(layout.past_frames)
    return {
        "frames": _stacked(window, layout, embodiments)[:, :past],
        "frame_mask": ~window.padded["frames"][:past],
        "state": normalizer.normalize_state(window.state, (len(layout.state), embodiments.state_size)),
        "task": window.task,
        "embodiment": normalizer.number,
        "action_dims": np.arange(embodiments.action_size) < normalizer.action_size,
    }


def training_sample_of(window: Window, layout: WindowLayout, embodiments: Embodiments) -> Batch:
    """A window's inputs, and its targets: the actions, and any frames that follow."""
    inputs, shape = model_inputs_of(window, layout, embodiments), (embodiments.steps, embodiments.action_size)
    return inputs | {
        "frames": _stacked(window, layout, embodiments),
        "frame_mask": ~window.padded["frames"],
        "actions": embodiments.named[window.source].normalize_actions(window.actions, window.state, shape),
        "action_mask": ~window.padded["actions"][:, None] & inputs["action_dims"],
    }


def _stacked(window: Window, layout: WindowLayout, embodiments: Embodiments) -> Any:
    """[cameras, N, H, W, 3]. A robot with fewer cameras than another has black pictures for the rest."""
    videos = list(window.frames.values())
    if layout.tiled or embodiments.cameras == 1:
        return videos[0][None]
    return np.stack(videos + [np.zeros_like(videos[0])] * (embodiments.cameras - len(videos)))


def _cameras(source: SplitDataset) -> tuple[str, ...]:
    camera = source.settings.camera
    return (camera,) if isinstance(camera, str) else camera or source.dataset.cameras[:1]


def _instructions(source: SplitDataset) -> list[str]:
    """Up to two different instructions, from a sample of the training episodes."""
    found: dict[str, None] = {}
    for index in evenly(source.training, _PROBED_EPISODES):
        with suppress(DatasetError):  # Training names or skips the episode.
            found |= dict.fromkeys(task for _, task in source.dataset[index].tasks_by_step())
        if len(found) > 1:
            break
    return list(found)[:2]
