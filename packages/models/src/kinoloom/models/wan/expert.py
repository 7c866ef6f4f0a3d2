"""An action expert, as in Fast-WAM: narrower Wan blocks that attend to a video model's keys and values."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..flow import TIMESTEPS
from .acting import Conditioning
from .block import Block, Float32Linear
from .cache import KeysValues, KVCache, Memo, once
from .config import WanConfig
from .context import Split
from .padding import collapse
from .positions import rotary_row, sinusoid
from .transformer import Head, embeddings, reset

_FROM_VIDEO = ("blocks.", "time_embedding.", "time_projection.", "text_embedding.")
_STATE_GAIN, _MOVEMENT_GAIN = 2.0, 8.0
"""A state between -1 and 1 gets about unit variance. Its movement is smaller, and so is enlarged more."""
_NEW_TIME_SCALE = 0.005
"""The embedding of Wan's timesteps turns once in six of them. To new weights, that is only noise."""


@dataclass(frozen=True)
class ExpertConfig:
    """The sizes of an action expert. It has as many blocks and heads as the video model."""

    dim: int
    ffn_dim: int
    steps: int
    """The actions in a chunk."""
    action_size: int
    state_size: int
    states: int = 1
    embodiments: int = 1
    steps_per_token: int = 1

    def __post_init__(self) -> None:
        if self.steps % self.steps_per_token:
            raise ValueError(f"steps_per_token = {self.steps_per_token} must divide steps = {self.steps}")

    @property
    def tokens(self) -> int:
        return self.steps // self.steps_per_token

    def flops(self, video: WanConfig, cached_tokens: int, text_tokens: int, versions: int = 1) -> int:
        """As `WanConfig.flops`, less the few products that grow with the robot's state and actions."""
        dim, tokens = self.dim, versions * self.tokens
        attention = 2 * video.dim * tokens * (cached_tokens + tokens + text_tokens)
        block = dim * (tokens * (6 * video.dim + 2 * self.ffn_dim) + 2 * text_tokens * video.dim) + attention
        embeddings = text_tokens * (video.text_dim + dim) + versions * (
            video.freq_dim + video.text_dim + 8 * dim
        )
        return 2 * (video.num_layers * block + dim * embeddings)


class NoisyActions(NamedTuple):
    """N independent, noisy versions of each sample's chunk, which share one pass of the video model."""

    actions: Tensor
    """[B, N, steps, action_size]."""
    timesteps: Tensor
    """[B, N, tokens], or [B, N, 1] where the tokens share one."""
    state: Tensor
    """[B, N, states, state_size], the present one last."""
    embodiment: Tensor
    """[B]."""
    step: int | None = None
    """A sampler's step. `timesteps` then has those of all its steps along one more axis, in front."""


class _Context(NamedTuple):
    """What the expert is given that depends on neither the noisy actions nor the sampler's step."""

    state: Tensor
    signal_share: Tensor
    """This, `time` and `modulation` have an axis for the steps in front."""
    time: Tensor
    modulation: Tensor
    rotary: Tensor | None
    text: Tensor
    text_bias: Tensor | None
    past: list[KeysValues]
    bias: Tensor | None


class ActionExpert(nn.Module):
    """Gives the clean actions of noisy ones. Each block attends to the cache of the same block of the video.

    With `meta`, the layers that `resized_weights` gives are left on the meta device.
    """

    def __init__(
        self, video: WanConfig, config: ExpertConfig, grid: tuple[int, int], *, meta: bool = False
    ) -> None:
        super().__init__()
        self.video_config, self.config, self.grid, dim = video, config, grid, config.dim
        self._time_scale = 1.0 if meta else _NEW_TIME_SCALE
        of_block = replace(video, ffn_dim=config.ffn_dim, image_dim=None)
        with torch.device("meta" if meta else torch.get_default_device()):
            self.time_embedding, self.time_projection, self.text_embedding = embeddings(video, dim)
            self.blocks = nn.ModuleList(Block(of_block, dim) for _ in range(video.num_layers))
        numbers, state = config.steps_per_token * config.action_size, config.states * config.state_size
        self.action_in = Float32Linear(numbers + state, dim)
        self.head = Head(dim, numbers, video.eps)
        reset(self)
        nn.init.zeros_(self.head.head.weight)
        self.conditioning = Conditioning(state + video.text_dim, config.embodiments, dim)
        self.position_embedding = nn.Parameter(torch.randn(config.tokens, dim) / 2)
        self.coordinates = nn.Parameter(torch.randn(video.num_layers, 2, video.dim))
        """What a patch's row and column add to its values. Attention then tells where it looked."""

    def forward(
        self,
        noisy: NoisyActions,
        text: Tensor,
        cache: KVCache,
        *,
        visible: Tensor | None = None,
        text_rows: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        memo: Memo | None = None,
    ) -> Tensor:
        """[B, N, steps, action_size]. `visible`, [B, tokens], is false for the cache's tokens to ignore.

        Calls that differ only in the actions and the `step` may share a `memo`.
        """
        step = noisy.step or 0
        split = None if group is None else Split(group, self.config.tokens, self.video_config.num_heads)
        state, signal_share, time, modulation, rotary, text, text_bias, past, bias = once(
            memo, self, lambda: self._context(noisy, text, cache, visible, text_rows, split)
        )
        time, modulation = time[step], modulation[step]
        signal = noisy.actions.reshape(*state.shape[:3], -1) * signal_share[step]
        x = self.action_in(torch.cat([signal, state], dim=3)) + self.position_embedding
        x = x if split is None else split.own(x, 2)
        for block, before in zip(self.blocks, past, strict=True):
            x, _ = block(x, modulation, rotary, text, text_bias, None, split, before, bias, "output", memo)
        x = self.head(x, time)
        return (x if split is None else split.gather(x)).reshape(noisy.actions.shape).clone()

    def _context(
        self,
        noisy: NoisyActions,
        text: Tensor,
        cache: KVCache,
        visible: Tensor | None,
        text_rows: int | None,
        split: Split | None,
    ) -> _Context:
        head_dim, tokens, device = self.video_config.head_dim, self.config.tokens, text.device
        versions, present = noisy.state.shape[1], noisy.state[:, :, -1:]
        state = torch.cat(
            [_MOVEMENT_GAIN * (noisy.state[:, :, :-1] - present), _STATE_GAIN * present], dim=2
        ).flatten(2)
        pooled = F.layer_norm(text.float().sum(1), text.shape[2:])[:, None].expand(-1, versions, -1)
        conditioning = self.conditioning(torch.cat([state, pooled], dim=2), noisy.embodiment)
        timesteps = noisy.timesteps[None] if noisy.step is None else noisy.timesteps
        time = self.time_embedding(sinusoid(self._time_scale * timesteps, self.video_config.freq_dim))
        time = time + conditioning[:, :, None]
        rotary = rotary_row(tokens, head_dim, device)
        sides = (torch.linspace(-1, 1, side, device=device) for side in self.grid)
        places = torch.cartesian_prod(*sides).repeat(cache.tokens // (self.grid[0] * self.grid[1]), 1)
        places = (places[:, :, None] * self.coordinates[:, None]).sum(2).unflatten(2, (-1, head_dim))
        if split is not None:
            rotary, places = None if rotary is None else split.own(rotary, 1), split.own(places, 2)
            time = split.own(time.expand(-1, -1, -1, tokens, -1), 3)
        text, text_bias = collapse(text, text_rows)
        return _Context(
            state[:, :, None].expand(-1, -1, tokens, -1),
            1 - timesteps[..., None] / TIMESTEPS,  # The head need not give the noise back, so it sees zeros.
            time,
            self.time_projection(time).unflatten(4, (6, -1)),
            rotary,
            self.text_embedding(text),
            text_bias,
            [(k, v + place.to(v.dtype)) for (k, v), place in zip(cache.layers, places, strict=True)],
            _bias(versions, tokens, cache.tokens, visible, device),
        )

    def resized_weights(self, video: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The first weights that follow from a video model's, whose axes are resized linearly.

        A matrix that has fewer inputs grows by the root of their ratio, so that its outputs keep their size.
        """
        shapes = {name: each.shape for name, each in self.named_parameters() if name.startswith(_FROM_VIDEO)}
        for name, weight in video:
            if (shape := shapes.get(name)) is None:
                continue
            parts = 6 if name.startswith("time_projection.") else 1  # Its outputs are six vectors.
            source, target = weight.float().unflatten(0, (parts, -1)), (parts, shape[0] // parts, *shape[1:])
            for axis, size in enumerate(target):
                if source.shape[axis] != size:
                    rows = source.movedim(axis, -1)
                    resized = F.interpolate(
                        rows.flatten(0, -2)[None], size, mode="linear", align_corners=True
                    )
                    source = resized.view(*rows.shape[:-1], size).movedim(-1, axis)
            yield (
                name,
                source.reshape(shape) * ((weight.shape[1] / shape[1]) ** 0.5 if len(shape) == 2 else 1),
            )


def _bias(
    versions: int, tokens: int, cached: int, visible: Tensor | None, device: torch.device
) -> Tensor | None:
    """[B or 1, 1, queries, keys]: a token attends to the visible cache, and to its version of the chunk."""
    if versions == 1 and visible is None:
        return None
    version = torch.arange(versions * tokens, device=device) // tokens
    allowed = F.pad(version[:, None] == version, (cached, 0), value=True)[None]
    if visible is not None:
        allowed = allowed & F.pad(visible, (0, versions * tokens), value=True)[:, None]
    return allowed.float().log()[:, None]
