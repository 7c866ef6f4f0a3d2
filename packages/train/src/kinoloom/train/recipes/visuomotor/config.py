from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from ...config import Section
from ...config.limits import LearningRate
from ...policy.config import PolicyConfig

_PATCH = 4
_Offsets = Annotated[tuple[Annotated[int, Field(ge=-1000, le=0)], ...], Field(min_length=1, max_length=64)]


class History(Section):
    frames: _Offsets = (0,)
    """The pictures that the policy sees, in steps from the present, such as [-2, 0]."""
    state: _Offsets = (-1, 0)
    """The states that the policy sees, likewise."""

    @field_validator("frames", "state")
    @classmethod
    def _up_to_the_present(cls, offsets: tuple[int, ...]) -> tuple[int, ...]:
        if list(offsets) != sorted(set(offsets)) or offsets[-1]:
            raise ValueError("the offsets must rise and end in 0")
        return offsets


class Encoder(Section):
    pretrained: str | Path | None = None
    """A published image model in place of the small network, such as "microsoft/resnet-18" or
    "facebook/dinov2-small": a name on the Hugging Face Hub, or a folder in transformers' layout."""
    width: int = Field(default=48, ge=1, le=2048)
    """The channels of the small network."""
    dilations: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(
        default=(1, 1, 2), min_length=1, max_length=64
    )
    """The small network has a convolution for each of these."""
    stride: int = Field(default=8, ge=_PATCH, le=32, multiple_of=_PATCH)
    """The pixels between the cells of the small network's feature map. 4 locates tiny objects better."""
    keypoints: int = Field(default=24, ge=0, le=1024)
    """The points that the policy locates in each picture. With 0 it is blind, as a baseline."""


class Head(Section):
    width: int = Field(default=192, ge=1, le=8192)
    """The width of the MLP."""
    depth: int = Field(default=3, ge=1, le=64)
    """The MLP's residual blocks."""
    proposals: int = Field(default=4, ge=1, le=64)
    """The chunks that the policy proposes, each for another way to go on. It acts on the likeliest."""


class Augment(Section):
    shift: float = Field(default=0.08, ge=0, lt=0.5)
    """Pictures are moved at random by up to this share of their sides, and their keypoints moved back."""
    state_noise: float = Field(default=0.025, ge=0, le=10)
    """Noise on the normalized state. Targets stay where they were, so the policy learns to steer back."""
    state_blur: float = Field(default=0.0, ge=0, le=10)
    """More noise on where the robot is, but not on how it moves or on the targets. It is for very few
    episodes, which the exact state would tell apart."""
    keypoint_noise: float = Field(default=0.02, ge=0, le=10)
    """Noise on the keypoints, where a picture spans -1 to 1."""
    draws: int = Field(default=4, ge=1, le=256)
    """How often each picture is used, with other noise. It is encoded once, so a draw costs little."""


class FineTuning(Section):
    encoder_lr: LearningRate = 3e-5
    """The peak learning rate of a pretrained encoder. `train.freeze = ["encoder"]` leaves it as it is."""


class VisuomotorConfig(PolicyConfig):
    """A compact policy: from any cameras, the state and an instruction to a chunk of actions."""

    recipe_class: ClassVar = "kinoloom.train.recipes.visuomotor.recipe:VisuomotorRecipe"
    fill_function: ClassVar = "kinoloom.train.recipes.visuomotor.filling:fill"
    model_keys: ClassVar = (*PolicyConfig.model_keys, "history", "encoder", "head")

    history: History = History()
    encoder: Encoder = Encoder()
    head: Head = Head()
    augment: Augment = Augment()
    fine_tuning: FineTuning = FineTuning()

    @model_validator(mode="after")
    def _encoder_fits(self) -> Self:
        if self.encoder.pretrained and not self.encoder.keypoints:
            raise ValueError("a policy with encoder.keypoints = 0 sees nothing; remove encoder.pretrained")
        if not self.encoder.pretrained and any(side % _PATCH for side in self.data.size):
            raise ValueError(
                f"data.size = {list(self.data.size)} is no whole number of patches; use multiples of {_PATCH}"
            )
        return self
