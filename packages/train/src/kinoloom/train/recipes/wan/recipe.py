import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.data import Dataset

from kinoloom.data_io import Clips
from kinoloom.data_io.pytorch import ClipStream
from kinoloom.data_io.samples import evenly
from kinoloom.data_io.terminal import say
from kinoloom.models import FlowMatching, LoRA, WanTransformer, draw_noise, flow_loss

from ...data import ClipData
from ...errors import UsageError
from ...precision import compute_dtype
from ..base import Assets, Batch, Evaluation, Prompt, Recipe, Spread, Work, generators_for
from ..footprint import Footprint
from . import cache, export
from .config import WanI2VConfig
from .design import Design, new_design, planned_design, stored_design
from .encoders import CODEC_ASSET, Encoded, Encoders, fitted_codec
from .footprint import footprint, work
from .published import Published, as_usage_errors
from .scoring import Scored, score, summarize
from .videos import Videos, model_inputs

_HELD_OUT_SIGMAS = (0.1, 0.3, 0.5, 0.7, 0.9)
"""As shares of the range of noise levels that is trained."""


class WanI2V(Recipe):
    """A Wan transformer denoises a clip's latents, given its instruction and as a rule some of its frames."""

    def __init__(self, config: WanI2VConfig) -> None:
        self.config, self.published = config, Published(config)
        self._store: cache.Store | None = None

    def footprint(self) -> Footprint:
        with as_usage_errors():
            design = planned_design(self.config)
            one_block = replace(design, transformer=replace(design.transformer, num_layers=1))
            with torch.device("meta"):
                sample = self.network(one_block, torch.device("cpu"))
            return footprint(self.config, design, sample)

    def open_data(self, part: slice) -> None:
        self.published.require_found()
        self.data = ClipData(self.config, part)

    def check_data(self, assets: Assets, *, resuming: bool) -> None:
        self.data.check_against(assets, resuming=resuming)

    def prepare(self) -> Assets:
        clips = self.data.training
        frames = (clips[index].frames for index in clips.spread(self.config.codec.clips))
        return self.model_assets(frames, self.data.fps) | self.data.assets()

    def model_assets(self, clips: Iterable[NDArray[np.uint8]], fps: float) -> Assets:
        """What `build_model` needs. `clips` are read only where a codec is to be fitted."""
        with as_usage_errors():
            assets = new_design(self.config, self.published).assets()
        if not self.config.pretrained.has_encoders:
            assets[CODEC_ASSET] = fitted_codec(self.config, clips)
        return assets | {"video.json": json.dumps({"fps": fps}).encode()}

    def fill_cache(
        self, assets: Assets, device: torch.device, part: slice, positions: range, *, asked: bool = False
    ) -> None:
        config, members = self.config, self.data.training.members.values()
        varies = any(isinstance(clips, Clips) and clips.varies for clips in members)
        used = (
            config.pretrained.has_encoders and not varies
            if config.cache.latents is None
            else config.cache.latents
        )
        if not (used or asked):
            return
        if varies and positions and not part.start:
            say("the cache holds the middle of each clip that would be cut or cropped at random")
        encoders = Encoders(config, stored_design(config, assets), self.published, assets, device)
        self._store = cache.Store(config, encoders)
        cache.fill(config, self._store, encoders, self.data, part, positions)
        if not used and not part.start:
            say("to train from the cache, set cache.latents = true")

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        config = self.config
        self.design, self.fps = stored_design(config, assets), float(json.loads(assets["video.json"])["fps"])
        self.encoders = Encoders(config, self.design, self.published, assets, device)
        self.videos = Videos(config, self.design, self.encoders)
        return self.network(self.design, device)

    def network(self, design: Design, device: torch.device) -> WanTransformer:
        """On the meta device where there are pretrained weights to fill it."""
        config = self.config
        if not config.pretrained.has_weights:
            return WanTransformer(design.transformer)
        with torch.device("meta"):
            model = WanTransformer(design.transformer)
        if config.lora.rank:
            LoRA(config.lora.rank, config.lora.alpha).attach(model, compute_dtype(config, device))
        return model

    def split_context(self, model: nn.Module, group: ProcessGroup) -> None:
        assert isinstance(model, WanTransformer)
        model.split_context(group)

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        return model.get_submodule("blocks").children()

    def initial_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        with as_usage_errors():
            if digest := self.design.digests.get("transformer"):
                self.published.require_same("transformer", digest)
            yield from self.published.weights.items()

    def samples(self) -> Dataset[Batch]:
        if self._store is not None:
            return cache.CachedStream(self._store, self.data, self.config.run.seed)
        threads = 1 if self.config.data.workers else torch.get_num_threads()
        return ClipStream(self.data.training, self.config.run.seed, threads=threads)

    @cached_property
    def flow(self) -> FlowMatching:
        settings, replaces = self.config.flow, self.design.replaces
        return FlowMatching(
            shift=settings.shift,
            history=settings.history if replaces else 0,
            noisy_history=settings.noisy_history,
            goal=settings.goal and replaces,
            forcing=settings.forcing,
            noise_range=settings.noise_range or self.design.noise_range,
        )

    def with_dropout(self, tasks: Sequence[str], generators: Sequence[torch.Generator]) -> list[str]:
        dropped = [bool(torch.rand((), generator=each) < self.config.text.dropout) for each in generators]
        return ["" if drop else task for task, drop in zip(tasks, dropped, strict=True)]

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        tasks = self.with_dropout(batch["task"], generators)
        sigmas = self.flow.sigmas(self.design.shape(self.config)[0], generators)
        return self._flow_loss(model, batch, tasks, sigmas, generators)

    def work(self, batch: Batch) -> Work:
        return work(self.config, self.design, len(batch["task"]))

    def check_skipped(self, causes: Mapping[str, int]) -> None:
        self.data.check_skipped(causes)

    def held_out_sigmas(self, numbers: Sequence[int]) -> Tensor:
        frames, (low, high) = self.design.shape(self.config)[0], self.flow.noise_range
        noisy = torch.ones(frames)
        noisy[self.flow.given(frames)] = 0
        shares = torch.tensor([_HELD_OUT_SIGMAS[n % len(_HELD_OUT_SIGMAS)] for n in numbers])
        return (low + (high - low) * shares[:, None]) * noisy

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float | None:
        def losses(batch: Batch) -> list[float]:
            numbers = batch["number"].tolist()
            sigmas = self.held_out_sigmas(numbers)
            generators = generators_for("held out", positions=numbers)
            return self._flow_loss(model, batch, batch["task"], sigmas, generators).tolist()

        count = self.data.held_out_count
        return float(np.mean(spread(count, self._held_out_sample, losses))) if count else None

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        config, held_out = self.config, self.data.held_out_count
        chosen = evenly(range(held_out), held_out if config.sampling.clips is None else config.sampling.clips)
        if not chosen or self.flow.noise_range != (0, 1):
            return Evaluation()
        shown = evenly(chosen, config.eval.videos)
        judged = self.data.is_tabletop and config.takes_frames
        partners = torch.randperm(held_out, generator=generators_for("shuffle", positions=[0])[0]).tolist()

        def load(place: int) -> Batch:
            number = chosen[place]
            other = {"other_task": self.data.held_out(partners[number]).task} if judged else {}
            return self._held_out_sample(number) | other

        def scores(batch: Batch) -> list[Scored]:
            numbers, given = batch["number"].tolist(), self._encoded(batch)
            latents, noise = given.pop("latents"), self.videos.noise(numbers)
            if self.design.replaces:
                given["latents"] = latents[:, :, self.flow.given(latents.shape[2])]
            negative = self._embed([config.sampling.negative_text or ""] * len(numbers))

            def following(tasks: Sequence[str]) -> NDArray[np.uint8]:
                return self.videos.clips(model, given, self._embed(tasks), negative, noise)

            sampled, coded = following(batch["task"]), self.videos.decode(latents)
            shuffled = following(batch["other_task"]) if judged else None
            return [
                score(
                    batch["task"][i],
                    batch["frames"][i].cpu().numpy(),
                    sampled[i],
                    coded[i],
                    None if shuffled is None else shuffled[i],
                    given=config.given_frames,
                    goal=config.flow.goal,
                    fps=self.fps,
                    show=number in shown,
                )
                for i, number in enumerate(numbers)
            ]

        return summarize(spread(len(chosen), load, scores))

    def imagine(
        self, model: nn.Module, image: NDArray[np.uint8], instruction: str, seed: int
    ) -> tuple[NDArray[np.uint8], float]:
        return self.sample(model, Prompt([instruction], seed, image))

    def sample(self, model: nn.Module, prompt: Prompt) -> tuple[NDArray[np.uint8], float]:
        if prompt.actions is not None:
            raise UsageError("this run takes no --actions; the recipe wan_world does")
        if (levels := self.flow.noise_range) != (0, 1):
            raise UsageError(
                f"this run trained the noise levels {list(levels)} alone, and a video needs all of them; "
                "export it with `train export --to diffusers`, whose pipeline runs both experts"
            )
        return self.videos.windows(model, prompt), self.fps

    def export(
        self,
        assets: Assets,
        weights: Iterable[tuple[str, Tensor]],
        out: Path,
        layout: str | None,
        dtype: torch.dtype,
    ) -> None:
        if layout == "policy":
            raise UsageError("this run makes no actions; use --to diffusers, official or lora")
        design = stored_design(self.config, assets)
        with as_usage_errors():
            export.export(
                self.config,
                design,
                self.published,
                assets,
                weights,
                out=out,
                layout=layout or "diffusers",
                dtype=dtype,
            )

    def _held_out_sample(self, number: int) -> Batch:
        sample = self.data.held_out_sample(number)
        if self._store is None:
            return sample
        return sample | self._store.read(self._store.path_of_pixels(sample["frames"]))

    def _encoded(self, batch: Batch) -> Encoded:
        if self._store is None:
            return self.encoders.clips(batch["frames"])
        return {name: batch[name] for name in ("latents", "side", "image") if name in batch}

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        if self._store is None:
            return self.encoders.embed(prompts)
        return self._store.embeddings(prompts, self.design.text_length).to(self.encoders.device)

    def _flow_loss(
        self,
        model: nn.Module,
        batch: Batch,
        tasks: Sequence[str],
        sigmas: Tensor,
        generators: Sequence[torch.Generator],
    ) -> Tensor:
        encoded = self._encoded(batch)
        latents = encoded["latents"]
        noise, inputs = draw_noise(latents.shape[1:], generators), model_inputs(self.design, encoded, latents)
        return flow_loss(model, latents, self._embed(tasks), sigmas, noise, **inputs)
