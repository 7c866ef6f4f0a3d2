"""Flow matching on latent videos whose first frames are given.

A latent frame at noise level sigma is (1 - sigma) * clean + sigma * noise, the model is told the timestep
1000 * sigma, and it predicts the velocity noise - clean.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

TIMESTEPS = 1000

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(latents [B, C, T, H, W], timesteps [B, T], text [B, tokens, width]) to a velocity like the latents."""


def shifted(levels: Tensor, shift: float) -> Tensor:
    """Bend levels in [0, 1] towards noise, the more the further `shift` is above 1."""
    return shift * levels / (1 + (shift - 1) * levels)


def draw_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    """[B, *shape] on the CPU. With a generator each, a sample's noise is the same in any batch."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])


@dataclass(frozen=True)
class FlowMatching:
    """Draws the noise levels of training."""

    shift: float = 3.0
    history: int = 1
    """How many latent frames are given."""
    noisy_history: float = 0.0
    """The share of samples whose history gets a noise level of its own, which history guidance needs."""

    def sigmas(self, frames: int, generators: Sequence[torch.Generator]) -> Tensor:
        """[B, frames] on the CPU: one level for the history of each sample, and one for the rest."""
        if not 0 <= self.history < frames:
            raise ValueError(f"a history of {self.history} leaves none of {frames} latent frames to predict")
        future, past, coin = torch.stack([torch.rand(3, generator=each) for each in generators]).T[..., None]
        levels = torch.where(
            torch.arange(frames) < self.history, past * (coin < self.noisy_history), 1 - future
        )
        return shifted(levels, self.shift)


def flow_loss(model: Denoiser, latents: Tensor, text: Tensor, sigmas: Tensor, noise: Tensor) -> Tensor:
    """The mean squared error of the velocity for each sample, [B], at noise levels `sigmas`, [B, T].

    Clean frames are left out: their noise never reaches the model, so it cannot be predicted.
    """
    latents, sigmas, noise = latents.float(), sigmas.to(latents.device), noise.to(latents.device)
    velocity = model(torch.lerp(latents, noise, sigmas[:, None, :, None, None]), TIMESTEPS * sigmas, text)
    errors = (velocity.float() - (noise - latents)).square().mean((1, 3, 4))
    noisy = sigmas > 0
    return (errors * noisy).sum(1) / noisy.sum(1).clamp(min=1)
