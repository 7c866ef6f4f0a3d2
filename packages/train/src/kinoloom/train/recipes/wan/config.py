from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ...config import Config, Section

if TYPE_CHECKING:
    from ..base import Recipe


class Model(Section):
    dim: PositiveInt = 128
    """The width of the transformer."""
    ffn_dim: PositiveInt = 256
    """The width inside its feed-forward layers."""
    num_heads: PositiveInt = 4
    """Attention heads."""
    num_layers: PositiveInt = 4
    """Blocks."""


class Codec(Section):
    channels: PositiveInt = 16
    """Principal components kept for each patch."""
    stride: tuple[PositiveInt, PositiveInt, PositiveInt] = (4, 8, 8)
    """[frames, height, width] of video for each latent pixel."""
    clips: PositiveInt = 256
    """How many training clips the codec is fitted to."""


class Text(Section):
    width: PositiveInt = 64
    """The size of a word's embedding."""
    length: PositiveInt = 16
    """Tokens for an instruction: its words and one to end it. Further words are cut off."""
    dropout: float = Field(default=0.0, ge=0, le=1)
    """The share of samples trained without their instruction, which text guidance needs."""


class Flow(Section):
    shift: PositiveFloat = 3.0
    """Above 1, training sees more of the high noise levels."""
    history: PositiveInt = 1
    """Latent frames that are given rather than predicted; the first is the first video frame."""
    noisy_history: float = Field(default=0.0, ge=0, le=1)
    """The share of samples whose history is noised too, which history guidance needs."""


class Sampling(Section):
    solver: Literal["unipc", "euler"] = "unipc"
    """Second-order "unipc", or "euler"."""
    steps: PositiveInt = 10
    """Steps from noise to video."""
    shift: PositiveFloat = 3.0
    """Above 1, more of the steps are at high noise levels."""
    text_guidance: NonNegativeFloat = 0.0
    """The usual guidance scale, minus 1."""
    history_guidance: NonNegativeFloat = 0.0
    """The same for the given frames."""


class WanI2VConfig(Config):
    model_keys: ClassVar = ("recipe", "model", "codec", "text.width", "text.length", "flow.history")

    model: Model = Model()
    codec: Codec = Codec()
    text: Text = Text()
    flow: Flow = Flow()
    sampling: Sampling = Sampling()

    @property
    def given_frames(self) -> int:
        return 1 + (self.flow.history - 1) * self.codec.stride[0]

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        model, (step, rows, columns), frames = self.model, self.codec.stride, self.data.frames
        if model.dim % (2 * model.num_heads) or model.dim < 6 * model.num_heads:
            raise ValueError(
                f"model.dim = {model.dim} does not split into model.num_heads = {model.num_heads} heads "
                "of an even size of at least 6; change one of the two"
            )
        if (frames - 1) % step or frames <= self.given_frames:
            raise ValueError(
                f"data.frames = {frames} does not fit codec.stride and flow.history; "
                f"use {self.given_frames + step}, {self.given_frames + 2 * step}, ..."
            )
        if self.data.size[0] % (2 * rows) or self.data.size[1] % (2 * columns):
            raise ValueError(
                f"data.size = {list(self.data.size)} does not fit codec.stride; "
                f"use multiples of [{2 * rows}, {2 * columns}]"
            )
        if self.codec.channels > 3 * rows * columns:
            raise ValueError(
                f"codec.channels = {self.codec.channels} is too many; use at most {3 * rows * columns}"
            )
        return self

    def build(self) -> "Recipe":
        from .recipe import WanI2V

        return WanI2V(self)
