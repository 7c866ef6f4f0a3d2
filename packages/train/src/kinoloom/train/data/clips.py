"""A run's clips of video, for the recipes that need no actions."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kinoloom.data_io import Clip, Clips, DatasetError
from kinoloom.data_io.sampling import MOST_ENLARGED, Bucket, BucketedClips, BucketMixture, Use, evenly
from kinoloom.envs import SIMULATED_ROBOTS, Judge
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..config import Config
from ..config.data import Member
from ..errors import require_version
from .members import SplitDataset
from .rates import is_timed, require_rate
from .run_data import RunData

_ASSET, _VERSION = "buckets.json", 1
_LEAST_BLOCK = 16
_LIMITS = ("max_share", "max_stretch", "max_crop")
_RULES = {
    "camera",
    "long",
    "start_every",
    "short",
    "min_frames",
    "max_frames",
    "source_fps",
    "crop",
    *_LIMITS,
}
_PROBED_CAPTIONS = 64


class ClipData(RunData[Clip]):
    training: BucketMixture

    def __init__(self, config: Config, part: slice) -> None:
        batch = config.train.batch_size
        self._block = config.data.bucket_block or -(-_LEAST_BLOCK // batch) * batch
        super().__init__(config, part)
        if config.version > 1 and len(self.sources.named) > 1:
            self._require_captions()

    def assets(self) -> Assets:
        """A run keeps its block, so that it meets the same samples with another batch size."""
        block = json.dumps({"version": _VERSION, "block": self._block}).encode()
        return super().assets() | ({_ASSET: block} if len(self.training.bucket_shares) > 1 else {})

    def check_against(self, assets: Assets, *, resuming: bool) -> None:
        if resuming and _ASSET in assets and not self._config.data.bucket_block:
            stored = json.loads(assets[_ASSET])
            require_version(f"the {_ASSET} of {self._config.run.dir}", stored["version"], _VERSION)
            self._block = self.training.block = stored["block"]
        super().check_against(assets, resuming=resuming)

    def require_one_shape(self, position: int) -> None:
        """Refuse a batch size with which a step from this position on would have clips of two buckets."""
        batch = self._config.train.batch_size
        if len(self.training.bucket_shares) > 1 and (self._block % batch or position % batch):
            seen = f", and the {position:,} samples so far" if position else ""
            raise UsageError(
                f"with train.batch_size = {batch} a step would have clips of two shapes; use one that "
                f"divides data.bucket_block, which is {self._block} in this run{seen}"
            )

    def uses(self) -> Iterator[Use]:
        return self.training.uses()

    def fixed_at(self, position: int, seed: int) -> Clip:
        (part,) = self.training.parts([position], seed)
        assert isinstance(part.samples, Clips)
        return replace(part.samples.fixed_at(part.positions[0], part.seed), source=part.source)

    def held_out_shape(self, number: int) -> Bucket:
        assert self._held_out is not None
        clips, _ = self._held_out.locate(self._chosen[number])
        assert isinstance(clips, Clips) and clips.size
        return clips.num_frames, *clips.size

    @property
    def judge(self) -> Judge | None:
        """What tells whether a video follows its instruction, where the datasets' simulator has one."""
        robots = [SIMULATED_ROBOTS.get(source.dataset.robot) for source in self.sources.named.values()]
        judges = {robot.judge if robot else None for robot in robots}
        return judges.pop() if len(judges) == 1 else None

    def held_out_sample(self, number: int) -> dict[str, Any]:
        clip = self.held_out(number)
        return {
            "number": number,
            "frames": clip.frames,
            "task": clip.task,
            "key": self.key_of(clip, int(clip.steps[0])),
        }

    def _fit_other_data(self, assets: Assets) -> None:
        """A run with no `data.fps` learned motion at the rate of its own dataset."""
        data, rates, sources = self._config.data, self.sources.trained_rates, self.sources.named.values()
        is_plain = all(each.dataset.fps and not each.settings.source_fps for each in sources)
        if data.fps is None and len(rates) == 1 and is_plain:
            data = data.model_copy(update={"fps": next(iter(rates))})
            self._config = self._config.model_copy(update={"data": data})

    def _samples(self, source: SplitDataset, episodes: list[int]) -> BucketedClips:
        data, rules = self._config.data, clip_rules(source.settings, source.catalogue_rules)
        dataset = source.dataset
        require_rate(self._config, dataset, lambda: rules.get("source_fps") or is_timed(dataset))
        rules["crop"] = self._crop(rules.get("crop"))
        if self._config.version == 1:
            rules = dict.fromkeys(_LIMITS) | {"pictures": False} | rules
        return BucketedClips(
            dataset,
            data.shapes,
            fps=data.fps,
            episodes=episodes,
            cache=self._cache,
            skip_bad=data.skip_bad > 0,
            by_time=self._config.version > 1,
            **rules,
        )

    def _mixed(self, members: Mapping[str, Any], weights: Mapping[str, float]) -> BucketMixture:
        relative = self._config.data.weighting == "relative"
        return BucketMixture(members, weights, relative=relative, block=self._block)

    def _without_samples(self, key: str) -> Mapping[str, int]:
        return self.training.members[key].left_out()

    def _summary(self) -> Iterator[str]:
        yield from super()._summary()
        for key, source in self.sources.named.items():
            if capped := self.training.members[key].capped:
                yield f"note: {source.dataset.path}: long episodes that data.max_share holds back: {capped:,}"
            if small := self.training.members[key].blurred:
                yield (
                    f"warning: {source.dataset.path}: the pictures of {small:,} episodes are too small, and "
                    f"are enlarged over {MOST_ENLARGED} times; lower data.size"
                )
            if 0 < (share := _captioned(source)) < 1:
                yield f"note: {source.dataset.path}: about {1 - share:.0%} of the episodes have no caption"
        if len(shares := self.training.bucket_shares) > 1:
            yield "buckets: " + ", ".join(f"{list(bucket)} {share:.1%}" for bucket, share in shares.items())

    def _require_captions(self) -> None:
        bare = [key for key, source in self.sources.named.items() if not _captioned(source)]
        for key in bare if len(bare) < len(self.sources.named) else ():
            view = self.sources.named[key].view
            if (view.fact("manifest").value or {}).get("caption") != "":
                raise DatasetError(
                    f"data.mix.{key}: {view.path} has no captions, unlike other members, so "
                    f"{self.training.shares[key]:.0%} of the samples would have none; give it some, or to "
                    f'train on it so, set data.mix.{key}.caption = ""'
                )


def _captioned(source: SplitDataset) -> float:
    """The share of the training episodes that have a caption, by a sample of those that can be read."""
    found = []
    for index in evenly(source.training, _PROBED_CAPTIONS):
        with suppress(DatasetError):
            found.append(bool(source.dataset[index].task.strip()))
    return sum(found) / len(found) if found else 1.0


def clip_rules(member: Member, rules: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Clips` that a member sets, over the `rules` of its entry in the catalogue."""
    return rules | member.model_dump(include=_RULES, exclude_none=True)
