from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..encoders import resized
from ..flow import TIMESTEPS
from .block import Block, Float32Linear, LayerNorm, Linear, Wanted, modulate
from .cache import KVCache
from .config import WanConfig
from .context import Split
from .padding import collapse
from .positions import rotary_table, sinusoid
from .stem import Stem


class Denoised(NamedTuple):
    """What a pass gives. What was not asked for is None."""

    velocity: Tensor | None
    extra: Tensor | None
    cache: KVCache | None


class Head(nn.Module):
    def __init__(self, dim: int, outputs: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.modulation = nn.Parameter(torch.empty(1, 2, dim))
        self.head = Float32Linear(dim, outputs)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        """`time` is [B, T, 1, D], or has a row for each token."""
        shift, scale = (time[..., None, :] + self.modulation.float()).unbind(-2)
        out: Tensor = self.head(modulate(x, shift, scale, self.eps))
        return out


def embeddings(config: WanConfig, dim: int) -> tuple[nn.Sequential, nn.Sequential, nn.Sequential]:
    """The layers that embed a timestep, turn that into the blocks' modulation, and embed the text."""
    return (
        nn.Sequential(Float32Linear(config.freq_dim, dim), nn.SiLU(), Float32Linear(dim, dim)),
        nn.Sequential(nn.SiLU(), Float32Linear(dim, 6 * dim)),
        nn.Sequential(Linear(config.text_dim, dim), nn.GELU("tanh"), Linear(dim, dim)),
    )


class WanTransformer(nn.Module):
    """Predicts the flow velocity of a noisy latent video, with a timestep for each latent frame."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config = config
        dim, patch = config.dim, (1, *config.patch_size)
        self.stem = Stem(config.in_channels, config.stem) if config.stem else None
        self.patch_embedding = nn.Conv3d((config.in_channels, *config.stem)[-1], dim, patch, stride=patch)
        grid = config.position_grid
        self.position_embedding = None if grid is None else nn.Parameter(torch.empty(dim, *grid))
        self.time_embedding, self.time_projection, self.text_embedding = embeddings(config, dim)
        self.img_emb = None
        if (width := config.image_dim) is not None:
            layers = LayerNorm(width), Linear(width, width), nn.GELU(), Linear(width, dim), LayerNorm(dim)
            self.img_emb = nn.Sequential(OrderedDict(proj=nn.Sequential(*layers)))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.head = Head(dim, config.out_channels * patch[1] * patch[2], config.eps)
        self.group: dist.ProcessGroup | None = None
        self.reset_parameters()

    def split_context(self, group: "dist.ProcessGroup | None") -> None:
        """Share each clip's tokens among the ranks of `group`, or stop doing so.

        All of them must then call the model together, with the same inputs, and all get the whole output.
        The mean of their gradients is the gradient of one process.
        """
        self.group = group if group is not None and group.size() > 1 else None

    def reset_parameters(self) -> None:
        """The head starts at zero, and so does what it predicts."""
        reset(self)
        nn.init.zeros_(self.head.head.weight)
        if self.position_embedding is not None:
            nn.init.normal_(self.position_embedding)

    @staticmethod
    def random_weights(config: WanConfig) -> Iterator[tuple[str, Tensor]]:
        """A new model's tensors, made one block at a time, for a model too large to build whole."""
        small = WanTransformer(replace(config, num_layers=1))
        yield from small.state_dict().items()
        for number in range(1, config.num_layers):
            reset(block := Block(config))
            yield from block.state_dict(prefix=f"blocks.{number}.").items()

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        image: Tensor | None = None,
        *,
        text_rows: int | None = None,
    ) -> Tensor:
        """Return the float32 velocity, [B, out_channels, T, H, W].

        latents: [B, in_channels, T, H, W].
        timesteps: [B, T] or [B]; 0 is clean and 1000 is pure noise.
        text: [B, tokens, text_dim]. Padding rows are attended to like any other, as in the published models.
        image: [B, tokens, image_dim] CLIP features, if and only if the config has `image_dim`.
        text_rows: the most rows that any prompt has before its padding. It spares a wait for the device.
        """
        velocity = self.denoise(latents, timesteps, text, image, text_rows=text_rows).velocity
        assert velocity is not None
        return velocity

    def denoise(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        image: Tensor | None,
        *,
        text_rows: int | None = None,
        conditioning: Tensor | None = None,
        token_offsets: Tensor | None = None,
        extra: Tensor | None = None,
        past: KVCache | None = None,
        wanted: Wanted = "output",
    ) -> Denoised:
        """For models that wrap this one: the velocity, the tokens that `extra` led to, and the cache.

        conditioning: [B, T, dim], added to the embedded timesteps.
        token_offsets: [S, dim] or [B, T, S, dim], added to the S tokens of each frame.
        extra: [B, S, dim], added to a copy of the first frame that follows the video, with a timestep too.
        past: the frames before `latents`, which these attend to, but which do not attend to these.
        wanted: "cache" or "both" for a cache of `past` and `latents`. "cache" skips most of the last block.
        """
        config = self.config
        batch, _, frames, height, width = latents.shape
        rows, columns = config.patch_size
        length = frames + (extra is not None)
        if height % rows or width % columns:
            raise ValueError(f"latents of {height}x{width} do not split into patches of {rows}x{columns}")
        if timesteps.shape not in ((batch,), (batch, 1), (batch, length), (1, 1)):
            raise ValueError(
                f"timesteps must be [{batch}] or [{batch}, {length}], not {list(timesteps.shape)}"
            )
        if (image is None) != (self.img_emb is None):
            raise ValueError("give image features if and only if the model's config has image_dim")

        timesteps = timesteps.reshape(len(timesteps), -1)
        noisy, clean = latents[:, : config.out_channels], config.prediction == "clean"
        if clean:  # The head need not give the noise back, so pure noise is shown as zeros.
            sigmas = timesteps[:, None, :frames, None, None] / TIMESTEPS
            faded, side = noisy * (1 - sigmas), latents[:, config.out_channels :]
            latents = faded if noisy.shape == latents.shape else torch.cat([faded, side], dim=1)

        latents = latents if self.stem is None else self.stem(latents)
        # The convolution's stride is its kernel, so it is a linear layer on patches, which is faster.
        weight = self.patch_embedding.weight.flatten(1)
        patches = rearrange(latents, "b c t (h p) (w q) -> b t (h w) (c p q)", p=rows, q=columns)
        grid, start = (height // rows, width // columns), 0 if past is None else past.frames
        rotary = rotary_table((length, *grid), config.head_dim, latents.device, start)
        split = None if self.group is None else Split(self.group, patches.shape[2], config.num_heads)
        if split is not None:
            patches, rotary = split.own(patches, 2), split.own(rotary, 1)
        x = F.linear(patches.to(weight.dtype), weight, self.patch_embedding.bias).float()
        first = x[:, :1] if past is None else past.first
        if config.first_frame_skip:
            x = torch.cat([first, x[:, 1:] + first], dim=1) if past is None else x + first
        if self.position_embedding is not None:
            learned = resized(self.position_embedding, grid).flatten(1).T
            x = x + (learned if split is None else split.own(learned, 0))
        if token_offsets is not None:
            x = x + (token_offsets if split is None else split.own(token_offsets, token_offsets.ndim - 2))
        if extra is not None:
            x = torch.cat([x, x[:, :1] + (extra if split is None else split.own(extra, 1))[:, None]], dim=1)

        time = self.time_embedding(sinusoid(timesteps, config.freq_dim))
        time = time if conditioning is None else time + conditioning
        modulation = self.time_projection(time).view(len(time), -1, 1, 6, config.dim)
        text, text_bias = collapse(text, text_rows)
        text = self.text_embedding(text)
        image = None if self.img_emb is None else self.img_emb(image)
        layers = []
        for number, block in enumerate(self.blocks):
            of_block = "both" if wanted == "cache" and number < config.num_layers - 1 else wanted
            before = None if past is None else past.layers[number]
            x, kept = block(x, modulation, rotary, text, text_bias, image, split, before, None, of_block)
            layers.append(kept)
        cache = None if wanted == "output" else KVCache(tuple(layers), start + length, first)
        if wanted == "cache":
            return Denoised(None, None, cache)
        x, after = self.head(x[:, :frames], time[:, :frames, None]), x[:, frames:]
        if split is not None:
            x = split.gather(x)
            after = after if extra is None else split.gather(after)
        pattern = "b t (h w) (p q c) -> b c t (h p) (w q)"
        velocity: Tensor = rearrange(x, pattern, h=height // rows, p=rows, q=columns)
        if clean:
            velocity = (noisy - velocity) / sigmas.clamp(min=1 / TIMESTEPS)
        # FSDP hooks the backward pass onto the output, and in-place edits of a view would drop the hook.
        velocity = velocity.clone() if velocity._is_view() else velocity
        return Denoised(velocity, None if extra is None else after.flatten(1, 2), cache)


def reset(root: nn.Module) -> None:
    """Give the layers their first weights, as Wan does."""
    for module in root.modules():
        if isinstance(module, nn.Linear | nn.Conv3d):
            assert module.bias is not None
            nn.init.xavier_uniform_(module.weight.flatten(1))
            nn.init.zeros_(module.bias)
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
            module.reset_parameters()
        elif isinstance(module, Block | Head):
            nn.init.normal_(module.modulation, std=module.modulation.shape[-1] ** -0.5)
