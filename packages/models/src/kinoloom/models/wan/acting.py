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
from .block import Float32Linear
from .transformer import WanTransformer


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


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

    `tokens` is the number of patches in a frame. They get a learned place each, since actions speak of
    places and Wan's rotary positions are only relative.
    """

    def __init__(self, video: WanTransformer, tokens: int, actions_per_frame: int, robots: int = 1) -> None:
        super().__init__()
        self.video = video
        self.places = nn.Parameter(torch.zeros(tokens, video.config.dim))
        self.cue = _Cue(actions_per_frame, robots, video.config.dim)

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
        cue = self.cue(by_frame, robots)
        return self.video.denoise(latents, timesteps, text, image, cue=cue, places=self.places)[0]


class WanPolicy(nn.Module):
    """Denoises a video and a chunk of `steps` actions together.

    The chunk is one more frame of tokens. Its steps are dealt out over them, as many times as they fit, and
    the copies of a step are averaged.
    """

    def __init__(
        self,
        video: WanTransformer,
        tokens: int,
        steps: int,
        action_size: int,
        state_size: int,
        robots: int = 1,
    ) -> None:
        super().__init__()
        dim, per_token = video.config.dim, -(-steps // tokens)
        self.video, self._groups, self._width = video, -(-steps // per_token), per_token * action_size
        self.places = nn.Parameter(torch.zeros(tokens, dim))
        self.cue = _Cue(state_size, robots, dim)
        self.slots = nn.Parameter(torch.randn(tokens, dim) / 2)
        self.action_in = Float32Linear(self._width + state_size, dim)
        self.action_out = _zeroed(Float32Linear(dim, self._width))
        self.action_modulation = _zeroed(Float32Linear(dim, 2 * dim))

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
        """The velocities of `latents` and of `actions`, [B, steps, D], which has the last timestep."""
        flat, tokens = actions.flatten(1), len(self.slots)
        groups = F.pad(flat, (0, self._groups * self._width - flat.shape[1])).view(
            len(flat), self._groups, -1
        )
        dealt = F.one_hot(torch.arange(tokens, device=flat.device) % self._groups).float()
        given = torch.cat([groups[:, dealt.argmax(1)], state[:, None].expand(-1, tokens, -1)], dim=-1)
        extra = (self.action_in(given) + self.slots)[:, None]
        cue = self.cue(state[:, None], robots)
        velocity, extra, time = self.video.denoise(
            latents, timesteps, text, image, cue=cue, places=self.places, extra=extra
        )
        shift, scale = self.action_modulation(F.silu(time[:, -1:])).chunk(2, dim=-1)
        made = self.action_out(shift + F.layer_norm(extra[:, 0], extra.shape[-1:]) * (1 + scale))
        averaged = (made[:, :, None] * (dealt / dealt.sum(0))[..., None]).sum(1)
        return velocity, averaged.flatten(1)[:, : flat.shape[1]].reshape(actions.shape).clone()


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
    """The flow-matching losses, [B] each, of the latents and of the actions; each pair is in that order.

    `sigmas` is [B, T + 1]. `counted` is false for padding: [B, T] for frames, and [B, steps, D] for actions,
    where a dimension that is never counted is one that the robot lacks.
    """
    latents = torch.lerp(clean[0], noise[0], sigmas[:, None, :-1, None, None])
    actions = torch.lerp(clean[1], noise[1], sigmas[:, -1:, None]) * counted[1].any(1, keepdim=True)
    velocities = model(with_side(latents, side), TIMESTEPS * sigmas, text, actions=actions, **conditions)
    video, chunk = ((v - (n - x)).square() for v, n, x in zip(velocities, noise, clean, strict=True))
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
            return joined(video[:, :, known:], chunk)

        plain = predict(text)
        if not sampler.text_guidance:
            return plain
        return plain + sampler.text_guidance * (plain - predict(negative_text))

    return parted(SOLVERS[sampler.solver](velocity, joined(*starts), sigmas))
