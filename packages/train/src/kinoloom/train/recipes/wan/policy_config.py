"""The settings of `wan_policy`."""

import pkgutil
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from ...config.limits import Weight
from ...policy.actions import ActionChunks
from ...policy.config import PolicyConfig
from .config import WanWithActionsConfig
from .sections import Expert, PolicyAugment, PolicySampling

if TYPE_CHECKING:
    from ..base import Recipe

_RECIPES = {
    "expert": "kinoloom.train.recipes.wan.expert_policy:ExpertPolicyRecipe",
    "shared": "kinoloom.train.recipes.wan.shared_policy:SharedPolicyRecipe",
}
_OF_THE_EXPERT = (
    *(f"expert.{name}" for name in Expert.model_fields),
    "augment.state_noise",
    "sampling.imagine_steps",
    "sampling.noise",
    "sampling.cache",
)


class ActionChunksWithVideo(ActionChunks):
    architecture: Literal["expert", "shared"] = "expert"
    """The actions have blocks of their own, an "expert", or go through the video's "shared" blocks."""
    video_weight: Weight = 1.0
    """The weight of the video's loss beside that of the actions. With 0, the model makes no future frames."""


class WanPolicyConfig(WanWithActionsConfig, PolicyConfig):
    """From frames, the state and an instruction to a chunk of actions, and the video that they bring."""

    model_keys: ClassVar = (
        *WanWithActionsConfig.model_keys,
        "expert.dim",
        "expert.ffn_dim",
        "expert.states",
        "expert.steps_per_token",
    )

    actions: ActionChunksWithVideo = ActionChunksWithVideo()
    expert: Expert = Expert()
    augment: PolicyAugment = PolicyAugment()
    sampling: PolicySampling = PolicySampling()

    def build(self) -> "Recipe":
        recipe: Recipe = pkgutil.resolve_name(_RECIPES[self.actions.architecture])(self)
        return recipe

    @property
    def takes_history(self) -> bool:
        return self.actions.architecture == "expert"

    @property
    def frames_of_work(self) -> int:
        """In shared blocks, the chunk of actions counts as one more latent frame."""
        frames = self.data.frames if self.actions.video_weight else self.given_frames
        return frames + (self.codec.stride[0] if self.actions.architecture == "shared" else 0)

    @property
    def learns_without_instruction(self) -> bool:
        return self.text.dropout > 0

    def check_trained_as(self, trained: Self) -> None:
        super().check_trained_as(trained)
        if self.sampling.imagine_steps and not (trained.actions.video_weight and trained.expert.reads_future):
            raise ValueError(
                "sampling.imagine_steps needs a policy that is trained with actions.video_weight and "
                "expert.reads_future above 0; remove it"
            )

    @model_validator(mode="after")
    def _suits_the_architecture(self) -> Self:
        if self.sampling.history_guidance:
            raise ValueError("sampling.history_guidance has no effect on a policy; remove it")
        if self.actions.architecture == "shared":
            for key in _OF_THE_EXPERT:
                section, name = getattr(self, key.partition(".")[0]), key.partition(".")[2]
                if getattr(section, name) != type(section).model_fields[name].default:
                    raise ValueError(
                        f'{key} has no effect with actions.architecture = "shared"; '
                        f"remove it, or --set {key}=none"
                    )
        if self.actions.chunk % self.expert.steps_per_token:
            raise ValueError(
                f"expert.steps_per_token = {self.expert.steps_per_token} does not divide "
                f"actions.chunk = {self.actions.chunk}; change one of the two"
            )
        return self

    @model_validator(mode="after")
    def _imagines_within_its_steps(self) -> Self:
        if (steps := self.sampling.imagine_steps) > self.sampling.steps:
            raise ValueError(f"sampling.imagine_steps = {steps} is too many; use at most sampling.steps")
        return self
