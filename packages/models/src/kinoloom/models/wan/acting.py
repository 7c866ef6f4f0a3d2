"""Wan with actions: as a world model that is told them, and as a policy that makes them.

Both wrap a `WanTransformer`. What they add to its input starts at zero. Robots with fewer dimensions than
the model leave the rest at zero, and `robots`, [B], says which of them each sample is.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..flow import TIMESTEPS, with_side
from ..sampling import Sampler
from ..solvers import SOLVERS
from .block import Float32Linear, Linear
from .transformer import WanTransformer


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _smooth_places(grid: tuple[int, int], dim: int) -> Tensor:
    """[S, dim], linear in each patch's row and column."""
    return torch.cartesian_prod(*(torch.linspace(-1, 1, side) for side in grid)) @ torch.randn(2, dim)


class _Cue(nn.Module):
    """Numbers of one robot, [B, T, size], as an addition to each frame's timestep embedding."""

    def __init__(self, size: int, robots: int, dim: int) -> None:
        super().__init__()
        self.robots, self.up, self.down = (
            robots,
            Float32Linear(size + robots, dim),
            _zeroed(Float32Linear(dim, dim)),
        )

    def forward(self, values: Tensor, robots: Tensor) -> Tensor:
        which = F.one_hot(robots, self.robots)[:, None].expand(-1, values.shape[1], -1)
        cue: Tensor = self.down(F.silu(self.up(torch.cat([values, which], dim=-1))))
        return cue


class WanWorld(nn.Module):
    """Predicts the video that follows from actions. Each latent frame is told those that lead to it.

    `grid` is the rows and columns of a frame's patches. Each also learns what the actions mean at its own
    place, since actions speak of places and Wan's rotary positions are only relative.
    """

    def __init__(
        self, video: WanTransformer, grid: tuple[int, int], actions_per_frame: int, robots: int = 1
    ) -> None:
        super().__init__()
        self.video, dim = video, video.config.dim
        self.cue = _Cue(actions_per_frame, robots, dim)
        self.places = nn.Parameter(_smooth_places(grid, dim))
        self.action_in = Float32Linear(actions_per_frame, dim)
        self.here = nn.Sequential(nn.SiLU(), Linear(dim, dim), nn.SiLU(), _zeroed(Linear(dim, dim)))

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        *,
        actions: Tensor,
        robots: Tensor,
        image: Tensor | None = None,
    ) -> Tensor:
        """As `WanTransformer`. `actions`, [B, steps, D], are shared out among all frames but the first."""
        by_frame = F.pad(actions.reshape(len(actions), latents.shape[2] - 1, -1), (0, 0, 1, 0))
        cue, here = (
            self.cue(by_frame, robots),
            self.here(2 * self.action_in(by_frame)[:, :, None] + self.places),
        )
        return self.video.denoise(latents, timesteps, text, image, cue=cue, places=here)[0]


class WanPolicy(nn.Module):
    """Denoises a video and a chunk of `steps` actions together.

    The chunk rides on one more frame of tokens, a copy of the first. Each of them proposes a whole chunk from
    its part of the picture, and a softmax over their match with the instruction and the state weighs them.
    The model gives clean actions rather
    than their velocity, as a chunk may have more numbers than a token could carry noise for.
    """

    def __init__(
        self,
        video: WanTransformer,
        grid: tuple[int, int],
        steps: int,
        action_size: int,
        state_size: int,
        robots: int = 1,
    ) -> None:
        super().__init__()
        self.video, dim = video, video.config.dim
        self.places = nn.Parameter(torch.zeros(grid[0] * grid[1], dim))
        self.cue = _Cue(state_size + video.config.text_dim, robots, dim)
        self.action_places = nn.Parameter(_smooth_places(grid, dim) / 2)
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
        robots: Tensor,
        image: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The velocity of `latents`, and `actions`, [B, steps, D], cleaned. They have the last timestep."""
        signal = actions.flatten(1) * (
            1 - timesteps[:, -1:] / TIMESTEPS
        )  # Pure noise would only drown the picture.
        extra = self.action_in(torch.cat([signal, state], dim=1))[:, None] + self.action_places
        gist = torch.cat([state, F.layer_norm(text.float().sum(1), text.shape[2:])], dim=1)[:, None]
        cue = self.cue(gist, robots)
        velocity, extra = self.video.denoise(
            latents, timesteps, text, image, cue=cue, places=self.places, extra=extra
        )
        extra = F.layer_norm(extra, extra.shape[2:])
        proposals, match = self.action_out(extra), (extra * self.action_query(gist)).sum(2, keepdim=True)
        weights = (proposals[..., :1] + 1.5 * extra.shape[2] ** -0.5 * match).softmax(1)
        return velocity, (weights[..., None] * proposals[..., 1:].unflatten(2, actions.shape[1:])).sum(1)


Joint = Callable[..., tuple[Tensor, Tensor]]


def policy_losses(
    model: Joint,
    clean: tuple[Tensor, Tensor],
    noise: tuple[Tensor, Tensor],
    counted: tuple[Tensor, Tensor],
    sigmas: Tensor,
    text: Tensor,
    *,
    side: Tensor | None = None,
    **conditions: Tensor,
) -> tuple[Tensor, Tensor]:
    """The squared errors, [B] each, of the latents' velocity and of the actions; each pair is in that order.

    `sigmas` is [B, T + 1]. `counted` is false for padding: [B, T] for frames, and [B, steps, D] for actions,
    where a dimension that is never counted is one that the robot lacks.
    """
    latents = torch.lerp(clean[0], noise[0], sigmas[:, None, :-1, None, None])
    actions = torch.lerp(clean[1], noise[1], sigmas[:, -1:, None]) * counted[1].any(1, keepdim=True)
    velocity, cleaned = model(
        with_side(latents, side), TIMESTEPS * sigmas, text, actions=actions, **conditions
    )
    video, chunk = (velocity - (noise[0] - clean[0])).square(), (cleaned - clean[1]).square()
    frames = counted[0] & (sigmas[:, :-1] > 0)
    return (
        (video.mean((1, 3, 4)) * frames).sum(1) / frames.sum(1).clamp(min=1),
        (chunk * counted[1]).sum((1, 2)) / counted[1].sum((1, 2)).clamp(min=1),
    )


@torch.no_grad()
def sample_policy(
    model: Joint,
    sampler: Sampler,
    noise: tuple[Tensor, Tensor],
    history: Tensor,
    present: Tensor,
    text: Tensor,
    negative_text: Tensor,
    *,
    side: Tensor | None = None,
    **conditions: Tensor,
) -> tuple[Tensor, Tensor]:
    """Latents that begin with `history`, and actions, from their `noise`. `present`, [B, 1, D], marks the
    dimensions that the robot has. Of the sampler's guidance, that by text applies.
    """
    known, sigmas = history.shape[2], sampler.sigmas()
    starts, told = (noise[0][:, :, known:], noise[1]), dict(zip(sigmas, sampler.timesteps(), strict=False))

    def joined(future: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([future.flatten(1), actions.flatten(1)], dim=1)

    def parted(both: Tensor) -> tuple[Tensor, Tensor]:
        future, actions = both.split([start[0].numel() for start in starts], dim=1)
        return torch.cat([history, future.view_as(starts[0])], dim=2), actions.view_as(starts[1]) * present

    def velocity(both: Tensor, sigma: float) -> Tensor:
        latents, actions = parted(both)
        timesteps = both.new_full((len(both), latents.shape[2] + 1), told[sigma])
        timesteps[:, :known] = 0

        def predict(prompt: Tensor) -> Tensor:
            video, chunk = model(with_side(latents, side), timesteps, prompt, actions=actions, **conditions)
            return joined(video[:, :, known:], (actions - chunk) / sigma)

        plain = predict(text)
        if not sampler.text_guidance:
            return plain
        return plain + sampler.text_guidance * (plain - predict(negative_text))

    return parted(SOLVERS[sampler.solver](velocity, joined(*starts), sigmas))
