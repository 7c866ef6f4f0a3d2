"""Flow matching for a video model with an action expert: the losses, and a sampler that has a cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .flow import MEAN_SQUARED, TIMESTEPS, FlowError, with_side
from .sampling import Sampler
from .solvers import SOLVERS, euler
from .wan.cache import KVCache, Memo
from .wan.expert import NoisyActions
from .wan.expert_policy import NoisyFuture, Prediction

Model = Callable[..., Prediction]
"""A `WanExpertPolicy`, or a wrapper of one."""


class ActionTargets(NamedTuple):
    """Chunks to learn, in N versions for each sample, as in `NoisyActions`."""

    actions: Tensor
    noise: Tensor
    sigmas: Tensor
    """[B, N, tokens] or [B, N, 1]. A token at 0 is given, and has no loss."""
    mask: Tensor
    """[B, steps, D], false for padding. A dimension that is false at every step is one the robot lacks."""
    state: Tensor
    embodiment: Tensor


class FutureTargets(NamedTuple):
    """Latent frames to learn, for the M `samples` of a batch, as in `NoisyFuture`."""

    latents: Tensor
    noise: Tensor
    sigmas: Tensor
    """[M, T]. A frame at 0 is given, and has no loss."""
    mask: Tensor
    """[M, T], false for padding."""
    side: Tensor | None = None
    samples: Tensor | None = None


def expert_losses(
    model: Model,
    observed: Tensor,
    text: Tensor,
    chunks: ActionTargets,
    future: FutureTargets | None = None,
    *,
    absolute: bool = False,
    error: FlowError = MEAN_SQUARED,
    **conditions: Any,
) -> tuple[Tensor, Tensor]:
    """The `error` of the future, and the squared or `absolute` error of the clean actions, [B] each.

    The first is 0 for a sample without a future. `conditions`, such as `read`, go to the model by name.
    """
    sigmas = chunks.sigmas.repeat_interleave(chunks.actions.shape[2] // chunks.sigmas.shape[2], dim=2)[
        ..., None
    ]
    mask = chunks.mask[:, None]
    mixed = torch.lerp(chunks.actions, chunks.noise, sigmas) * mask.any(2, keepdim=True)
    actions, frames = NoisyActions(mixed, TIMESTEPS * chunks.sigmas, chunks.state, chunks.embodiment), None
    if future is not None:
        latents = torch.lerp(future.latents, future.noise, future.sigmas[:, None, :, None, None])
        frames = NoisyFuture(with_side(latents, future.side), TIMESTEPS * future.sigmas, future.samples)
    _, velocity, cleaned = model(observed, text, future=frames, actions=actions, **conditions)
    assert cleaned is not None
    difference = cleaned - chunks.actions
    of_actions = _mean(difference.abs() if absolute else difference.square(), mask & (sigmas > 0))
    of_video = torch.zeros_like(of_actions)
    if future is not None and velocity is not None:
        errors = error(velocity, future.noise - future.latents, future.sigmas)
        some = _mean(errors, future.mask & (future.sigmas > 0))
        of_video = some if future.samples is None else of_video.index_copy(0, future.samples, some)
    return of_video, of_actions


def _mean(errors: Tensor, counted: Tensor) -> Tensor:
    return (errors * counted).flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)


@dataclass(frozen=True)
class ExpertSampler:
    """Imagines the future of observed frames, and makes actions. Of the guidance, that by text applies."""

    model: Model
    sampler: Sampler
    observed: Tensor
    """Clean latents, [B, in_channels, T, H, W]."""
    text: Tensor
    negative_text: Tensor
    image: Tensor | None = None
    cached: bool = True
    """Without the cache, every step computes all that the steps share again, with the same results."""

    @torch.no_grad()
    def imagine(self, noise: Tensor, side: Tensor | None = None) -> Tensor:
        """The latents of the future, from their `noise`."""
        return self._imagined(self._known(), noise, side, self.sampler.steps)

    @torch.no_grad()
    def act(
        self,
        noise: Tensor,
        state: Tensor,
        embodiment: Tensor,
        action_dims: Tensor,
        *,
        shift: float,
        future_noise: Tensor | None = None,
        side: Tensor | None = None,
        imagine_steps: int = 0,
    ) -> Tensor:
        """Actions from their `noise`, [B, steps, D], at noise levels with a `shift` of their own.

        `action_dims`, [B, D], marks the dimensions that the robot has. With `future_noise`, the actions
        attend to a future that has gone through the sampler's first `imagine_steps`.
        """
        known, future = self._known(), None
        if future_noise is not None:
            latents = with_side(self._imagined(known, future_noise, side, imagine_steps), side)
            future = self._future(latents, [*self.sampler.timesteps(), 0.0][imagine_steps])
            if self.cached:
                known, future = self._call(known, future=future, read=True).cache, None
        sampler, memo = replace(self.sampler, shift=shift), Memo() if self.cached else None
        sigmas, dims = sampler.sigmas(), action_dims[:, None]
        timesteps = noise.new_tensor(sampler.timesteps()).view(-1, 1, 1, 1)
        given = self._for_each_prompt(state[:, None]), self._for_each_prompt(embodiment)

        def velocity(actions: Tensor, sigma: float) -> Tensor:
            shown = self._for_each_prompt((actions * dims)[:, None])
            noisy = NoisyActions(shown, timesteps, *given, step=sigmas.index(sigma))
            cleaned = self._call(known, future=future, actions=noisy, read=True, memo=memo).actions
            return (actions - self._guided(cleaned)[:, 0]) / sigma

        return SOLVERS[sampler.solver](velocity, noise, sigmas) * dims

    def _known(self) -> Tensor | KVCache:
        observed = self._for_each_prompt(self.observed)
        return self._call(observed).cache if self.cached else observed

    def _imagined(self, known: Tensor | KVCache, noise: Tensor, side: Tensor | None, steps: int) -> Tensor:
        sigmas = self.sampler.sigmas()
        timestep_at = dict(zip(sigmas, self.sampler.timesteps(), strict=False))

        def velocity(latents: Tensor, sigma: float) -> Tensor:
            future = self._future(with_side(latents, side), timestep_at[sigma])
            return self._guided(self._call(known, future=future).velocity)

        solver = (
            SOLVERS[self.sampler.solver] if steps == self.sampler.steps else euler
        )  # UniPC cannot stop early.
        return solver(velocity, noise, sigmas[: steps + 1])

    def _future(self, latents: Tensor, timestep: float) -> NoisyFuture:
        return NoisyFuture(self._for_each_prompt(latents), latents.new_full((1, 1), timestep))

    def _call(self, known: Tensor | KVCache, **inputs: Any) -> Prediction:
        text = torch.cat([self.text, self.negative_text]) if self.sampler.text_guidance else self.text
        image = None if self.image is None else self._for_each_prompt(self.image)
        return self.model(known, text, image=image, **inputs)

    def _for_each_prompt(self, batch: Tensor) -> Tensor:
        """With guidance, the batch has each sample twice: with its text, and then with the negative."""
        return torch.cat([batch, batch]) if self.sampler.text_guidance else batch

    def _guided(self, output: Tensor | None) -> Tensor:
        assert output is not None
        if not self.sampler.text_guidance:
            return output
        plain, negative = output.chunk(2)
        return plain + self.sampler.text_guidance * (plain - negative)
