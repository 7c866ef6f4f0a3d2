"""The base of the Wan recipes that can train from the latent cache, or else augment their clips."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from kinoloom.models import random_shift, to_device
from kinoloom.runtime.terminal import say

from ...assets import Assets
from ..base import Batch
from . import cache
from .backbone import WanRecipe
from .encoders import Encoded, Encoders
from .spec import stored_spec


class CachingRecipe(WanRecipe):
    _store: cache.Store | None = None
    """The cache of latents and embeddings, once `fill_cache` has made it."""
    _prompts: Sequence[Batch] = ()
    """Clips to encode besides those of the data."""

    def cache_folder(self, *, asked: bool = False) -> Path | None:
        return cache.folder_of(self.config) if asked or self._trains_from_cache() else None

    def fill_cache(
        self, assets: Assets, device: torch.device, part: slice, positions: range, *, asked: bool = False
    ) -> None:
        config = self.config
        if self.cache_folder(asked=asked) is None:
            return
        if self._clips_vary() and positions and not part.start:
            say("the cache holds the middle of each clip that would be cut, cropped or shifted at random")
        encoders = Encoders(config, stored_spec(config, assets), self.source, assets, device)
        self._store = cache.Store(config, encoders)
        cache.fill(config, self._store, encoders, self.data, self._prompts, part, positions)
        if not self._trains_from_cache() and not part.start:
            say("to train from the cache, set cache.latents = true")

    def load_encoders(self) -> None:
        if self._store is None:
            super().load_encoders()

    def augmentations(self) -> dict[str, float]:
        shifts = self._augments() and not self._trains_from_cache()
        return super().augmentations() | {"augment.shift": self.config.augment.shift * shifts}

    def _augments(self) -> bool:
        augment = self.config.augment
        episodes = sum(len(each.training) for each in self.data.sources.named.values())
        return augment.shift > 0 and (augment.below_episodes is None or episodes < augment.below_episodes)

    def _augmented(self, frames: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        return random_shift(frames, self.config.augment.shift, generators) if self._augments() else frames

    def _clips_vary(self) -> bool:
        return self._augments() or self._cut_at_random()

    @abstractmethod
    def _cut_at_random(self) -> bool:
        """Whether the data gives another cut or crop of a sample each time."""

    def _trains_from_cache(self) -> bool:
        if self.config.cache.latents is not None:
            return self.config.cache.latents
        return self.config.pretrained.has_encoders and not self._clips_vary()

    def _encoded(self, batch: Batch) -> Encoded:
        if self._store is None:
            return self.encoders.clips(batch["frames"])
        return {name: batch[name] for name in ("latents", "side", "image") if name in batch}

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        return self._embed_with_rows(prompts)[0]

    def _embed_with_rows(self, prompts: Sequence[str]) -> tuple[Tensor, int | None]:
        """The embeddings, and the most rows that one has before its padding, where the cache knows that."""
        if self._store is None:
            return self.encoders.embed(prompts), None
        text, rows = self._store.embeddings(prompts, self.spec.text_length)
        return to_device(text, self.encoders.device), rows
