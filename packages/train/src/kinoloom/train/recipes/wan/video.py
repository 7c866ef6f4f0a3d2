import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from kinoloom.data_io.sampling.samples import evenly
from kinoloom.models import (
    FlowError,
    FlowMatching,
    LoRA,
    WanTransformer,
    draw_noise,
    flow_loss,
    random_shift,
    to_device,
)
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say

from ...data.clips import ClipData
from ...distributed.precision import compute_dtype
from ..base import Assets, Batch, Comparison, Evaluation, Prompt, Recipe, Spread, Work, generators_for
from ..footprint import Footprint
from . import cache, export
from .config import WanI2VConfig
from .encoders import CODEC_ASSET, Encoded, Encoders, fitted_codec
from .footprint import footprint, work
from .pretrained_source import Published, as_usage_errors
from .scoring import Scored, score, summarize
from .spec import Design, new_design, planned_design, stored_design
from .videos import Videos, model_inputs, prompt_samples

_HELD_OUT_SIGMAS = (0.1, 0.3, 0.5, 0.7, 0.9)
"""As shares of the range of noise levels that is trained."""

_WAN_FPS = 16.0


class WanI2V(Recipe):
    """A Wan transformer denoises a clip's latents, given its instruction and as a rule some of its frames."""

    takes_prompts = True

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
        self._prompts = prompt_samples(self.config)
        self.data = ClipData(self.config, part)

    def check_data(self, assets: Assets, *, resuming: bool) -> None:
        self.data.check_against(assets, resuming=resuming)

    def prepare(self) -> Assets:
        clips = self.data.training

        def as_trained_on(index: int) -> NDArray[np.uint8]:
            frames = torch.from_numpy(clips[index].frames)[None]
            return self._augmented(frames, generators_for("codec", positions=[index])).squeeze(0).numpy()

        chosen = clips.spread(self.config.codec.clips)
        return self.model_assets(lambda: map(as_trained_on, chosen), self.data.fps) | self.data.assets()

    def untrained_assets(self) -> Assets:
        return self.model_assets(tuple, self.config.data.fps or _WAN_FPS)

    def model_assets(self, clips: Callable[[], Iterable[NDArray[np.uint8]]], fps: float) -> Assets:
        """What `build_model` needs. `clips` are read only where a codec is to be fitted."""
        with as_usage_errors():
            assets = new_design(self.config, self.published).assets()
        if not self.config.pretrained.has_encoders:
            assets[CODEC_ASSET] = fitted_codec(self.config, clips)
        return assets | {"video.json": json.dumps({"fps": fps}).encode()}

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
        encoders = Encoders(config, stored_design(config, assets), self.published, assets, device)
        self._store = cache.Store(config, encoders)
        cache.fill(config, self._store, encoders, self.data, self._prompts, part, positions)
        if not self._trains_from_cache() and not part.start:
            say("to train from the cache, set cache.latents = true")

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        config = self.config
        self.design, self.fps = stored_design(config, assets), float(json.loads(assets["video.json"])["fps"])
        self.encoders = Encoders(config, self.design, self.published, assets, device)
        self.videos = Videos(config, self.design, self.encoders)
        return self.network(self.design, device)

    def network(self, design: Design, device: torch.device) -> WanTransformer:
        """On the meta device where it may be large, for `initial_weights` to fill a tensor at a time."""
        config = self.config
        if not (config.pretrained.has_encoders or config.model.preset):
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
        if not self.config.pretrained.has_weights:
            yield from WanTransformer.random_weights(self.design.transformer)
            return
        with as_usage_errors():
            if digest := self.design.digests.get("transformer"):
                self.published.require_same("transformer", digest)
            yield from self.published.weights.items()

    def samples(self) -> Dataset[Batch]:
        if self._store is not None:
            return cache.CachedStream(self._store, self.data, self.config.run.seed)
        self.encoders.load()  # Now, so that the first step is a step like any other.
        threads = 1 if self.config.data.workers else torch.get_num_threads()
        return ClipStream(self.data.training, self.config.run.seed, threads=threads)

    @cached_property
    def flow(self) -> FlowMatching:
        settings, replaces = self.config.flow, self.design.replaces
        return FlowMatching(
            shift=settings.shift or self.design.shift,
            history=settings.history if replaces else 0,
            noisy_history=settings.noisy_history,
            goal=settings.goal and replaces,
            forcing=settings.forcing,
            noise_range=settings.noise_range or self.design.noise_range,
        )

    @cached_property
    def error(self) -> FlowError:
        return FlowError(self.design.transformer.prediction == "clean", self.config.flow.loss == "huber")

    def with_dropout(self, tasks: Sequence[str], generators: Sequence[torch.Generator]) -> list[str]:
        dropped = [bool(torch.rand((), generator=each) < self.config.text.dropout) for each in generators]
        return ["" if drop else task for task, drop in zip(tasks, dropped, strict=True)]

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        tasks = self.with_dropout(batch["task"], generators)
        sigmas = self.flow.sigmas(self.design.shape(self.config)[0], generators)
        if self._store is None:
            batch = batch | {"frames": self._augmented(batch["frames"], generators)}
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

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        shown = evenly(self._sampled_numbers(), self.config.eval.videos)
        videos = [each.comparison for each in self._scores(model, spread, shown, shown, judged=False)]

        def from_prompts(batch: Batch) -> list[Comparison]:
            (made,), _ = self._videos_of(model, batch, [batch["task"]])
            return [
                Comparison(task, name, frames, None, self.fps, key=f"{name}: {task}", name=name)
                for task, name, frames in zip(batch["task"], batch["name"], made, strict=True)
            ]

        if self._prompts and self.flow.noise_range == (0, 1):
            videos += spread(len(self._prompts), lambda n: self._with_cached(self._prompts[n]), from_prompts)
        if self._store is not None:
            self.encoders.release()
        return [each for each in videos if each]

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        if not (chosen := self._sampled_numbers()):
            return Evaluation()
        shown, judged = (
            evenly(chosen, self.config.eval.videos),
            self.data.is_tabletop and self.config.takes_frames,
        )
        return summarize(self._scores(model, spread, chosen, shown, judged=judged))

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

    def _shifts(self) -> bool:
        augment, episodes = (
            self.config.augment,
            sum(len(each.training) for each in self.data.sources.named.values()),
        )
        return augment.shift > 0 and (augment.below_episodes is None or episodes < augment.below_episodes)

    def _augmented(self, frames: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        return random_shift(frames, self.config.augment.shift, generators) if self._shifts() else frames

    def _clips_vary(self) -> bool:
        return self._shifts() or any(
            isinstance(each, Clips) and each.varies for each in self.data.training.members.values()
        )

    def _trains_from_cache(self) -> bool:
        if self.config.cache.latents is not None:
            return self.config.cache.latents
        return self.config.pretrained.has_encoders and not self._clips_vary()

    def _sampled_numbers(self) -> list[int]:
        """The held-out clips that get a video. A model for some of the noise levels can make none."""
        count, most = self.data.held_out_count, self.config.sampling.clips
        return (
            evenly(range(count), count if most is None else most) if self.flow.noise_range == (0, 1) else []
        )

    def _scores(
        self, model: nn.Module, spread: Spread, chosen: Sequence[int], shown: Sequence[int], *, judged: bool
    ) -> list[Scored]:
        """`judged` clips of the tabletop are sampled again, with another scene's instruction."""
        (generator,) = generators_for("shuffle", positions=[0])
        partners = torch.randperm(self.data.held_out_count, generator=generator).tolist()

        def load(place: int) -> Batch:
            number = chosen[place]
            other = {"other_task": self.data.held_out(partners[number]).task} if judged else {}
            return self._held_out_sample(number) | other

        def scores(batch: Batch) -> list[Scored]:
            wordings = [batch["task"], batch["other_task"]] if judged else [batch["task"]]
            (sampled, *shuffled), latents = self._videos_of(model, batch, wordings)
            true, coded = batch["frames"].cpu().numpy(), self.videos.decode(latents)
            return [
                score(
                    batch["task"][i],
                    true[i],
                    sampled[i],
                    coded[i],
                    shuffled[0][i] if judged else None,
                    given=self.config.given_frames,
                    goal=self.config.flow.goal,
                    fps=self.fps,
                    key=batch["key"][i] if number in shown else None,
                    device=self.encoders.device,
                )
                for i, number in enumerate(batch["number"].tolist())
            ]

        return spread(len(chosen), load, scores)

    def _videos_of(
        self, model: nn.Module, batch: Batch, wordings: Sequence[Sequence[str]]
    ) -> tuple[list[NDArray[np.uint8]], Tensor]:
        """The batch's videos for each list of instructions, and its true latents."""
        given = self._encoded(batch)
        latents, noise = given.pop("latents"), self.videos.noise(batch["number"].tolist())
        if self.design.replaces:
            given["latents"] = latents[:, :, self.flow.given(latents.shape[2])]
        negative, _ = self._embed([self.config.sampling.negative_text or ""] * len(latents))
        return [
            self.videos.clips(model, given, self._embed(each)[0], negative, noise) for each in wordings
        ], latents

    def _held_out_sample(self, number: int) -> Batch:
        return self._with_cached(self.data.held_out_sample(number))

    def _with_cached(self, sample: Batch) -> Batch:
        if self._store is None:
            return sample
        return sample | self._store.read(self._store.path_of_pixels(sample["frames"]))

    def _encoded(self, batch: Batch) -> Encoded:
        if self._store is None:
            return self.encoders.clips(batch["frames"])
        return {name: batch[name] for name in ("latents", "side", "image") if name in batch}

    def _embed(self, prompts: Sequence[str]) -> tuple[Tensor, int | None]:
        """Also the most rows before the padding, where the cache knows them."""
        if self._store is None:
            return self.encoders.embed(prompts), None
        text, rows = self._store.embeddings(prompts, self.design.text_length)
        return to_device(text, self.encoders.device), rows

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
        text, rows = self._embed(tasks)
        return flow_loss(model, latents, text, sigmas, noise, error=self.error, text_rows=rows, **inputs)
