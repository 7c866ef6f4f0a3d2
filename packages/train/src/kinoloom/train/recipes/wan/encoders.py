"""A run's frozen encoders: pretrained ones, or stand-ins that need no download. Each loads on first use."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinoloom.data_io.sampling import fit_frames
from kinoloom.models import (
    HashedTextEncoder,
    ImageEncoder,
    PatchImageEncoder,
    PCACodec,
    Persistence,
    TextEncoder,
    VideoCodec,
    side_channels,
    to_device,
)

from ...assets import Assets
from ...distributed.compiling import allow_many_shapes
from ...distributed.precision import compute_dtype
from ...policy.config import WindowConfig
from ..pretrained import as_usage_errors
from .config import WanI2VConfig
from .pretrained_source import PretrainedSource
from .spec import ModelSpec

CODEC_ASSET = "codec.safetensors"
IMAGE_TOKENS = 257

_STAND_IN_VALUES = 1 << 19
"""The stand-in codec takes about this many numbers at once, which stay in the processor's cache."""
_VAE_PIXELS, _MOST_CLIPS = 2 * 480 * 832, 8
"""In bfloat16, the VAE takes clips whose first frames have this many pixels together, but no more clips."""
_PROMPTS_KEPT = 16

Encoded = dict[str, Tensor]
"""The `latents` of clips, and where the model takes them, their `side` channels and `image` features."""


def vae_dtype(config: WanI2VConfig, device: torch.device) -> torch.dtype:
    if config.pretrained.has_encoders and config.pretrained.vae_precision == "auto":
        return compute_dtype(config, device)
    return torch.float32


def clips_at_once(config: WanI2VConfig, device: torch.device) -> int:
    """How many clips the codec encodes together."""
    shapes = config.data.shapes
    if not config.pretrained.has_encoders:
        return max(_STAND_IN_VALUES // (3 * max(map(math.prod, shapes))), 1)
    if vae_dtype(config, device) == torch.float32:
        return 1
    return min(max(_VAE_PIXELS // max(height * width for _, height, width in shapes), 1), _MOST_CLIPS)


class Encoders:
    def __init__(
        self,
        config: WanI2VConfig,
        spec: ModelSpec,
        source: PretrainedSource,
        assets: Assets,
        device: torch.device,
    ) -> None:
        self._config, self._spec, self._source = config, spec, source
        self._fitted, self.device = assets.get(CODEC_ASSET, b""), device
        self._pretrained, self._text_dtype = config.pretrained.has_encoders, compute_dtype(config, device)
        self._embedded: dict[str, Tensor] = {}
        with as_usage_errors():
            for part in spec.digests.keys() - {"transformer"}:
                source.require_same(part, spec.digests[part])

    @cached_property
    def codec(self) -> VideoCodec:
        config = self._config
        if self._pretrained:
            with as_usage_errors():
                vae = self._source.model.vae().to(self.device)
            if (dtype := vae_dtype(config, self.device)) != torch.float32:
                if compiled := config.train.compile and self.device.type == "cuda":
                    allow_many_shapes()
                vae.speed_up_encoding(dtype, compiled=compiled)
            return vae
        return stand_in_codec(config, self._fitted).to(self.device)

    @cached_property
    def text(self) -> TextEncoder:
        if self._pretrained:
            with as_usage_errors():
                return self._source.model.text_encoder(self._text_dtype).to(self.device)
        text = self._config.text
        return HashedTextEncoder(text.width, text.length, whole=self._config.version > 1)

    @cached_property
    def image(self) -> ImageEncoder:
        if self._pretrained:
            with as_usage_errors():
                return self._source.model.image_encoder().to(self.device)
        return PatchImageEncoder()

    def load(self) -> None:
        """Load every encoder that the model needs now, rather than on first use."""
        _ = self.codec, self.text, self._spec.transformer.image_dim and self.image

    def release(self) -> None:
        """Give back the memory of the encoders that are loaded."""
        for name in ("codec", "text", "image"):
            vars(self).pop(name, None)
        torch.cuda.empty_cache()

    @cached_property
    def clip_key(self) -> str:
        """All that `clips` depends on, besides the pixels."""
        spec, config = self._spec, self._config
        codec = spec.digests.get("vae") or hashlib.sha256(self._fitted).hexdigest()
        image = spec.transformer.image_dim and spec.digests.get("image", "patches")
        side = spec.first_frame == "concat" and config.given_frames
        return repr((codec, spec.stride, image, side, config.flow.goal, vae_dtype(config, self.device)))

    @cached_property
    def text_key(self) -> str:
        """All that `embed` depends on, besides the words."""
        spec = self._spec
        stand_in = "hashed whole" if self._config.version > 1 else "hashed"
        encoder = (spec.digests["text"], self._text_dtype) if self._pretrained else stand_in
        return repr((encoder, spec.text_length, spec.transformer.text_dim))

    @property
    def bytes_per_clip(self) -> int:
        """The most bytes that `clips` gives for one clip."""
        sizes = self._spec.transformer
        channels = sizes.in_channels if self._spec.first_frame == "concat" else sizes.out_channels
        latents = channels * math.prod(self._spec.shape(self._config.at_largest()))
        return 4 * (latents + IMAGE_TOKENS * (sizes.image_dim or 0))

    def embed(self, prompts: Sequence[str]) -> Tensor:
        """[B, tokens, width]. The last few are cached, as a policy has one instruction at every step."""
        if not self._pretrained:
            return to_device(self.text.encode(prompts), self.device)
        rows = []
        for prompt in prompts:
            known = self._embedded.pop(prompt, None)
            self._embedded[prompt] = self.text.encode([prompt]) if known is None else known
            rows.append(self._embedded[prompt])
            if len(self._embedded) > _PROMPTS_KEPT:
                del self._embedded[next(iter(self._embedded))]
        return torch.cat(rows)

    def clips(self, frames: Tensor) -> Encoded:
        """What training needs of whole clips, [B, N, H, W, 3] uint8."""
        config, count = self._config, frames.shape[1]
        goal = frames[:, -1:] if config.flow.goal and count > 1 else None
        length = None if isinstance(config, WindowConfig) else count
        conditions = self.conditions(frames[:, : config.given_frames], goal, length)
        latents = self.latents(frames, goal if self._spec.replaces else None)
        if "side" in conditions:  # A policy's clip may end with the given frames.
            conditions["side"] = conditions["side"][:, :, : latents.shape[2]]
        return {"latents": latents} | conditions

    def latents(self, frames: Tensor, goal: Tensor | None = None) -> Tensor:
        """A goal is encoded by itself, as in sampling, where the frames before it are unknown."""
        count = clips_at_once(self._config, self.device)
        latents = torch.cat([self.codec.encode(to_video(some)) for some in frames.split(count)])
        return latents if goal is None else torch.cat([latents, self.latents(goal)], dim=2)

    def conditions(self, history: Tensor, goal: Tensor | None, length: int | None = None) -> Encoded:
        """What the model takes of a clip's first frames, and of its last, besides their latents.

        The clip has `length` frames, by default the config's.
        """
        conditions = {}
        if self._spec.transformer.image_dim:
            conditions["image"] = self.image.encode(history[:, 0])
        if self._spec.first_frame == "concat":
            frames = history.new_zeros(len(history), length or self._config.data.frames, *history.shape[2:])
            frames[:, : history.shape[1]] = history
            given = list(range(history.shape[1]))
            if goal is not None:
                frames[:, -1:] = goal
                given.append(-1)
            batches = frames.split(clips_at_once(self._config, self.device))
            conditions["side"] = torch.cat([side_channels(self.codec, to_video(b), given) for b in batches])
        return conditions


def fitted_codec(config: WanI2VConfig, clips: Callable[[], Iterable[NDArray[np.uint8]]]) -> bytes:
    """`clips` is called for each pass over them, since together they can be large."""

    def videos(size: tuple[int, int] | None = None) -> Iterator[Tensor]:
        for frames in clips():  # A lone picture is taken as a clip that stands still.
            video = to_video(torch.from_numpy(fit_frames(frames, size, None))[None])
            yield video if len(frames) > 1 else video.expand(-1, -1, 1 + config.codec.stride[0], -1, -1)

    persistence = Persistence(config.data.size) if config.codec.persistence else None
    if persistence is not None:
        persistence.fit(videos(config.data.size))
    codec = PCACodec(config.codec.channels, config.codec.stride, persistence)
    codec.fit(videos())
    return safetensors.torch.save(codec.state_dict())


def stand_in_codec(config: WanI2VConfig, fitted: bytes) -> PCACodec:
    state = safetensors.torch.load(fitted)
    kept = state.get("persistence.kept")
    persistence = None if kept is None else Persistence((kept.shape[1], kept.shape[2]))
    codec = PCACodec(config.codec.channels, config.codec.stride, persistence)
    codec.load_state_dict(state)
    return codec


def to_video(frames: Tensor) -> Tensor:
    """[B, N, H, W, 3] uint8 to [B, 3, N, H, W] in [-1, 1]."""
    return frames.float().div_(127.5).sub_(1).movedim(-1, 1)


def to_frames(video: Tensor) -> NDArray[np.uint8]:
    return ((video + 1) * 127.5).round().byte().movedim(1, -1).contiguous().cpu().numpy()
