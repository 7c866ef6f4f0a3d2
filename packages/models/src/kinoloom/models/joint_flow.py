"""Flow matching on a video and a chunk of actions together: the loss and the sampler of a policy."""

from collections.abc import Callable

import torch
from torch import Tensor

from .flow import MEAN_SQUARED, TIMESTEPS, FlowError, with_side
from .sampling import Sampler
from .solvers import SOLVERS

Joint = Callable[..., tuple[Tensor, Tensor]]


def policy_losses(
    model: Joint,
    clean: tuple[Tensor, Tensor],
    noise: tuple[Tensor, Tensor],
    mask: tuple[Tensor, Tensor],
    sigmas: Tensor,
    text: Tensor,
    *,
    side: Tensor | None = None,
    error: FlowError = MEAN_SQUARED,
    **conditions: Tensor,
) -> tuple[Tensor, Tensor]:
    """The latents' `error` and the actions' squared error, [B] each. Every pair is in that order.

    `sigmas` is [B, T + 1]. `mask` is false for padding: [B, T] for frames, and [B, steps, D] for actions,
    where a dimension that is false at every step is one that the robot lacks.
    """
    latents = torch.lerp(clean[0], noise[0], sigmas[:, None, :-1, None, None])
    actions = torch.lerp(clean[1], noise[1], sigmas[:, -1:, None]) * mask[1].any(1, keepdim=True)
    velocity, cleaned = model(
        with_side(latents, side), TIMESTEPS * sigmas, text, actions=actions, **conditions
    )
    video, chunk = error(velocity, noise[0] - clean[0], sigmas[:, :-1]), (cleaned - clean[1]).square()
    frames = mask[0] & (sigmas[:, :-1] > 0)
    return (
        (video * frames).sum(1) / frames.sum(1).clamp(min=1),
        (chunk * mask[1]).sum((1, 2)) / mask[1].sum((1, 2)).clamp(min=1),
    )


@torch.no_grad()
def sample_policy(
    model: Joint,
    sampler: Sampler,
    noise: tuple[Tensor, Tensor],
    history: Tensor,
    action_dims: Tensor,
    text: Tensor,
    negative_text: Tensor,
    *,
    side: Tensor | None = None,
    **conditions: Tensor,
) -> tuple[Tensor, Tensor]:
    """Latents that begin with `history`, and actions, from their `noise`. `action_dims`, [B, 1, D], marks the
    dimensions that the robot has. Of the sampler's guidance, that by text applies.
    """
    known, sigmas = history.shape[2], sampler.sigmas()
    starts = noise[0][:, :, known:], noise[1]
    timestep_at = dict(zip(sigmas, sampler.timesteps(), strict=False))

    def joined(future: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([future.flatten(1), actions.flatten(1)], dim=1)

    def parted(both: Tensor) -> tuple[Tensor, Tensor]:
        future, actions = both.split([start[0].numel() for start in starts], dim=1)
        latents = torch.cat([history, future.view_as(starts[0])], dim=2)
        return latents, actions.view_as(starts[1]) * action_dims

    def velocity(both: Tensor, sigma: float) -> Tensor:
        latents, actions = parted(both)
        timesteps = both.new_full((len(both), latents.shape[2] + 1), timestep_at[sigma])
        timesteps[:, :known] = 0

        def predict(prompt: Tensor) -> Tensor:
            video, chunk = model(with_side(latents, side), timesteps, prompt, actions=actions, **conditions)
            return joined(video[:, :, known:], (actions - chunk) / sigma)

        plain = predict(text)
        if not sampler.text_guidance:
            return plain
        return plain + sampler.text_guidance * (plain - predict(negative_text))

    return parted(SOLVERS[sampler.solver](velocity, joined(*starts), sigmas))
