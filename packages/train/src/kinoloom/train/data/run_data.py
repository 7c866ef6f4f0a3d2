"""From the `data` and `cache` settings to training and held-out samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
from torch import nn

from kinoloom.data_io import Clip, DatasetError, FrameCache, Mixture, RandomCrop, Window
from kinoloom.data_io.sampling import MIN_BYTES, EpisodeSamples, NoClips, blame, unmeasured, unopenable
from kinoloom.runtime.terminal import say

from ..assets import Assets
from ..config import Config
from ..errors import cause_of
from ..recipes.base import Batch, Recipe, Spread, generators_for
from .sources import Sources, SplitDataset

S = TypeVar("S", Clip, Window)

_UNKNOWN_FPS = 10.0
"""The rate that videos are played at when a dataset does not say its own."""

_PROBED_EPISODES = 2000
"""How many episodes of a dataset are opened before the first step. Faults in others show when met."""

_OR_SKIP = "(to train without such episodes, set data.skip_bad)"


class RunData(ABC, Generic[S]):
    """The samples of a run. No episode gives both training and held-out ones."""

    def __init__(self, config: Config, part: slice) -> None:
        self._config, self._cache, self._is_main = config, None, not part.start
        if config.cache.frames_gb:
            room = max(round(config.cache.frames_gb * 1e9), MIN_BYTES)
            folder = config.cache.dir / "frames"
            try:
                self._cache = FrameCache(folder, room)
            except OSError as error:
                if self._is_main:
                    say(f"warning: {folder} cannot keep frames ({cause_of(error)}); set another cache.dir")
        self.sources: Sources = Sources(config)
        self._reported: set[str] = set()
        self._take_samples()
        # A damaged episode gives a single sample, which a run may never draw.
        self._damaged = [
            cause
            for each in self.training.members.values()
            for cause in unmeasured(each.dataset, each.episodes, each.cameras).values()
        ]
        if not config.data.skip_bad:
            if self._damaged:
                raise DatasetError(f"{self._damaged[0]} {_OR_SKIP}")
            self._probe(part)
        self.check_skipped(())
        if self._is_main:
            for line in self._summary():
                say(line)

    def check_against(self, assets: Assets, *, resuming: bool) -> None:
        if self.sources.check_against(assets, resuming=resuming):
            self._take_samples()
        for source in self.sources.unrecognized if self._is_main else ():
            say(
                f"warning: the weights were trained on other data than {source.dataset.path}; if the two "
                "share episodes, held-out figures will be too good"
            )

    def check_skipped(self, causes: Iterable[str]) -> None:
        self.sources.check_skipped([*self._damaged, *causes])

    def assets(self) -> Assets:
        return self.sources.assets()

    def assets_after(self, earlier: Assets) -> Assets:
        """The assets of a run that starts from the weights of one with the `earlier` assets."""
        return earlier | self.assets()

    @property
    def fps(self) -> float:
        rates = (source.dataset.fps for source in self.sources.named.values())
        return self._config.data.fps or next(filter(None, rates), _UNKNOWN_FPS)

    def key_of(self, sample: S, step: int) -> str:
        """Identifies the sample that starts at `step`, in any run on the same dataset."""
        return f"{self.sources.named[sample.source].digest}:{sample.episode}:{step}"

    @property
    def held_out_count(self) -> int:
        return len(self._chosen)

    def held_out(self, number: int) -> S:
        assert self._held_out is not None
        sample: S = self._held_out[self._chosen[number]]
        if sample.skipped and sample.skipped not in self._reported:
            self._reported.add(sample.skipped)
            say(f"replaced a held-out sample of {sample.skipped}")
        return sample

    def _take_samples(self) -> None:
        named = self.sources.named
        self.training: Mixture[S] = Mixture(
            {key: self._samples(source, source.training) for key, source in named.items()},
            {key: source.settings.weight for key, source in named.items()},
            relative=self._config.data.weighting == "relative",
        )
        members, weights = {}, {}
        for key, source in named.items():
            weight = source.settings.held_out_weight
            if source.dataset.lengths[source.held_out].any() and weight != 0:
                with suppress(NoClips):
                    members[key] = self._samples(source, source.held_out)
                    weights[key] = weight or source.settings.weight
        self._held_out: Mixture[S] | None = Mixture(members, weights) if members else None
        self._chosen: Sequence[int] = self._held_out.spread(self._config.eval.clips) if self._held_out else []

    @abstractmethod
    def _samples(self, source: SplitDataset, episodes: list[int]) -> EpisodeSamples[S]: ...

    def _crop(self, rule: str | None) -> RandomCrop | None:
        data = self._config.data
        return RandomCrop(data.crop_scale, data.crop_ratio) if rule == "random" else None

    def _summary(self) -> Iterator[str]:
        """What the run leaves out of each dataset, and each one's share."""
        for key, source in self.sources.named.items():
            dataset, samples = source.dataset, self.training.members[key]
            yield from (f"note: {dataset.path}: {note}" for note in dataset.notes)
            unused = len(dataset) - len(source.training) - len(source.held_out)
            left_out = {
                "in neither the training nor the held-out split": unused,
                "too short or too long": len(source.training) - len(samples.episodes),
            }
            for reason, count in left_out.items():
                if count:
                    yield f"note: {dataset.path}: {count:,} of {len(dataset):,} episodes are {reason}"
            if key:
                yield f"{key}: {len(samples):,} clips, {self.training.shares[key]:.1%} of the samples"
        if self._damaged:
            yield f"warning: training episodes skipped: {len(self._damaged):,}, such as {self._damaged[0]}"

    def _probe(self, part: slice) -> None:
        sides = [self.training, self._held_out] if self._held_out else [self.training]
        for clips in (member for side in sides for member in side.members.values()):
            probed = clips.episodes[:: len(clips.episodes) // _PROBED_EPISODES + 1][part]
            for episode, error in unopenable(clips.dataset, probed, clips.cameras):
                raise DatasetError(f"{blame(episode, error)} {_OR_SKIP}") from error


class DatasetRecipe(Recipe):
    """A recipe that trains on the datasets of `[data]`, which its `open_data` opens as `data`."""

    data: RunData[Any]

    def __init__(self, config: Config) -> None:
        self.config = config

    def check_data(self, assets: Assets, *, resuming: bool) -> None:
        self.data.check_against(assets, resuming=resuming)

    def prepare_from(self, earlier: Assets) -> Assets:
        return self.data.assets_after(earlier)

    def check_skipped(self, causes: Mapping[str, int]) -> None:
        self.data.check_skipped(causes)

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float | None:
        def losses(batch: Batch) -> list[float]:
            generators = generators_for("held out", positions=batch["number"].tolist())
            return self.loss(model, batch, generators).tolist()

        count = self.data.held_out_count
        return float(np.mean(spread(count, self._held_out_sample, losses))) if count else None

    @abstractmethod
    def _held_out_sample(self, number: int) -> Batch:
        """A sample as `loss` takes it, with its `number`, which training samples lack."""
