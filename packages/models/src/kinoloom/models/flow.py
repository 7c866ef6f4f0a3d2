"""Flow matching on latent videos of which some frames may be given.

A latent frame at noise level sigma is (1 - sigma) * clean + sigma * noise, the model is given the timestep
1000 * sigma, and it predicts the velocity noise - clean.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

TIMESTEPS = 1000
FORCINGS = ("off", "independent", "rand_history")
_LONGEST_EXTRA_HISTORY = 5
_HUBER_KNEE = 0.1
"""The error of a latent pixel at which the pseudo-Huber loss turns from a square into a straight line."""

Denoiser = Callable[..., Tensor]
"""(latents [B, C, T, H, W], timesteps [B, T], text [B, tokens, width], **conditions) to a velocity."""


def shifted(levels: Tensor, shift: float) -> Tensor:
    """Bend levels in [0, 1] towards noise, the more the further `shift` is above 1."""
    return shift * levels / (1 + (shift - 1) * levels)


def draw_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    """[B, *shape] on the CPU. With a generator each, a sample's noise is the same in any batch."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor without waiting for the work that the device has queued."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def with_side(latents: Tensor, side: Tensor | None) -> Tensor:
    return latents if side is None else torch.cat([latents, side.to(latents)], dim=1)


@dataclass(frozen=True)
class FlowMatching:
    """Draws the noise levels of training."""

    shift: float = 3.0
    history: int = 1
    """How many latent frames are given at the start. With 0, the model makes the whole video."""
    noisy_history: float = 0.0
    """The share of samples whose given frames are noised too, which history guidance needs."""
    goal: bool = False
    """Whether the last latent frame is given too."""
    forcing: str = "off"
    """Diffusion forcing. With "off", the given frames share one level and the rest another. With
    "independent", every frame has its own. "rand_history" is "off" with a history that is 1 to 5 frames
    longer in half of the samples."""
    noise_range: tuple[float, float] = (0.0, 1.0)
    """The lowest and highest sigma of the frames to predict. Wan 2.2's two experts meet at 0.875 (text to
    video) or 0.9 (image to video)."""

    def __post_init__(self) -> None:
        if self.forcing not in FORCINGS:
            raise ValueError(f"there is no forcing {self.forcing!r}; use one of: {', '.join(FORCINGS)}")
        if not 0 <= self.noise_range[0] < self.noise_range[1] <= 1:
            raise ValueError(f"noise_range = {list(self.noise_range)} must rise, and lie within [0, 1]")

    def given(self, frames: int) -> list[int]:
        """The latent frames that are given in every sample."""
        if not 0 <= self.history < frames - self.goal:
            what = f"a history of {self.history}" + " with a goal" * self.goal
            raise ValueError(f"{what} leaves none of {frames} latent frames to predict")
        goal = [frames - 1] if self.goal else []
        return [*range(self.history), *goal]

    def sigmas(self, frames: int, generators: Sequence[torch.Generator]) -> Tensor:
        """[B, frames] on the CPU; 0 for a clean frame."""

        def draw(count: int) -> Tensor:
            return torch.stack([torch.rand(count, generator=each) for each in generators])

        given = torch.zeros(frames, dtype=torch.bool)
        given[self.given(frames)] = True
        future, past, coin = draw(3).T[..., None]
        if self.forcing == "independent":
            future = past = draw(frames)
        elif self.forcing == "rand_history":
            extra = (draw(1) * 2 * _LONGEST_EXTRA_HISTORY).long() - _LONGEST_EXTRA_HISTORY + 1
            given = given | (torch.arange(frames) < (self.history + extra).clamp(max=frames - self.goal - 1))
        # The shift is undone at the ends of the range, so that an expert sees its part of the usual levels.
        low, high = shifted(torch.tensor(self.noise_range, dtype=torch.float64), 1 / self.shift).tolist()
        levels = torch.where(given, past * (coin < self.noisy_history), high - (high - low) * future)
        return shifted(levels, self.shift)


@dataclass(frozen=True)
class FlowError:
    """How a predicted velocity is held against the true one. By default, the mean squared error."""

    clean: bool = False
    """Measure the error of the clean latents that the velocity implies, which is sigma times its own."""
    huber: bool = False
    """Take the pseudo-Huber loss of each latent pixel. It pulls towards the median of what may happen
    rather than the mean, so what stands still stays sharp."""

    def __call__(self, velocity: Tensor, target: Tensor, sigmas: Tensor) -> Tensor:
        """[B, T], from [B, C, T, H, W] and the noise levels, [B, T]."""
        squares = (velocity.float() - target).square()
        if not (self.clean or self.huber):
            return squares.mean((1, 3, 4))
        errors = squares.mean(1) * (sigmas[:, :, None, None].square() if self.clean else 1)
        if self.huber:
            errors = (errors + _HUBER_KNEE**2).sqrt() - _HUBER_KNEE
        return errors.mean((2, 3))


MEAN_SQUARED = FlowError()


def flow_loss(
    model: Denoiser,
    latents: Tensor,
    text: Tensor,
    sigmas: Tensor,
    noise: Tensor,
    *,
    side: Tensor | None = None,
    mask: Tensor | None = None,
    error: FlowError = MEAN_SQUARED,
    **conditions: Any,
) -> Tensor:
    """The `error` of the velocity for each sample, [B], at noise levels `sigmas`, [B, T].

    Clean frames are left out: their noise never reaches the model, so it cannot be predicted. So are
    those where `mask`, [B, T], is false.
    `side`, [B, channels, T, H, W], follows the noisy channels in the model's input. `conditions`, such as
    `image`, go to the model by name.
    """
    latents = latents.float()
    sigmas, noise = to_device(sigmas, latents.device), to_device(noise, latents.device)
    mixed = torch.lerp(latents, noise, sigmas[:, None, :, None, None])
    velocity = model(with_side(mixed, side), TIMESTEPS * sigmas, text, **conditions)
    errors = error(velocity, noise - latents, sigmas)
    noisy = sigmas > 0 if mask is None else mask & (sigmas > 0)
    return (errors * noisy).sum(1) / noisy.sum(1).clamp(min=1)
