from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kinoloom.models import WanPolicy, draw_noise, policy_losses, sample_policy, to_device

from ...assets import Assets
from ..base import Batch
from .policy import WanPolicyRecipe
from .videos import image_conditions, sampler_for


class SharedPolicyRecipe(WanPolicyRecipe):
    """The same Wan blocks denoise the coming video and a chunk of actions together."""

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        sizes, video = self.embodiments, self.network(self.spec, device)
        return WanPolicy(video, self.grid, sizes.steps, sizes.action_size, sizes.state_size, len(sizes.named))

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        tasks, sigmas = self.noise_levels(batch, generators)
        encoded = self.encoders.clips(batch["frames"][:, 0, : None if self._makes_video else 1])
        latents = encoded["latents"].float()
        of_frames = sigmas if self._makes_video else torch.zeros_like(sigmas[:, :1])
        video, actions = policy_losses(
            model,
            (latents, batch["actions"]),
            self._noise(latents.shape[1:], generators),
            (self.latent_mask(batch)[:, : latents.shape[2]], batch["action_mask"]),
            torch.cat([of_frames, sigmas[:, -1:]], dim=1),
            self.encoders.embed(tasks),
            error=self.error,
            **self._inputs(batch, encoded, latents),
        )
        return self._weighed(video, actions)

    def predict(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        return self._plan(model, batch, generators)[1]

    def _imagine(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        return self._plan(model, batch, generators)[0]

    def _plan(
        self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]
    ) -> tuple[Tensor, Tensor]:
        """The latents of the coming video, and the actions."""
        first = batch["frames"][:, 0]
        history = self.encoders.latents(first)
        shape = (history.shape[1], self.latent_frames if self._makes_video else 1, *history.shape[3:])
        noise = self._noise(shape, generators)
        inputs = self._inputs(batch, self.encoders.conditions(first, None), noise[0])
        text = self.encoders.embed(batch["task"])
        negative = self.encoders.embed([self.config.sampling.negative_text or ""] * len(first))
        if self._makes_video and not self.spec.replaces:  # The side channels hold the first frame.
            history = history[:, :, :0]
        sampler = sampler_for(self.config, self.spec)
        return sample_policy(
            model, sampler, noise, history, batch["action_dims"][:, None], text, negative, **inputs
        )

    def _noise(self, shape: Sequence[int], generators: Sequence[torch.Generator]) -> tuple[Tensor, Tensor]:
        actions = draw_noise((self.embodiments.steps, self.embodiments.action_size), generators)
        return to_device(draw_noise(shape, generators), self.device), to_device(actions, self.device)

    def _inputs(self, batch: Batch, encoded: dict[str, Tensor], like: Tensor) -> dict[str, Tensor]:
        inputs = image_conditions(self.spec, encoded, like)
        if "side" in inputs:
            inputs["side"] = inputs["side"][:, :, : like.shape[2]]
        return inputs | {"state": batch["state"][:, -1], "embodiment": batch["embodiment"]}
