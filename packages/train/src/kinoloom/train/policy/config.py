"""The settings of any recipe that trains on windows of frames and actions, and of any policy."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ..config import Config, Section
from ..config.limits import MOST_ACTIONS, CountOrZero, Names, Processes, Seed
from .actions import ActionChunks, Actions

_CLIP_RULES = ("long", "short", "min_frames", "max_frames", "max_share", "max_stretch", "max_crop")


class Inputs(Section):
    cameras: Names = ()
    """The keys of an observation that hold the cameras, where names do not tell; nested ones as "a/b"."""
    state: Names = ()
    """The keys of an observation that, side by side, hold the state."""
    fit: Literal["whole", "crop", "stretch"] = "whole"
    """A picture must have its camera's "whole" shape, or be padded with black. For one of any other shape,
    "crop" takes its centre, and "stretch" undoes a resizing that did not keep the shape."""
    instruction: str | None = None
    """The instruction for observations that bring none."""
    robot: str | None = None
    """The member of `data.mix` to act as; by default the only one with actions."""


class RolloutSettings(Section):
    env: str | None = None
    """A benchmark, a gymnasium id, or "module:id" to import it first. Tabletop episodes have their own."""
    options: dict[str, Any] = Field(default_factory=dict, max_length=1000)
    """Arguments of `gymnasium.make`, or a benchmark's `size`, and LIBERO's `mirrored`."""
    episodes: CountOrZero | None = None
    """How many closed-loop episodes to run, over all tasks; by default a benchmark's standard, or 100."""
    seed: Seed = 1_000_000
    """The seed of the first episode; the others count on from it."""
    max_steps: int = Field(default=1000, gt=0, le=10**7)
    """The most steps in an episode, for environments that never end one."""
    execute: int | None = Field(default=None, gt=0, le=MOST_ACTIONS)
    """The actions of a chunk to carry out before looking again, here or on a robot; by default, half."""
    success: Literal["any", "last"] | None = None
    """The step whose flag of success counts; by default any for `success`, and the last for `is_success`."""
    clip: bool = False
    """Clip actions to the environment's declared bounds, for one that refuses others."""
    together: int = Field(default=25, gt=0, le=4096)
    """Environments that each rank runs at once."""
    workers: Processes | None = None
    """Each rank's simulator processes, or 0 for none; by default its cores, and none for a plain id."""


class WindowConfig(Config):
    """The config of a recipe whose sample is a window about one step of an episode."""

    actions: Actions = Actions()

    @model_validator(mode="after")
    def _has_a_fixed_time_step(self) -> Self:
        if self.data.buckets or self.data.bucket_block:
            raise ValueError(
                "this recipe's windows have one shape; remove data.buckets and data.bucket_block"
            )
        for member in self.data.members().values():
            rules = [rule for rule in _CLIP_RULES if getattr(member, rule) is not None]
            if member.start_every not in (None, 1):
                rules.append("start_every")
            if rules:
                raise ValueError(
                    f"data.{rules[0]} has no effect, as actions need a window at every step; remove it"
                )
        return self


class PolicyConfig(WindowConfig):
    """The config of a policy. Add its model's own sections, and add those to `model_keys`."""

    model_keys: ClassVar[tuple[str, ...]] = ("recipe", "actions", "data.size", "data.fps")

    actions: ActionChunks = ActionChunks()
    inputs: Inputs = Inputs()
    rollout: RolloutSettings = RolloutSettings()

    @property
    def executed(self) -> int:
        """How many actions of each chunk are carried out."""
        return self.rollout.execute or max(self.actions.chunk // 2, 1)

    @property
    def learns_without_instruction(self) -> bool:
        """Whether training shows some samples with the empty instruction in place of their own."""
        return False

    @model_validator(mode="after")
    def _rollouts_and_members_fit(self) -> Self:
        if (self.rollout.execute or 0) > self.actions.chunk:
            raise ValueError(f"rollout.execute is longer than a chunk; use at most {self.actions.chunk}")
        for name in (*self.actions.mix, *filter(None, [self.inputs.robot])):
            if name not in self.data.mix:
                raise ValueError(f"data.mix has no member {name!r}; correct actions.mix or inputs.robot")
        return self
