from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoloom.data_io import Clips
from kinoloom.data_io.pytorch import ClipStream
from kinoloom.data_io.sampling import evenly
from kinoloom.envs import Judge
from kinoloom.models import (
    draw_noise,
    flow_loss,
    random_shift,
    to_device,
)
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say

from ...assets import Assets
from ...data.clips import ClipData
from ..base import Batch, Comparison, Evaluation, Prompt, SampleStream, Spread, generators_for
from . import cache, export
from .backbone import WanRecipe
from .config import WanI2VConfig
from .encoders import Encoded, Encoders
from .pretrained_source import as_usage_errors
from .scoring import Scored, judged, score, summarize
from .spec import stored_spec
from .videos import model_inputs, prompt_samples

_WAN_FPS = 16.0


class WanVideoRecipe(WanRecipe):
    """A Wan transformer denoises a clip's latents, given its instruction and as a rule some of its frames."""

    takes_prompts = True

    def __init__(self, config: WanI2VConfig) -> None:
        super().__init__(config)
        self.config = config
        self._store: cache.Store | None = None

    def open_data(self, part: slice) -> None:
        self.source.require_found()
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

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        return self.network(self.spec, device)

    def load_encoders(self) -> None:
        if self._store is None:
            super().load_encoders()

    def samples(self) -> SampleStream:
        if self._store is not None:
            return cache.CachedStream(self._store, self.data, self.config.run.seed)
        threads = 1 if self.config.data.workers else torch.get_num_threads()
        return ClipStream(self.data.training, self.config.run.seed, threads=threads)

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        tasks, sigmas = self.noise_levels(batch, generators)
        if self._store is None and "number" not in batch:
            batch = batch | {"frames": self._augmented(batch["frames"], generators)}
        encoded = self._encoded(batch)
        latents, (text, rows) = encoded["latents"], self._embed(tasks)
        noise, inputs = draw_noise(latents.shape[1:], generators), model_inputs(self.spec, encoded, latents)
        return flow_loss(model, latents, text, sigmas, noise, error=self.error, text_rows=rows, **inputs)

    def check_skipped(self, causes: Mapping[str, int]) -> None:
        self.data.check_skipped(causes)

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float | None:
        def losses(batch: Batch) -> list[float]:
            return self.loss(
                model, batch, generators_for("held out", positions=batch["number"].tolist())
            ).tolist()

        count = self.data.held_out_count
        return float(np.mean(spread(count, self._held_out_sample, losses))) if count else None

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        shown = evenly(self._sampled_numbers(), self.config.eval.videos)
        videos = [each.comparison for each in self._scores(model, spread, shown, shown, None)]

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
        judge = self.data.judge if self.config.takes_frames else None
        return summarize(self._scores(model, spread, chosen, evenly(chosen, self.config.eval.videos), judge))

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
        spec = stored_spec(self.config, assets)
        with as_usage_errors():
            export.export(
                self.config,
                spec,
                self.source,
                assets,
                weights,
                out=out,
                layout=layout or "diffusers",
                dtype=dtype,
            )

    def _shifts(self) -> bool:
        augment = self.config.augment
        episodes = sum(len(each.training) for each in self.data.sources.named.values())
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
        self,
        model: nn.Module,
        spread: Spread,
        chosen: Sequence[int],
        shown: Sequence[int],
        judge: Judge | None,
    ) -> list[Scored]:
        """For a `judge`, each clip is sampled again with another scene's instruction."""
        (generator,) = generators_for("shuffle", positions=[0])
        partners = torch.randperm(self.data.held_out_count, generator=generator).tolist()

        def load(place: int) -> Batch:
            number = chosen[place]
            other = {"other_task": self.data.held_out(partners[number]).task} if judge else {}
            return self._held_out_sample(number) | other

        def scores(batch: Batch) -> list[Scored]:
            wordings = [batch["task"], batch["other_task"]] if judge else [batch["task"]]
            (sampled, *shuffled), latents = self._videos_of(model, batch, wordings)
            true, coded = batch["frames"].cpu().numpy(), self.videos.decode(latents)
            scored = [
                score(
                    batch["task"][i],
                    true[i],
                    sampled[i],
                    coded[i],
                    given=self.config.given_frames,
                    goal=self.config.flow.goal,
                    fps=self.fps,
                    key=batch["key"][i] if number in shown else None,
                    device=self.encoders.device,
                )
                for i, number in enumerate(batch["number"].tolist())
            ]
            if judge is None:
                return scored
            return [
                judged(each, judge, *clip)
                for each, *clip in zip(scored, batch["task"], sampled, shuffled[0], strict=True)
            ]

        return spread(len(chosen), load, scores)

    def _videos_of(
        self, model: nn.Module, batch: Batch, wordings: Sequence[Sequence[str]]
    ) -> tuple[list[NDArray[np.uint8]], Tensor]:
        """The batch's videos for each list of instructions, and its true latents."""
        given = self._encoded(batch)
        latents, noise = given.pop("latents"), self.videos.noise(batch["number"].tolist())
        if self.spec.replaces:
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
        text, rows = self._store.embeddings(prompts, self.spec.text_length)
        return to_device(text, self.encoders.device), rows
