"""A run's clips of video, for the recipes that need no actions."""

from typing import Any

from kinoloom.data_io import Clip, Clips
from kinoloom.envs import SIMULATED_ROBOTS, Judge

from ..assets import Assets
from ..config.data import Member
from .members import SplitDataset
from .rates import is_timed, require_rate
from .run_data import RunData


class ClipData(RunData[Clip]):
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

    def _samples(self, source: SplitDataset, episodes: list[int]) -> Clips:
        data, rules = self._config.data, clip_rules(source.settings, source.catalogue_rules)
        dataset = source.dataset
        require_rate(self._config, dataset, lambda: rules.get("source_fps") or is_timed(dataset))
        rules["crop"] = self._crop(rules.get("crop"))
        return Clips(
            dataset,
            data.frames,
            size=data.size,
            fps=data.fps,
            episodes=episodes,
            cache=self._cache,
            skip_bad=data.skip_bad > 0,
            by_time=self._config.version > 1,
            **rules,
        )


def clip_rules(member: Member, rules: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Clips` that a member sets, over the `rules` of its entry in the catalogue."""
    return rules | member.model_dump(exclude={"path", "name", "weight", "held_out_weight"}, exclude_none=True)
