"""Windows of frames, state and actions, from datasets that may differ in all three."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from kinoloom.data_io import DatasetError, Window, Windows
from kinoloom.data_io.sampling.samples import evenly

from ..policy.config import ActingConfig, WanPolicyConfig
from ..recipes.base import Assets, Batch
from .clips import RunData
from .embodiments import Robot, Robots, robots_asset
from .sources import Source

_PROBED_EPISODES = 200


class WindowData(RunData[Window]):
    """A policy gets a chunk of actions at their own rate, and a world model those between its frames."""

    def __init__(self, config: ActingConfig, part: slice) -> None:
        self._chunks = config.actions if isinstance(config, WanPolicyConfig) else None
        super().__init__(config, part)
        if not any(source.dataset.action_columns for source in self.sources.named.values()):
            paths = ", ".join(str(source.dataset.path) for source in self.sources.named.values())
            raise DatasetError(f"{paths} has no actions; use a dataset that has, or the recipe wan_i2v")

    def assets(self) -> Assets:
        robots, options = [], dict[str, dict[str, Any]]()
        for key, source in self.sources.named.items():
            dataset, chunks, relative = source.dataset, self._chunks, list[int]()
            options[key] = {"episodes": source.training}
            if chunks and dataset.action_columns and (relative := [*chunks.mix.get(key, chunks).relative]):
                options[key] |= {"relative": relative, "chunk_steps": chunks.chunk}
            cameras = self.training.members[key].cameras
            robots.append(
                Robot(key, cameras, dataset.state_columns, dataset.action_columns, relative, dataset.fps)
            )
        steps = len(self._action_offsets(next(iter(self.sources.named.values()))))
        instructions = {key: _instructions(source) for key, source in self.sources.named.items()}
        return self.sources.assets(options) | robots_asset(robots, steps, instructions)

    def held_out_numbers(self) -> list[Window]:
        """The held-out windows without their pictures, which together can be large."""
        return [replace(self.held_out(number), frames={}) for number in range(self.held_out_count)]

    def _samples(self, source: Source, episodes: list[int]) -> Windows:
        data, camera = self._config.data, source.settings.camera
        return Windows(
            source.dataset,
            frames=range(data.frames),
            actions=self._action_offsets(source),
            cameras=camera or source.dataset.cameras[:1],
            tiled=True,
            size=data.size,
            fps=data.fps,
            episodes=episodes,
            cache=self._cache,
            crop=self._crop(source.settings.crop),
            skip_bad=data.skip_bad > 0,
        )

    def _action_offsets(self, source: Source) -> list[float]:
        """In intervals between frames."""
        data = self._config.data

        def stride(of: Source) -> float:
            return of.dataset.fps / data.fps if of.dataset.fps and data.fps else 1.0

        if self._chunks:
            return [step / stride(source) for step in range(self._chunks.chunk)]
        acting = [each for each in self.sources.named.values() if each.dataset.action_columns]
        between = max([1, *(round(stride(each)) for each in acting)])
        return [step / between for step in range((data.frames - 1) * between)]


def _instructions(source: Source) -> list[str]:
    """Up to two different ones, from a sample of the training episodes."""
    found: dict[str, None] = {}
    for index in evenly(source.training, _PROBED_EPISODES):
        with suppress(DatasetError):  # Training names or skips the episode.
            found |= dict.fromkeys(task for _, task in source.dataset[index].tasks_by_step())
        if len(found) > 1:
            break
    return list(found)[:2]


def in_model_units(window: Window, robots: Robots) -> Batch:
    units, shape = robots.named[window.source], (robots.steps, robots.action_size)
    state = None if window.state is None else window.state[0]
    present = np.arange(robots.action_size) < units.action_size
    return {
        "frames": window.frames["tiled"],
        "task": window.task,
        "robots": units.number,
        "state": units.state(state, robots.state_size),
        "actions": units.actions(window.actions, state, shape),
        "real_frames": ~window.padded["frames"],
        "real_actions": ~window.padded["actions"][:, None] & present,
        "skipped": window.skipped,
    }


class WindowStream(Dataset[Batch]):
    def __init__(self, data: WindowData, robots: Robots, seed: int) -> None:
        self._windows, self._robots, self._seed = data.training, robots, seed

    def __len__(self) -> int:
        return len(self._windows)

    def __getitems__(self, positions: Sequence[int]) -> list[Batch]:
        return [in_model_units(each, self._robots) for each in self._windows.batch(positions, self._seed)]

    def __getitem__(self, position: int) -> Batch:
        return self.__getitems__([position])[0]
