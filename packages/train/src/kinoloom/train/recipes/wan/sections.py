"""The sections that the Wan recipes add to a config."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ...config import Section
from ...config.data import Cache
from ...config.limits import MOST_ACTIONS, Count, CountOrZero, Steps, Weight, Width

_MOST_STEPS = 10_000
_Level = Annotated[float, Field(ge=0, le=1)]
_Shift = Annotated[float, Field(ge=0.001, le=1000)]
_Stride = Annotated[int, Field(gt=0, le=128)]
_FeedForward = Annotated[int, Field(gt=0, le=4 * 65_536)]

FirstFrame = Literal["replace", "concat", "replace_padded"]
Preset = Literal[
    "wan2.1-t2v-1.3b",
    "wan2.1-t2v-14b",
    "wan2.1-i2v-14b",
    "wan2.2-ti2v-5b",
    "wan2.2-t2v-a14b",
    "wan2.2-i2v-a14b",
]


class PretrainedSettings(Section):
    hub: str | None = None
    """A Wan model on the Hugging Face Hub, in the official or the diffusers layout, to start from."""
    revision: str | None = None
    """The branch, tag or commit of `pretrained.hub`."""
    path: Path | None = None
    """A folder that holds a Wan model, in either layout. It is used in place of `pretrained.hub`."""
    transformer: Path | None = None
    """A folder or file of other weights for the pretrained transformer, such as a fine-tune."""
    expert: Literal["high", "low"] | None = None
    """Which of Wan 2.2 A14B's two transformers to train: that for "high" noise levels or for "low"."""
    encoders_only: bool = False
    """Take only the VAE, umT5 and CLIP, and start the transformer from random weights."""
    vae_precision: Literal["auto", "float32"] = "auto"
    """With "auto", the VAE encodes in the precision of `train.precision`. It always decodes in float32."""

    @property
    def has_encoders(self) -> bool:
        return self.path is not None or self.hub is not None

    @property
    def has_weights(self) -> bool:
        return self.has_encoders and not self.encoders_only


class TransformerSettings(Section):
    preset: Preset | None = None
    """The sizes of a published model, such as "wan2.1-t2v-1.3b". Pretrained weights must have them."""
    dim: Width = 128
    """The width of a transformer that has neither a preset nor pretrained weights."""
    ffn_dim: _FeedForward = 256
    """The width inside the transformer's feed-forward layers."""
    num_heads: int = Field(default=4, gt=0, le=1024)
    """The number of attention heads."""
    num_layers: int = Field(default=4, gt=0, le=1024)
    """The number of transformer blocks."""
    clip: bool = False
    """Whether the transformer attends to features of the first frame too."""
    first_frame: FirstFrame | None = None
    """Given frames "replace" their noisy latents, or come in side channels ("concat"), or replace them
    beside side channels of zeros ("replace_padded"). By default as the weights were trained, or "replace"."""
    prediction: Literal["velocity", "clean"] = "velocity"
    """What a new transformer's head gives. "clean" latents let a narrow one take many codec channels."""
    position_embedding: bool = False
    """Whether a new transformer learns an embedding of each token's position in the picture."""
    first_frame_skip: bool = False
    """Whether each token of the first frame is added to those at its position in the later frames."""
    stem: tuple[Width, ...] = Field(default=(), max_length=16)
    """The widths of 3 x 3 convolutions before a new transformer's patches, which learn shapes sooner."""


class LoraSettings(Section):
    rank: int = Field(default=0, ge=0, le=8192)
    """Freeze the pretrained weights, and train adapters of this rank in every block; 0 trains all weights."""
    alpha: float | None = Field(default=None, gt=0, le=100_000)
    """Adapters are scaled by `alpha / rank`; by default, by 1."""


class Codec(Section):
    channels: Width = 16
    """Principal components kept for each patch, by the codec that stands in for a pretrained VAE."""
    stride: tuple[_Stride, _Stride, _Stride] = (4, 8, 8)
    """[frames, height, width] of video for each latent pixel."""
    clips: Count = 256
    """How many training clips the codec is fitted to."""
    persistence: bool = False
    """Code later frames as differences from the part of the first that tends to stay, which is fitted for
    each pixel, rather than from all of it."""


class Augment(Section):
    shift: float = Field(default=0.0, ge=0, le=0.5)
    """Move each training clip at random, by up to this share of its sides. Its edges are repeated."""
    below_episodes: Steps | None = None
    """Shift clips only in a run with fewer training episodes than this, which would learn them by heart."""


class Text(Section):
    width: int = Field(default=64, gt=0, le=16_384)
    """The size of a word's embedding, where there is no pretrained umT5."""
    length: int = Field(default=16, gt=0, le=4096)
    """Tokens for an instruction, without umT5: its words and one to end it. Further words share the last."""
    dropout: float = Field(default=0.0, ge=0, le=1)
    """The share of samples trained without their instruction, which text guidance needs."""


class Flow(Section):
    shift: _Shift | None = None
    """Above 1, training sees more of the high noise levels. By default that of the published model, or 3."""
    loss: Literal["squared", "huber"] = "squared"
    """The "squared" error, or the pseudo-"huber" loss of each latent pixel, which blurs less."""
    history: int = Field(default=1, gt=0, le=10_000)
    """Latent frames that are given rather than predicted; the first is the first video frame."""
    goal: bool = False
    """Whether the clip's last frame is given too."""
    noisy_history: float = Field(default=0.0, ge=0, le=1)
    """The share of samples whose history is noised too, which history guidance needs."""
    forcing: Literal["off", "independent", "rand_history"] = "off"
    """Diffusion forcing: an "independent" noise level for each latent frame, or with "rand_history", a
    history that is 1 to 5 latent frames longer in half of the samples."""
    noise_range: tuple[_Level, _Level] | None = None
    """The lowest and highest noise level to train. By default [0, 1], or that of `pretrained.expert`."""

    @field_validator("noise_range")
    @classmethod
    def _rising(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds is not None and bounds[0] >= bounds[1]:
            raise ValueError("must rise")
        return bounds


class Sampling(Section):
    solver: Literal["unipc", "euler"] = "unipc"
    """Second-order "unipc", or "euler"."""
    steps: int = Field(default=10, gt=0, le=_MOST_STEPS)
    """Steps from noise to video."""
    shift: _Shift | None = None
    """Above 1, more of the steps are at high noise levels. By default that of the published model, or 3."""
    schedule: Literal["official", "diffusers"] = "official"
    """The noise levels of Wan's "official" code, or those of the same solver in "diffusers"."""
    text_guidance: Weight = 0.0
    """The classifier-free guidance scale of the instruction, minus 1."""
    negative_text: str | None = None
    """The text that guidance steers away from; by default, the empty instruction."""
    history_guidance: Weight = 0.0
    """The guidance scale of the given frames, minus 1."""
    overlap: int | None = Field(default=None, gt=0, le=10_000)
    """How many frames of a long video's window are given to the next; by default, as many as in training."""
    clips: CountOrZero | None = None
    """The most held-out clips that evaluation samples a video for; by default all of `eval.clips`."""


class LatentCache(Cache):
    latents: bool | None = None
    """Encode clips and instructions once, before the first step. By default, where the encoders are
    pretrained and no clip is cut, cropped or shifted at random."""
    latents_dir: Path | None = None
    """The folder of latents, on a disk that all machines share; by default `latents` in `cache.dir`."""


class Expert(Section):
    dim: Width | None = None
    """The width of the action expert; by default the video model's, up to 1024."""
    ffn_dim: _FeedForward | None = None
    """The width inside the expert's feed-forward layers; by default four times its width."""
    states: int = Field(default=1, ge=1, le=64)
    """How many states the expert is given, one frame apart. The last is the present one."""
    steps_per_token: int = Field(default=1, gt=0, le=MOST_ACTIONS)
    """How many of a chunk's actions make one token. Fewer tokens are less work."""
    shift: _Shift = 5.0
    """The shift of the actions' noise levels, in training and in sampling."""
    loss: Literal["squared", "absolute"] = "squared"
    """The error of the clean actions. The "absolute" one is less apt to average two ways of doing a thing."""
    draws: int = Field(default=1, ge=1, le=64)
    """How many noisy versions of a chunk the expert learns from for each pass of the video model."""
    video_share: float = Field(default=1.0, ge=0.001, le=1)
    """The share of samples whose future frames are predicted. Their video loss counts that much more."""
    reads_future: float = Field(default=0.5, ge=0, le=1)
    """Of those, the share whose actions attend to the noisy future, which `sampling.imagine_steps` needs."""


class PolicyAugment(Augment):
    state_noise: float = Field(default=0.0, ge=0, le=10)
    """The deviation of noise on the normalized state. Relative actions then count from the noisy state."""


class PolicySampling(Sampling):
    imagine_steps: int = Field(default=0, ge=0, le=_MOST_STEPS)
    """How many of `sampling.steps` the future takes before the actions attend to it; 0 imagines none."""
    noise: float = Field(default=1.0, ge=0, le=1)
    """The deviation of the noise that actions start from. With 0, an observation always gives the same."""
    cache: bool = True
    """Compute the frames, text and state once for all steps. Without, the same actions take longer."""
