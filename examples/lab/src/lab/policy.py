"""A policy: a chunk of actions, from the last two pictures and states."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from kinoloom.train.policy import PolicyConfig, PolicyRecipe, WindowLayout
from kinoloom.train.recipes.base import Assets, Batch

from .config import Network


class ChunkingConfig(PolicyConfig):
    recipe_class: ClassVar = "lab.policy:Chunking"
    model_keys: ClassVar = (*PolicyConfig.model_keys, "network")

    network: Network = Network()


class Chunking(PolicyRecipe):
    config: ChunkingConfig
    layout = WindowLayout(frames=(-1, 0), state=(-1, 0))

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        sizes, (height, width), hidden = self.embodiments, self.config.data.size, self.config.network.width
        per_step = sizes.cameras * height * width * 3 + sizes.state_size
        return nn.Sequential(
            nn.Linear(2 * per_step, hidden),
            nn.GELU(),
            nn.Linear(hidden, sizes.steps * sizes.action_size),
            nn.Unflatten(1, (sizes.steps, sizes.action_size)),
        )

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        real: Tensor = batch["action_mask"]
        errors: Tensor = (self.predict(model, batch, generators) - batch["actions"]).abs()
        return (errors * real).sum((1, 2)) / real.sum((1, 2)).clamp(min=1)

    def predict(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        pixels = batch["frames"].flatten(1) / 255 - 0.5
        actions: Tensor = model(torch.cat([pixels, batch["state"].flatten(1)], 1))
        return actions
