"""Windows of frames, state and actions, from datasets that may differ in all three."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from kinoloom.data_io import DatasetError, Window, Windows
from kinoloom.data_io.sampling import Use, WindowBatch
from kinoloom.data_io.stats import action_layout, survey
from kinoloom.norm_stats import ActionLayout, ActionTransform, Dimensions, loads
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..config import Config
from ..recipes.base import Batch
from .describing import cameras_of, embodiment_of, instructions_of, rate_of
from .embodiments import Embodiment, Embodiments, embodiments_asset
from .members import SplitDataset
from .rates import actions_per_frame, require_rate, steps_per_frame
from .run_data import RunData
from .sources import statistics_asset
from .statistics import side_by_side, statistics_file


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
    options: Mapping[str, Mapping[str, Dimensions]]
    """For each member of the mixture, the options of `action_layout`."""


class WindowData(RunData[Window]):
    """A run's windows. Without a `chunk`, a window has the actions that lie between its frames."""

    def __init__(
        self, config: Config, part: slice, layout: WindowLayout, chunk: ChunkLayout | None, mode: str
    ) -> None:
        self._layout, self._chunk, self._mode = layout, chunk, mode
        self._crops_source = config.version == 1
        """Such a run cuts its random crops from the source, and acts on whole pictures."""
        super().__init__(config, part, acting=True, imitating=chunk is not None)
        if not any(source.dataset.action_columns for source in self.sources.named.values()):
            for source in self.sources.named.values():
                source.dataset.require_known_action()
            paths = ", ".join(str(source.dataset.path) for source in self.sources.named.values())
            raise DatasetError(f"{paths} has no actions; use a dataset that has, or a recipe for video")
        datasets = [source.dataset for source in self.sources.named.values()]
        for each in datasets:
            if not each.cameras and any(other.cameras for other in datasets):
                raise DatasetError(f"{each.path} has no camera, unlike others in data.mix; leave it out")
            if not each.cameras and not each.state_columns:
                raise DatasetError(f"{each.path} has no camera and no state; name its columns in data.state")

    def assets(self) -> Assets:
        named = self.sources.named
        layouts = {key: self._action_layout(key) for key in named}
        options: dict[str, dict[str, Any]] = {key: {"episodes": each.training} for key, each in named.items()}
        for key, layout in layouts.items():
            options[key] |= {"layout": layout} if layout.state_rotations else {}
        assets = self.sources.assets(options)
        robots = [(self._embodiment(key), self._transform(key, layouts[key], assets)) for key in named]
        instructions = {key: instructions_of(source) for key, source in named.items()}
        return assets | embodiments_asset(robots, self._steps, instructions)

    def assets_after(self, earlier: Assets) -> Assets:
        """The robots keep their numbers and transforms, which the weights depend on, and take new names."""
        known, named = Embodiments(earlier, self._mode), self.sources.named
        robots = {key: (each.embodiment, each.transform) for key, each in known.named.items()}
        instructions = dict(known.instructions)
        for key, source in named.items():
            self._require_like(known, key, "train.from")
            robots[key] = self._embodiment(key), robots[key][1]
            both = dict.fromkeys([*filter(None, instructions.get(key, [])), *instructions_of(source)])
            instructions[key] = sorted(both, key=bool, reverse=True)[:2]
        assets = self.sources.assets({key: {"episodes": each.training} for key, each in named.items()})
        return earlier | assets | embodiments_asset(robots.values(), self._steps, instructions)

    def _fit_other_data(self, assets: Assets) -> None:
        known = Embodiments(assets, self._mode)
        for key, source in self.sources.named.items():
            self._require_like(known, key, "the run")
            then, now = known.named[key].embodiment.fps, rate_of(source)
            if then and now and not math.isclose(then, now, rel_tol=0.02):
                raise UsageError(
                    f"the run learned actions at {then:g} fps, and {source.view.path} has {now:g}; give a "
                    "dataset of the same rate, or an edit list that sets its fps"
                )

    def _require_like(self, known: Embodiments, key: str, weights: str) -> None:
        """Refuse a member that the `weights`, which were trained on the `known` robots, cannot take."""
        member = f"data.mix.{key}" if key else "the dataset"
        if key not in known.named:
            had = ", ".join(f"data.mix.{each}" if each else "data.path" for each in known.named)
            raise UsageError(f"{weights} was not trained on {member}; give the data as: {had}")
        then, now = known.named[key], self._embodiment(key)
        width = survey(self.sources.named[key].dataset).width
        sizes = [sum(map(width, columns)) for columns in (now.state_columns, now.action_columns)]
        wanted = len(then.embodiment.cameras), then.state_size, then.action_size
        if (len(now.cameras), *sizes) != wanted:
            raise UsageError(
                f"{weights} takes {wanted} cameras, numbers of state and numbers of an action, but "
                f"{member} has {(len(now.cameras), *sizes)}; choose others with data.camera, data.state "
                "and data.action"
            )

    @property
    def _steps(self) -> int:
        return len(self._action_offsets(next(iter(self.sources.named.values()))))

    def uses(self) -> Iterator[Use]:
        for key, windows in self.training.members.items():
            share, uses = self.training.shares[key], cast(Windows, windows).uses()
            yield from (replace(use, source=key, share=share * use.share) for use in uses)

    def held_out_without_frames(self) -> list[Window]:
        """The held-out windows without their pictures, which together can be large."""
        return [replace(self.held_out(number), frames={}) for number in range(self.held_out_count)]

    def _samples(self, source: SplitDataset, episodes: list[int]) -> Windows:
        data, layout, is_stated = self._config.data, self._layout, source.settings.source_fps is not None
        require_rate(self._config, source.dataset, lambda: rate_of(source))
        # A stated rate overrules the files' own and their timestamps, so the offsets are given as steps.
        stride = steps_per_frame(rate_of(source), data.fps) if is_stated else 1
        offsets = layout.frames, layout.state, self._action_offsets(source)
        frames, state, actions = ([stride * offset for offset in each] for each in offsets)
        return Windows(
            source.dataset,
            frames=frames,
            state=state,
            actions=actions,
            cameras=cameras_of(source),
            tiled=self._layout.tiled,
            size=data.size,
            fps=None if is_stated else data.fps,
            episodes=episodes,
            cache=self._cache,
            crop=self._crop(source.settings.crop),
            crop_source=self._crops_source,
            by_time=self._config.version > 1,
            repeat_steps=True,
            keep_failed=True,  # The sides were chosen by `data.keep_failed`.
            skip_bad=data.skip_bad > 0,
        )

    def _embodiment(self, key: str) -> Embodiment:
        source = self.sources.named[key]
        crop = self._crop(source.settings.crop)
        return embodiment_of(key, source, crop.scale if crop and not self._crops_source else None)

    def _action_layout(self, key: str) -> ActionLayout:
        source = self.sources.named[key]
        if not source.dataset.action_columns and not source.dataset.state_columns:
            return ActionLayout(())
        is_asked = self._chunk and source.dataset.action_columns
        options = self._chunk.options[key] if self._chunk and is_asked else {"relative": ()}
        return action_layout(source.dataset, source.training, **options)

    def _transform(self, key: str, layout: ActionLayout, assets: Assets) -> ActionTransform:
        """The state's statistics are among the `assets`. Those of the actions are for each step."""
        source, mode = self.sources.named[key], cast(Any, self._mode)
        dataset, state, targets = source.dataset, None, None
        if dataset.state_columns:
            state = side_by_side(loads(assets[statistics_asset(key)].decode()), dataset.state_columns)
        if dataset.action_columns:
            # The last rows of the statistics would otherwise rest on a few steps of the longest episode.
            usual = int(np.median(dataset.lengths[source.training]))
            steps = max(min(self._chunk.steps, usual - 1), 1) if self._chunk and layout.relative else 1
            options = {"columns": dataset.action_columns, "episodes": source.training, "layout": layout}
            options |= {"chunk_steps": steps, "per_step": True}
            config = self._config
            stored = statistics_file(dataset, config.cache.dir, options, skip_bad=config.data.skip_bad > 0)
            targets = side_by_side(loads(stored.decode()), dataset.action_columns, per_step=True)
        return ActionTransform.fit(layout, state, targets, mode)

    def _action_offsets(self, source: SplitDataset) -> list[float]:
        """The offsets of a window's actions, in intervals between frames."""
        fps = self._config.data.fps
        if self._chunk:
            return [step / steps_per_frame(rate_of(source), fps) for step in range(self._chunk.steps)]
        acting = [each for each in self.sources.named.values() if each.dataset.action_columns]
        stride = max([1, *(steps_per_frame(rate_of(each), fps) for each in acting)])
        intervals = self._layout.frames[-1]
        between = round(stride) if self._config.version == 1 else actions_per_frame(stride, intervals)
        return [step / between for step in range(intervals * between)]


def model_inputs_of(windows: WindowBatch, layout: WindowLayout, embodiments: Embodiments) -> Batch:
    """What a model may see of windows, in training and when it acts: nothing that lies in the future."""
    return _inputs(windows, layout, embodiments, len(layout.past_frames))


def training_batch_of(windows: WindowBatch, layout: WindowLayout, embodiments: Embodiments) -> Batch:
    """The windows' inputs, and their targets: the actions, and any frames that follow."""
    inputs = _inputs(windows, layout, embodiments, len(layout.frames))
    shape = len(windows), embodiments.steps, embodiments.action_size
    return inputs | {
        "actions": embodiments.named[windows.source].normalize_actions(windows.actions, windows.state, shape),
        "action_mask": ~windows.padded["actions"][..., None] & inputs["action_dims"][:, None],
    }


def only_sample(batch: Batch) -> Batch:
    """The sample of a batch of one."""
    return {key: each[0] for key, each in batch.items()}


def _inputs(windows: WindowBatch, layout: WindowLayout, embodiments: Embodiments, frames: int) -> Batch:
    """A robot with fewer cameras than another has black pictures for the rest."""
    normalizer, count = embodiments.named[windows.source], len(windows)
    videos = [each[:, :frames] for each in windows.frames.values()]
    videos += [
        np.zeros_like(videos[0]) for _ in range(0 if layout.tiled else embodiments.cameras - len(videos))
    ]
    if not videos:
        pictures = np.zeros((count, 0, frames, 0, 0, 3), np.uint8)
    else:
        pictures = videos[0][:, None] if len(videos) == 1 else np.stack(videos, 1)
    dimensions = np.zeros((count, embodiments.action_size), bool)
    dimensions[:, : normalizer.action_size] = True
    return {
        "frames": pictures,
        "frame_mask": ~windows.padded["frames"][:, :frames],
        "state": normalizer.normalize_state(
            windows.state, (count, len(layout.state), embodiments.state_size)
        ),
        "task": windows.task,
        "embodiment": np.full(count, normalizer.number),
        "action_dims": dimensions,
    }
