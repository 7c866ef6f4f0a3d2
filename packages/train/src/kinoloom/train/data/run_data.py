"""From the `data` and `cache` settings to training and held-out samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from kinoloom.data_io import Clip, DatasetError, FrameCache, Mixture, RandomCrop, Window
from kinoloom.data_io.identity import episode_names, number_digests, picture_digests
from kinoloom.data_io.sampling import MIN_BYTES, EpisodeSamples, NoClips, Use, blame
from kinoloom.runtime.terminal import say

from ..assets import Assets
from ..config import Config
from ..errors import cause_of
from ..recipes.base import Batch, Evaluation, Figure, Recipe, Spread, generators_for
from .by_shape import by_shape
from .damage import OR_SKIP, blamed, fault_of, is_over_share, require_share, skipped_so_far, without_pictures
from .members import SplitDataset
from .sources import Sources

S = TypeVar("S", Clip, Window)

RoundTrip = Callable[[NDArray[np.uint8]], NDArray[np.uint8]]
"""From [N, H, W, 3] frames to as many of the first as a codec has encoded and decoded."""

_UNKNOWN_FPS = 10.0
"""The rate that videos are played at when a dataset does not say its own."""


class RunData(ABC, Generic[S]):
    """The samples of a run. No episode gives both training and held-out ones."""

    def __init__(self, config: Config, part: slice, *, acting: bool = False, imitating: bool = False) -> None:
        """A recipe that is `acting` uses the actions, and one that is `imitating` learns to give them."""
        self._config, self._cache, self._is_main = config, None, not part.start
        if config.cache.frames_gb:
            room = max(round(config.cache.frames_gb * 1e9), MIN_BYTES)
            folder = config.cache.dir / "frames"
            try:
                self._cache = FrameCache(folder, room)
            except OSError as error:
                if self._is_main:
                    say(f"warning: {folder} cannot keep frames ({cause_of(error)}); set another cache.dir")
        self.sources: Sources = Sources(config, acting=acting, imitating=imitating)
        self._acting = acting
        self._earlier: set[str] = set()
        """The causes for which samples were replaced before a resume, and which may have been repaired."""
        self._mended: set[str] = set()
        self.damaged: dict[str, dict[int, str]] = {}
        """By member and number, the causes of the training episodes whose pictures cannot be read."""
        self._digests: dict[str, NDArray[np.uint64]] = {}
        self._take_samples()
        if self._is_main:
            for line in self._summary():
                say(line)

    def check_against(self, assets: Assets, *, resuming: bool) -> None:
        self._earlier = skipped_so_far(self._config)
        if self.sources.check_against(assets, resuming=resuming, skipped=self._earlier):
            if self.sources.other:
                self._fit_other_data(assets)
            self._take_samples()
        self._warn()

    def start_from(self, earlier: Assets) -> None:
        self.sources.start_from(earlier)
        self._take_samples()
        self._warn()

    def check_skipped(self, causes: Iterable[str]) -> None:
        """Hold each dataset's training side to its share of bad episodes."""
        share = self._config.data.skip_bad
        met = {cause: blamed(cause) for cause in causes if cause not in self._mended}
        for key, source in self.sources.named.items():
            place = f"{source.view.path}: "
            bad = {number: cause for cause, (number, _, rest) in met.items() if rest.startswith(place)}
            bad |= self.damaged[key]
            for number in list(bad) if is_over_share(source, "training", bad.values(), share) else ():
                if bad[number] in self._earlier and not self._is_still_bad(source, number):
                    self._mended.add(bad.pop(number))
            require_share(source, "training", bad.values(), share)

    def held_out_episodes(self) -> list[dict[str, Any]]:
        return [
            {"source": key, "episode": index, "name": names[index]}
            for key, source in self.sources.named.items()
            for names in [episode_names(source.view)]
            for index in sorted(source.held_out)
        ]

    def describe_held_out(self, evaluation: Evaluation) -> None:
        if self._held_out is not None:
            places = (self._held_out.locate(index) for index in self._chosen)
            evaluation.counts["held_out_episodes"] = len(
                {(id(each), each.episode_of(n)) for each, n in places}
            )
        if causes := self.sources.left_out():
            evaluation.figures["held_out_skipped"] = Figure(
                len(causes), "Held-out episodes that could not be read, and that no figure rests on."
            )
            evaluation.tables["held_out_skipped"] = [{"cause": cause} for cause in causes]

    def assets(self) -> Assets:
        return self.sources.assets()

    def assets_after(self, earlier: Assets) -> Assets:
        """The assets of a run that starts from the weights of one with the `earlier` assets."""
        return earlier | self.assets()

    @property
    def fps(self) -> float:
        rates = (source.dataset.fps for source in self.sources.named.values())
        return self._config.data.fps or next(filter(None, rates), _UNKNOWN_FPS)

    @abstractmethod
    def uses(self) -> Iterator[Use]:
        """What becomes of each episode on the training side."""

    def fixed_at(self, position: int, seed: int) -> S:
        """The sample at a position as the latent cache holds it: with no random cut or crop."""
        sample: S = self.training[self.training.index_at(position, seed)]
        return sample

    def key_of(self, sample: S, step: int) -> str:
        """Identifies the sample that starts at `step`, in any run on the same dataset."""
        return f"{self._digests[sample.source][sample.episode]:016x}:{step}"

    @property
    def held_out_count(self) -> int:
        return len(self._chosen)

    def held_out_members(self, numbers: Iterable[int]) -> dict[str, list[int]]:
        """For each member of a mixture of several, where its samples stand among these held-out `numbers`."""
        if self._held_out is None or len(self.sources.named) < 2:
            return {}
        found: dict[str, list[int]] = {key: [] for key in self.sources.named}
        for place, number in enumerate(numbers):
            found[self._held_out.source_of(self._chosen[number])].append(place)
        return found

    def held_out(self, number: int) -> S:
        assert self._held_out is not None
        sample: S = self._held_out[self._chosen[number]]
        if sample.skipped and self._note_unreadable(sample):
            say(f"replaced a held-out sample of {sample.skipped}")
        return sample

    def held_out_shape(self, number: int) -> tuple[int, ...]:
        """What the held-out samples of one batch must agree in."""
        return ()

    def _take_samples(self) -> None:
        named = self.sources.named
        self.training: Mixture[S] = self._mixed(
            {key: self._samples(source, source.training) for key, source in named.items()},
            {key: source.settings.weight for key, source in named.items()},
        )
        # A damaged episode gives a single sample, which a run may never draw.
        self.damaged = {
            key: self._unopenable(named[key], each) for key, each in self.training.members.items()
        }
        self.check_skipped(())
        self._digests = {
            key: number_digests(source.view).values ^ picture_digests(source.view, source.cameras)
            for key, source in named.items()
        }
        self.sources.unreadable = {key: {} for key in named}
        while self._take_held_out():
            pass

    def _take_held_out(self) -> bool:
        """Choose samples of the episodes that are not known to be bad. Returns whether more proved so."""
        data, unreadable, members, weights = self._config.data, self.sources.unreadable, {}, {}
        is_settled = True
        for key, source in self.sources.named.items():
            weight = source.settings.held_out_weight
            sound = [index for index in source.held_out if index not in unreadable[key]]
            if source.dataset.lengths[sound].any() and weight != 0:
                with suppress(NoClips):
                    members[key] = self._samples(source, sound)
                    weights[key] = weight or source.settings.weight
            found = self._unopenable(source, members[key]) if key in members else {}
            is_settled &= not found
            unreadable[key] |= found
            require_share(source, "held-out", unreadable[key].values(), data.skip_bad)
        if not is_settled:
            return True
        self._held_out: Mixture[S] | None = Mixture(members, weights) if members else None
        self._chosen: Sequence[int] = self._held_out.spread(self._config.eval.clips) if self._held_out else []
        # Each would be replaced by another, and so give a figure that counts some samples twice.
        tried = map(self._held_out.__getitem__, self._chosen) if self._held_out and data.skip_bad else ()
        return sum(self._note_unreadable(sample) for sample in tried if sample.skipped) > 0

    def _unopenable(self, source: SplitDataset, samples: EpisodeSamples[S]) -> dict[int, str]:
        causes = {}
        for index, error in without_pictures(source, samples.episodes):
            if not self._config.data.skip_bad:
                raise DatasetError(f"{blame(source.view[index], error)} {OR_SKIP}") from error
            causes[index] = f"{source.view[index]}: {error}"
        return causes

    def _note_unreadable(self, sample: S) -> bool:
        """Count the held-out episode that a sample stands in for. Returns whether it is new."""
        known, number = self.sources.unreadable[sample.source], blamed(sample.skipped)[0]
        is_new = number not in known
        known.setdefault(number, sample.skipped)
        require_share(
            self.sources.named[sample.source], "held-out", known.values(), self._config.data.skip_bad
        )
        return is_new

    def _is_still_bad(self, source: SplitDataset, number: int) -> bool:
        return number < len(source.view) and fault_of(source, number, numbers=self._acting) is not None

    def _warn(self) -> None:
        for source in self.sources.unrecognized if self._is_main else ():
            say(
                f"warning: the weights were trained on other data than {source.dataset.path}; if that has "
                "some of these episodes in another encoding, held-out figures will be too good"
            )
        for source in self.sources.named.values() if self._is_main else ():
            for side, absent in source.absent.items():
                if absent:
                    say(f"warning: {side} episodes lost: {len(absent):,}; {absent[0]}")

    def _fit_other_data(self, assets: Assets) -> None:
        """Read another dataset as the run with these assets read its own, or refuse it."""

    @abstractmethod
    def _samples(self, source: SplitDataset, episodes: list[int]) -> EpisodeSamples[S]: ...

    def _mixed(self, members: Mapping[str, Any], weights: Mapping[str, float]) -> Mixture[S]:
        return Mixture(members, weights, relative=self._config.data.weighting == "relative")

    def _without_samples(self, key: str) -> Mapping[str, int]:
        """How many of a member's training episodes give no sample, by reason."""
        return {}

    def _crop(self, rule: str | None) -> RandomCrop | None:
        data = self._config.data
        return RandomCrop(data.crop_scale, data.crop_ratio) if rule == "random" else None

    def _summary(self) -> Iterator[str]:
        """What the run leaves out of each dataset, and each one's share."""
        for key, source in self.sources.named.items():
            dataset, samples = source.dataset, self.training.members[key]
            yield from (f"note: {dataset.path}: {note}" for note in dataset.notes)
            unused = len(dataset) - len(source.training) - len(source.held_out)
            failed = 0 if self.sources.keeps_failed or dataset.failed is None else int(dataset.failed.sum())
            left_out = {
                "failures, which a policy imitates only with data.keep_failed": failed,
                "in neither the training nor the held-out split": unused - failed,
                **self._without_samples(key),
            }
            for reason, count in left_out.items():
                if count:
                    yield f"note: {dataset.path}: {count:,} of {len(dataset):,} episodes are {reason}"
            if key:
                yield f"{key}: {len(samples):,} clips, {self.training.shares[key]:.1%} of the samples"
        damaged = [cause for causes in self.damaged.values() for cause in causes.values()]
        for side, causes in (("training", damaged), ("held-out", self.sources.left_out())):
            if causes:
                yield f"warning: {side} episodes skipped: {len(causes):,}, such as {causes[0]}"


class DatasetRecipe(Recipe):
    """A recipe that trains on the datasets of `[data]`, which its `open_data` opens as `data`."""

    data: RunData[Any]
    _held_out_losses: Sequence[float] = ()
    """Those of each held-out sample, at the last measurement."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check_data(self, assets: Assets, *, resuming: bool) -> None:
        self.data.check_against(assets, resuming=resuming)

    def start_from(self, earlier: Assets) -> None:
        self.data.start_from(earlier)

    def held_out_episodes(self) -> list[dict[str, Any]]:
        return self.data.held_out_episodes()

    def describe_held_out(self, evaluation: Evaluation) -> None:
        self.data.describe_held_out(evaluation)
        for key, places in self.data.held_out_members(range(len(self._held_out_losses))).items():
            count = Figure(len(places), "The held-out samples of this member, by its held_out_weight.")
            evaluation.figures[f"held_out_samples/{key}"] = count
            if places:
                loss = float(np.mean([self._held_out_losses[place] for place in places]))
                evaluation.figures[f"held_out_loss/{key}"] = Figure(loss, "The loss on those samples.")

    def other_data(self) -> str:
        return self.data.sources.other

    def prepare_from(self, earlier: Assets) -> Assets:
        return self.data.assets_after(earlier)

    def check_skipped(self, causes: Mapping[str, int]) -> None:
        self.data.check_skipped(causes)

    def sample_at(self, position: int) -> Clip | Window:
        """What `samples` makes its sample at a position from. It needs open data alone."""
        if self.cache_folder() is not None:
            fixed: Clip | Window = self.data.fixed_at(position, self.config.run.seed)
            return fixed
        sample: Clip | Window = self.data.training.batch([position], self.config.run.seed)[0]
        return sample

    def augmentations(self) -> dict[str, float]:
        """For a preview, the settings by which `loss` changes a training sample at random."""
        return {}

    def round_trip(self, assets: Assets, device: torch.device, *, whole: bool) -> RoundTrip | None:
        """For a preview, any codec: that of the `assets`, or a new run's. `whole` asks for all frames."""
        return None

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float | None:
        def losses(batch: Batch) -> list[float]:
            generators = generators_for("held out", positions=batch["number"].tolist())
            return self.loss(model, batch, generators).tolist()

        shapes = list(map(self.data.held_out_shape, range(self.data.held_out_count)))
        self._held_out_losses = by_shape(spread, shapes, self._held_out_sample, losses)
        return float(np.mean(self._held_out_losses)) if shapes else None

    @abstractmethod
    def _held_out_sample(self, number: int) -> Batch:
        """A sample as `loss` takes it, with its `number`, which training samples lack."""
