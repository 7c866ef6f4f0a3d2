"""Wan with actions: as a world model that is given them, and as a policy that makes them.

Both wrap a `WanTransformer`. What they add to its input starts at zero. Robots with fewer dimensions than
the model leave the rest at zero, and `embodiment`, [B], says which of them each sample is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..flow import TIMESTEPS
from .block import Float32Linear, Linear
from .transformer import WanTransformer


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def linear_positions(grid: tuple[int, int], dim: int) -> Tensor:
    """[S, dim], linear in each patch's row and column."""
    return torch.cartesian_prod(*(torch.linspace(-1, 1, side) for side in grid)) @ torch.randn(2, dim)


class Conditioning(nn.Module):
    """Numbers of one robot, [B, T, size], as an addition to each frame's timestep embedding."""

    def __init__(self, size: int, embodiments: int, dim: int) -> None:
        super().__init__()
        self.embodiments = embodiments
        self.up, self.down = Float32Linear(size + embodiments, dim), _zeroed(Float32Linear(dim, dim))

    def forward(self, values: Tensor, embodiment: Tensor) -> Tensor:
        which = F.one_hot(embodiment, self.embodiments)[:, None].expand(-1, values.shape[1], -1)
        conditioning: Tensor = self.down(F.silu(self.up(torch.cat([values, which], dim=-1))))
        return conditioning


class WanWorld(nn.Module):
    """Predicts the video that follows from actions. Each latent frame is given those that lead to it.

    `grid` is the rows and columns of a frame's patches. Each also learns what the actions mean at its own
    position, since actions name positions and Wan's rotary positions are only relative.
    """

    def __init__(
        self, video: WanTransformer, grid: tuple[int, int], actions_per_frame: int, embodiments: int = 1
    ) -> None:
        super().__init__()
        self.video, dim = video, video.config.dim
        self.conditioning = Conditioning(actions_per_frame, embodiments, dim)
        self.position_embedding = nn.Parameter(linear_positions(grid, dim))
        self.action_in = Float32Linear(actions_per_frame, dim)
        self.action_at_position = nn.Sequential(
            nn.SiLU(), Linear(dim, dim), nn.SiLU(), _zeroed(Linear(dim, dim))
        )

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        *,
        actions: Tensor,
        embodiment: Tensor,
        image: Tensor | None = None,
    ) -> Tensor:
        """The velocity. `actions`, [B, steps, D], are shared out among all frames but the first."""
        by_frame = F.pad(actions.reshape(len(actions), latents.shape[2] - 1, -1), (0, 0, 1, 0))
        conditioning = self.conditioning(by_frame, embodiment)
        at_position = self.action_at_position(
            2 * self.action_in(by_frame)[:, :, None] + self.position_embedding
        )
        velocity = self.video.denoise(
            latents, timesteps, text, image, conditioning=conditioning, token_offsets=at_position
        ).velocity
        assert velocity is not None
        return velocity


class WanPolicy(nn.Module):
    """Denoises a video and a chunk of `steps` actions together.

    The chunk rides on one more frame of tokens, a copy of the first. Each of them proposes a whole chunk from
    its part of the picture, and a softmax over their match with the instruction and the state weighs them.
    The model gives clean actions rather than their velocity, as a chunk may have more numbers than a token
    could carry noise for.
    """

    def __init__(
        self,
        video: WanTransformer,
        grid: tuple[int, int],
        steps: int,
        action_size: int,
        state_size: int,
        embodiments: int = 1,
    ) -> None:
        super().__init__()
        self.video, dim = video, video.config.dim
        self.position_embedding = nn.Parameter(torch.zeros(grid[0] * grid[1], dim))
        self.conditioning = Conditioning(state_size + video.config.text_dim, embodiments, dim)
        self.action_position_embedding = nn.Parameter(linear_positions(grid, dim) / 2)
        self.action_query = _zeroed(Float32Linear(state_size + video.config.text_dim, dim))
        self.action_in = Float32Linear(steps * action_size + state_size, dim)
        self.action_out = _zeroed(Float32Linear(dim, 1 + steps * action_size))

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        *,
        actions: Tensor,
        state: Tensor,
        embodiment: Tensor,
        image: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The velocity of `latents`, and `actions`, [B, steps, D], cleaned. They have the last timestep."""
        # Pure noise would only drown the picture.
        signal = actions.flatten(1) * (1 - timesteps[:, -1:] / TIMESTEPS)
        extra = self.action_in(torch.cat([signal, state], dim=1))[:, None] + self.action_position_embedding
        pooled = torch.cat([state, F.layer_norm(text.float().sum(1), text.shape[2:])], dim=1)[:, None]
        conditioning = self.conditioning(pooled, embodiment)
        velocity, after, _ = self.video.denoise(
            latents,
            timesteps,
            text,
            image,
            conditioning=conditioning,
            token_offsets=self.position_embedding,
            extra=extra,
        )
        assert velocity is not None and after is not None
        extra = F.layer_norm(after, after.shape[2:])
        proposals, match = self.action_out(extra), (extra * self.action_query(pooled)).sum(2, keepdim=True)
        weights = (proposals[..., :1] + 1.5 * extra.shape[2] ** -0.5 * match).softmax(1)
        return velocity, (weights[..., None] * proposals[..., 1:].unflatten(2, actions.shape[1:])).sum(1)
