from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from ..config import Section
from ..recipes.wan.config import WanI2VConfig

if TYPE_CHECKING:
    from ..recipes.base import Recipe

_CLIP_RULES = ("long", "short", "min_frames", "max_frames", "source_fps")


class Actions(Section):
    normalize: Literal["quantile", "mean_std", "min_max"] = "quantile"
    """How the state and actions are scaled, by the statistics of the training episodes."""


class Relative(Section):
    relative: tuple[NonNegativeInt, ...] = ()
    """The dimensions of the actions that are learned as differences from the same ones of the state."""


class Chunks(Relative, Actions):
    chunk: PositiveInt = 16
    """Actions in a chunk, at the dataset's own rate."""
    mix: dict[str, Relative] = Field(default_factory=dict)
    """For a member of `data.mix`, its own `relative`."""
    video_weight: NonNegativeFloat = 1.0
    """Of the video's loss beside that of the actions. With 0, the model sees and makes no future frames."""


class Inputs(Section):
    cameras: tuple[str, ...] = ()
    """The keys of an observation that hold the cameras, where names do not tell; nested ones as "a/b"."""
    state: tuple[str, ...] = ()
    """Those that, side by side, hold the state."""
    instruction: str | None = None
    """The instruction for observations that bring none."""
    robot: str | None = None
    """The member of `data.mix` to act as; by default the only one with actions."""


class Rollout(Section):
    env: str | None = None
    """A gymnasium id, or "module:id" to import it first. Tabletop episodes have their own by default."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `gymnasium.make`."""
    episodes: NonNegativeInt = 100
    """How many to run."""
    seed: NonNegativeInt = 1_000_000
    """That of the first episode; the others count on from it."""
    max_steps: PositiveInt = 1000
    """For environments that never end an episode."""
    execute: PositiveInt | None = None
    """The actions of a chunk to carry out before looking again; by default, half."""
    together: PositiveInt = 25
    """Environments that each rank runs at once."""


class ActingConfig(WanI2VConfig):
    takes_clips: ClassVar = False

    actions: Actions = Actions()

    @property
    def frames_of_work(self) -> int:
        """The length of a clip with as many tokens as a sample."""
        return self.data.frames

    @model_validator(mode="after")
    def _fixed_time_step(self) -> Self:
        members = self.data.members().values()
        for rule in _CLIP_RULES:
            if any(getattr(member, rule) is not None for member in members):
                raise ValueError(
                    f"data.{rule} has no effect, as actions need a window at every step; remove it"
                )
        if any((member.start_every or 1) > 1 for member in members):
            raise ValueError(
                "data.start_every has no effect, as actions need a window at every step; remove it"
            )
        if self.flow.goal or self.flow.history > 1 or self.pretrained.expert or self.flow.noise_range:
            raise ValueError(
                "this recipe starts from one frame and learns all noise levels; "
                "remove flow.goal, flow.history, flow.noise_range and pretrained.expert"
            )
        if self.cache.latents:
            raise ValueError("this recipe encodes as it trains; remove cache.latents")
        return self


class WanWorldConfig(ActingConfig):
    """From a frame and a sequence of actions to the video that follows."""

    model_keys: ClassVar = (*WanI2VConfig.model_keys, "actions", "data.frames", "data.size", "data.fps")

    def build(self) -> "Recipe":
        from ..recipes.wan.world import WorldRecipe

        return WorldRecipe(self)


class WanPolicyConfig(ActingConfig):
    """From a frame, the state and an instruction to a chunk of actions, and the video that they bring."""

    model_keys: ClassVar = WanWorldConfig.model_keys

    actions: Chunks = Chunks()
    inputs: Inputs = Inputs()
    rollout: Rollout = Rollout()

    @property
    def frames_of_work(self) -> int:
        """The chunk is one more latent frame."""
        return (self.data.frames if self.actions.video_weight else 1) + self.codec.stride[0]

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if (self.rollout.execute or 0) > self.actions.chunk:
            raise ValueError(f"rollout.execute is longer than a chunk; use at most {self.actions.chunk}")
        if self.sampling.history_guidance:
            raise ValueError("sampling.history_guidance has no effect on a policy; remove it")
        for name in (*self.actions.mix, *filter(None, [self.inputs.robot])):
            if name not in self.data.mix:
                raise ValueError(f"data.mix has no member {name!r}; correct actions.mix or inputs.robot")
        return self

    def build(self) -> "Recipe":
        from ..recipes.wan.policy import PolicyRecipe

        return PolicyRecipe(self)
