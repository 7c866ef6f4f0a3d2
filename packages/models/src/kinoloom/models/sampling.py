import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .flow import TIMESTEPS, Denoiser, shifted
from .solvers import SOLVERS


@dataclass(frozen=True)
class Sampler:
    """Continues a latent video from its first frames.

    Guidance adds a weight times the change that a condition makes to the velocity. A weight of 0 saves
    that model call; the usual classifier-free guidance scale is `1 + text_guidance`.
    """

    steps: int = 40
    shift: float = 3.0
    solver: str = "unipc"
    text_guidance: float = 0.0
    history_guidance: float = 0.0

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise ValueError(f"there is no solver {self.solver!r}; use one of: {', '.join(SOLVERS)}")
        if self.steps < 1:
            raise ValueError(f"sampling needs at least one step, not {self.steps}")

    def sigmas(self) -> list[float]:
        """The `steps` + 1 noise levels, from just below 1 down to 0."""
        return shifted(torch.linspace(0.999, 0, self.steps + 1, dtype=torch.float64), self.shift).tolist()

    @torch.no_grad()
    def sample(
        self,
        model: Denoiser,
        noise: Tensor,
        history: Tensor,
        text: Tensor,
        negative_text: Tensor | None = None,
    ) -> Tensor:
        """Return latents shaped like `noise`, [B, C, T, H, W], that start with `history`, [B, C, K, H, W].

        Text guidance steers away from `negative_text`, which is usually that of the empty instruction.
        """
        if self.text_guidance and negative_text is None:
            raise ValueError("text guidance needs negative_text")
        sigmas, given = self.sigmas(), history.shape[2]
        noise, history = noise.to(history.device, torch.float32), history.float()

        def predict(past: Tensor, past_sigma: float, future: Tensor, sigma: float, prompt: Tensor) -> Tensor:
            timesteps = noise.new_full((len(noise), noise.shape[2]), math.floor(TIMESTEPS * sigma))
            timesteps[:, :given] = math.floor(TIMESTEPS * past_sigma)
            return model(torch.cat([past, future], dim=2), timesteps, prompt)[:, :, given:].float()

        def velocity(future: Tensor, sigma: float) -> Tensor:
            guided = plain = predict(history, 0, future, sigma, text)
            if self.text_guidance:
                assert negative_text is not None
                guided = guided + self.text_guidance * (
                    plain - predict(history, 0, future, sigma, negative_text)
                )
            if self.history_guidance:
                blind = predict(noise[:, :, :given], sigmas[0], future, sigma, text)
                guided = guided + self.history_guidance * (plain - blind)
            return guided

        return torch.cat([history, SOLVERS[self.solver](velocity, noise[:, :, given:], sigmas)], dim=2)
