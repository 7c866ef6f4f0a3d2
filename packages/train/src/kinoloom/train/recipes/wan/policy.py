from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from kinoloom.data_io.sampling import evenly
from kinoloom.runtime.terminal import say

from ...assets import Assets
from ...policy.policy import action_generators
from ...policy.recipe import PolicyRecipe
from ..base import Batch, Comparison, Spread
from .backbone import WanWindowRecipe
from .policy_config import WanPolicyConfig


class WanPolicyRecipe(WanWindowRecipe, PolicyRecipe):
    """What both architectures of `wan_policy` share. Each learns a chunk of actions and the coming video."""

    config: WanPolicyConfig

    def __init__(self, config: WanPolicyConfig) -> None:
        super().__init__(config)
        self._makes_video = config.actions.video_weight > 0

    def measures(self) -> Mapping[str, Tensor]:
        return self._measures

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        """The plans that come with the actions."""
        shown = evenly(range(self.data.held_out_count), self.config.eval.videos if self._makes_video else 0)

        def plans(batch: Batch) -> list[Comparison]:
            numbers = batch["number"].tolist()
            videos = self.videos.decode(self._imagine(model, batch, action_generators(numbers)))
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

    @abstractmethod
    def _imagine(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        """The latents of the whole video, from a batch such as `predict` is given."""

    def _weighed(self, video: Tensor, actions: Tensor) -> Tensor:
        """The loss, from its two parts, which are noted for the log."""
        self._measures = {"action_loss": actions} | ({"video_loss": video} if self._makes_video else {})
        return actions + self.config.actions.video_weight * video
