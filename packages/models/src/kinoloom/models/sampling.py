from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .flow import TIMESTEPS, Denoiser, shifted, with_side
from .solvers import SOLVERS

SCHEDULES = ("official", "diffusers")


@dataclass(frozen=True)
class Sampler:
    """Makes a latent video around the frames that are given, if any.

    Guidance adds a weight times the change that a condition makes to the velocity. A weight of 0 saves
    that model call; the usual classifier-free guidance scale is `1 + text_guidance`.
    """

    steps: int = 40
    shift: float = 3.0
    solver: str = "unipc"
    text_guidance: float = 0.0
    history_guidance: float = 0.0
    schedule: str = "official"
    """The noise levels of Wan's own code, or with "diffusers" those of its scheduler for the same solver."""

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise ValueError(f"there is no solver {self.solver!r}; use one of: {', '.join(SOLVERS)}")
        if self.schedule not in SCHEDULES:
            raise ValueError(f"there is no schedule {self.schedule!r}; use one of: {', '.join(SCHEDULES)}")
        if self.steps < 1:
            raise ValueError(f"sampling needs at least one step, not {self.steps}")

    def sigmas(self) -> list[float]:
        """The `steps` + 1 noise levels, from 1 or just below it down to 0."""
        levels = self._levels()
        return [*(levels if self.schedule == "official" else levels.float()).tolist(), 0.0]

    def timesteps(self) -> list[float]:
        """The timestep that the model is given at each step."""
        exact = TIMESTEPS * self._levels()
        return (exact if (self.schedule, self.solver) == ("diffusers", "euler") else exact.floor()).tolist()

    def _levels(self) -> Tensor:
        def spaced(first: float, last: float, count: int) -> Tensor:
            return shifted(torch.linspace(first, last, count, dtype=torch.float64), self.shift)

        if self.schedule == "official":
            return spaced(0.999, 0, self.steps + 1)[:-1]
        if self.solver == "euler":
            return spaced(1, shifted(torch.tensor(1 / TIMESTEPS), self.shift).item(), self.steps)
        return spaced(1, 1 / TIMESTEPS, self.steps + 1)[:-1].clamp(max=1 - 1e-6)

    @torch.no_grad()
    def sample(
        self,
        model: Denoiser,
        noise: Tensor,
        history: Tensor | None,
        text: Tensor,
        negative_text: Tensor | None = None,
        *,
        given: Sequence[int] | None = None,
        side: Tensor | None = None,
        **conditions: Tensor | None,
    ) -> Tensor:
        """Return latents shaped like `noise`, [B, C, T, H, W], that hold `history`, [B, C, K, H, W].

        The K frames come first, unless `given` says where each belongs: (0, -1) is a start and a goal.
        Text guidance steers away from `negative_text`, which is usually that of the empty instruction.
        History guidance steers away from noise in place of the K frames; `side` and `conditions`, which are
        as in `flow_loss`, reach every call.
        """
        if self.text_guidance and negative_text is None:
            raise ValueError("text guidance needs negative_text")
        noise = noise.to((text if history is None else history).device, torch.float32)
        history = noise[:, :, :0] if history is None else history.float()
        known, unknown = _known_and_unknown(history.shape[2], noise.shape[2], given)
        if self.history_guidance and not known:
            raise ValueError("history guidance needs given frames; set history_guidance to 0")
        sigmas = self.sigmas()
        timestep_at = dict(zip(sigmas, self.timesteps(), strict=False))

        def whole(past: Tensor, future: Tensor) -> Tensor:
            latents = torch.empty_like(noise)
            latents[:, :, known], latents[:, :, unknown] = past, future
            return latents

        def velocity(future: Tensor, sigma: float) -> Tensor:
            def predict(past: Tensor, past_timestep: float, prompt: Tensor | None) -> Tensor:
                timesteps = noise.new_full((len(noise), noise.shape[2]), timestep_at[sigma])
                timesteps[:, known] = past_timestep
                latents = with_side(whole(past, future), side)
                return model(latents, timesteps, prompt, **conditions)[:, :, unknown].float()

            guided = plain = predict(history, 0, text)
            if self.text_guidance:
                guided = guided + self.text_guidance * (plain - predict(history, 0, negative_text))
            if self.history_guidance:
                blind = predict(noise[:, :, known], timestep_at[sigmas[0]], text)
                guided = guided + self.history_guidance * (plain - blind)
            return guided

        return whole(history, SOLVERS[self.solver](velocity, noise[:, :, unknown], sigmas))


def _known_and_unknown(count: int, frames: int, given: Sequence[int] | None) -> tuple[list[int], list[int]]:
    """The indices of the given frames, and those of the others."""
    given = range(count) if given is None else given
    known = [frame % frames for frame in given if -frames <= frame < frames]
    if not len(given) == len(set(known)) == count:
        raise ValueError(f"{count} given frames need as many places among {frames}, not {list(given)}")
    return known, [frame for frame in range(frames) if frame not in known]
