from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from kinoloom.data_io.sampling import evenly
from kinoloom.models import WanPolicy, draw_noise, policy_losses, sample_policy, to_device
from kinoloom.runtime.terminal import say

from ...assets import Assets
from ...policy.policy import action_generators
from ...policy.recipe import PolicyRecipe
from ..base import Batch, Comparison, Spread
from .backbone import WanWindowRecipe
from .config import WanPolicyConfig
from .videos import image_conditions, sampler_for


class WanPolicyRecipe(WanWindowRecipe, PolicyRecipe):
    """One Wan model denoises the coming video and a chunk of actions together."""

    config: WanPolicyConfig

    def __init__(self, config: WanPolicyConfig) -> None:
        super().__init__(config)
        self._makes_video = config.actions.video_weight > 0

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
        self._measures = {"action_loss": actions} | ({"video_loss": video} if self._makes_video else {})
        return actions + self.config.actions.video_weight * video

    def measures(self) -> Mapping[str, Tensor]:
        return self._measures

    def predict(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        return self._plan(model, batch, generators)[1]

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        """The plans that come with the actions."""
        shown = evenly(range(self.data.held_out_count), self.config.eval.videos if self._makes_video else 0)

        def plans(batch: Batch) -> list[Comparison]:
            numbers = batch["number"].tolist()
            videos = self.videos.decode(self._plan(model, batch, action_generators(numbers))[0])
            return [
                Comparison(
                    true.task,
                    f"step {true.step}",
                    video,
                    true.frames["tiled"],
                    self.fps,
                    key=self.data.key_of(true, true.step),
                )
                for true, video in zip(map(self.data.held_out, numbers), videos, strict=True)
            ]

        return spread(len(shown), lambda index: self._held_out_inputs(shown[index]), plans)

    def export(
        self,
        assets: Assets,
        weights: Iterable[tuple[str, Tensor]],
        out: Path,
        layout: str | None,
        dtype: torch.dtype,
    ) -> None:
        super().export(assets, weights, out, layout, dtype)
        if source := self.config.pretrained.path or self.config.pretrained.hub:
            say(f"the export needs the frozen parts of {source}; for a copy elsewhere, set pretrained.path")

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
