from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from kinoloom.models import WanTransformer, to_device

from ...data.embodiments import Robots
from ...data.windows import WindowData, WindowStream, in_model_units
from ...policy.config import ActingConfig
from ..base import Assets, Batch, Recipe, Spread, Work, generators_for
from ..footprint import Footprint
from .footprint import work
from .sections import LatentCache
from .video import WanI2V


class ActingRecipe(Recipe):
    """Wraps the transformer of the video recipe, and takes its encoders and published weights as they are."""

    def __init__(self, config: ActingConfig) -> None:
        self._config, self.wan = config, WanI2V(config)
        self._group: ProcessGroup | None = None

    @abstractmethod
    def _wrap(self, video: WanTransformer, grid: tuple[int, int]) -> nn.Module: ...

    @abstractmethod
    def _losses(
        self,
        model: nn.Module,
        batch: Batch,
        text: Tensor,
        sigmas: Tensor,
        generators: Sequence[torch.Generator],
    ) -> Tensor:
        """`sigmas` is [B, T], for the latent frames."""

    def footprint(self) -> Footprint:
        """Without the layers for actions, which are small, and whose sizes only the data can tell."""
        return replace(WanI2V(self._as_video).footprint(), savings=())

    def open_data(self, part: slice) -> None:
        self.wan.published.require_found()
        self.data = WindowData(self._config, part)

    def check_data(self, assets: Assets, *, resuming: bool) -> None:
        self.data.check_against(assets, resuming=resuming)

    def prepare(self) -> Assets:
        windows = self.data.training
        chosen = windows.spread(self._config.codec.clips)
        return self.data.assets() | self.wan.model_assets(
            lambda: (windows[index].frames["tiled"] for index in chosen), self.data.fps
        )

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        video, design = self.wan.build_model(assets, device), self.wan.design
        assert isinstance(video, WanTransformer)
        self.robots, self.device = Robots(assets, self._config.actions), device
        (self.frames, height, width), patch = design.shape(self._config), design.transformer.patch_size
        return self._wrap(video, (height // patch[0], width // patch[1]))

    def split_context(self, model: nn.Module, group: ProcessGroup) -> None:
        self._group = group
        self.wan.split_context(model.get_submodule("video"), group)

    @contextmanager
    def _unsplit(self, model: nn.Module) -> Iterator[None]:
        video = model.get_submodule("video")
        assert isinstance(video, WanTransformer)
        video.split_context(None)
        yield
        video.split_context(self._group)

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        return self.wan.blocks(model.get_submodule("video"))

    def initial_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        return (
            (f"video.{name}", each) for name, each in self.wan.initial_weights(model.get_submodule("video"))
        )

    def samples(self) -> WindowStream:
        self.wan.encoders.load()  # Now, so that the first step is a step like any other.
        return WindowStream(self.data, self.robots, self._config.run.seed)

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        text = self.wan.encoders.embed(self.wan.with_dropout(batch["task"], generators))
        sigmas = to_device(self.wan.flow.sigmas(self.frames, generators), self.device)
        return self._losses(model, batch, text, sigmas, generators)

    def work(self, batch: Batch) -> Work:
        return work(self._as_video, self.wan.design, len(batch["task"]))

    def check_skipped(self, causes: Mapping[str, int]) -> None:
        self.data.check_skipped(causes)

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float | None:
        def losses(batch: Batch) -> list[float]:
            numbers, text = batch["number"].tolist(), self.wan.encoders.embed(batch["task"])
            sigmas = self.wan.held_out_sigmas(numbers).to(self.device)
            return self._losses(
                model, batch, text, sigmas, generators_for("held out", positions=numbers)
            ).tolist()

        count = self.data.held_out_count
        return float(np.mean(spread(count, self._held_out_sample, losses))) if count else None

    @cached_property
    def _as_video(self) -> ActingConfig:
        """The settings of a video run that does as much work."""
        config = self._config
        data = config.data.model_copy(update={"frames": config.frames_of_work})
        return config.model_copy(update={"data": data, "cache": LatentCache(latents=False)})

    def _held_out_sample(self, number: int) -> Batch:
        return in_model_units(self.data.held_out(number), self.robots) | {"number": number}

    def _real_latents(self, batch: Batch) -> Tensor:
        """[B, T]: whether any picture in a latent frame lies within the episode."""
        real: Tensor = batch["real_frames"]
        return torch.cat([real[:, :1], real[:, 1 :: self.wan.design.stride[0]]], dim=1)
