from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from kinoloom.data_io.pytorch import ClipStream
from kinoloom.data_io.sampling import evenly
from kinoloom.envs import Judge
from kinoloom.models import draw_noise, flow_loss
from kinoloom.runtime.errors import UsageError

from ...assets import Assets
from ...data.by_shape import by_shape
from ...data.clips import ClipData
from ..base import Batch, Comparison, Evaluation, Prompt, SampleStream, Spread, Work, generators_for
from . import cache, export
from .caching import CachingRecipe
from .config import WanI2VConfig
from .distances import Distances
from .footprint import work
from .scoring import Frames, Scored, judged, summarize
from .videos import image_conditions, prompt_samples

_WAN_FPS = 16.0


class WanVideoRecipe(CachingRecipe):
    """A Wan transformer denoises a clip's latents, given its instruction and as a rule some of its frames."""

    data: ClipData
    takes_prompts = takes_network = True

    def __init__(self, config: WanI2VConfig) -> None:
        super().__init__(config)
        self.prompt_parts = ["image"] * config.takes_frames + ["goal"] * config.flow.goal

    def open_data(self, part: slice) -> None:
        self.source.require_found()
        self._prompts = prompt_samples(self.config)
        self.data = ClipData(self.config, part)

    def prepare(self) -> Assets:
        return self.model_assets(self._codec_clips, self.data.fps) | self.data.assets()

    def untrained_assets(self) -> Assets:
        return self.model_assets(tuple, self.config.data.fps or _WAN_FPS)

    def fill_cache(
        self, assets: Assets, device: torch.device, part: slice, positions: range, *, asked: bool = False
    ) -> None:
        if positions:
            self.data.require_one_shape(positions.start)
        super().fill_cache(assets, device, part, positions, asked=asked)

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        return self.network(self.spec, device)

    def samples(self) -> SampleStream:
        if self._store is not None:
            return cache.CachedStream(self._store, self.data, self.config.run.seed)
        threads = 1 if self.config.data.workers else torch.get_num_threads()
        return ClipStream(self.data.training, self.config.run.seed, threads=threads)

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        tasks, sigmas = self.noise_levels(batch, generators, self._latent_shape(batch)[0])
        if self._store is None and "number" not in batch:
            batch = batch | {"frames": self._augmented(batch["frames"], generators)}
        encoded = self._encoded(batch)
        latents, (text, rows) = encoded["latents"], self._embed_with_rows(tasks)
        noise = draw_noise(latents.shape[1:], generators)
        inputs = image_conditions(self.spec, encoded, latents)
        if latents.shape[2] == 1:  # A picture is made from its text alone.
            inputs = {name: torch.zeros_like(each) for name, each in inputs.items()}
        return flow_loss(model, latents, text, sigmas, noise, error=self.error, text_rows=rows, **inputs)

    def work(self, batch: Batch) -> Work:
        return work(self.config, self.spec, len(batch["task"]), self._latent_shape(batch))

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        shown = evenly(self._sampled_numbers(), self.config.eval.videos)
        videos = [each.comparison for each in self._scores(model, spread, shown, shown, None)]

        def from_prompts(batch: Batch) -> list[Comparison]:
            made = self._sample_clips(model, batch, self._encoded(batch), batch["task"])
            return [
                Comparison(task, name, frames, None, self.fps, key=f"{name}: {task}", name=name)
                for task, name, frames in zip(batch["task"], batch["name"], made, strict=True)
            ]

        if self._prompts and self.flow.noise_range == (0, 1):
            shapes = [each["frames"].shape for each in self._prompts]
            videos += by_shape(spread, shapes, lambda n: self._with_cached(self._prompts[n]), from_prompts)
        if self._store is not None:
            self.encoders.release()
        return [each for each in videos if each]

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        if not (chosen := self._sampled_numbers()):
            return Evaluation()
        judge = self.data.judge if self.config.takes_frames else None
        shown = evenly(chosen, self.config.eval.videos)
        scores = self._scores(model, spread, chosen, shown, judge, self._distances())
        return summarize(scores, self.data.held_out_members(chosen))

    def sample(self, model: nn.Module, prompt: Prompt) -> tuple[Frames, float]:
        self.check_prompt(prompt)
        return self.videos.windows(model, prompt), self.fps

    def batching_of(self, prompt: Prompt) -> tuple[tuple[int, int], int]:
        return self.videos.size_of(prompt), self.videos.at_once

    def sample_batches(
        self, model: nn.Module, batches: Iterable[Sequence[Prompt]]
    ) -> Iterator[tuple[Frames, float]]:
        return ((video, self.fps) for video in self.videos.batches(model, batches))

    def check_prompt(self, prompt: Prompt) -> None:
        if prompt.actions is not None:
            raise UsageError("this run takes no --actions; the recipe wan_world does")
        if (levels := self.flow.noise_range) != (0, 1):
            raise UsageError(
                f"this run trained the noise levels {list(levels)} alone, and a video needs all of them; "
                "export it with `train export --to diffusers`, whose pipeline runs both experts"
            )

    def export(
        self,
        assets: Assets,
        weights: Iterable[tuple[str, Tensor]],
        out: Path,
        layout: str | None,
        dtype: torch.dtype,
    ) -> None:
        layout = layout or "diffusers"
        export.export(self.config, self.source, assets, weights, out, layout, dtype, self.exported)

    def _as_trained_on(self, index: int) -> Frames:
        frames = torch.from_numpy(self.data.training[index].frames)[None]
        return self._augmented(frames, generators_for("codec", positions=[index])).squeeze(0).numpy()

    def _cut_at_random(self) -> bool:
        return any(each.varies for each in self.data.training.members.values())

    def _latent_shape(self, batch: Batch) -> tuple[int, int, int]:
        if "frames" in batch:
            return self.spec.shape(self.config, batch["frames"].shape[1:4])
        frames, height, width = batch["latents"].shape[2:]
        return frames, height, width

    def _sampled_numbers(self) -> list[int]:
        """The held-out clips that get a video. A model for some of the noise levels can make none."""
        if self.flow.noise_range != (0, 1):
            return []
        data, most = self.data, self.config.sampling.clips
        moving = [number for number in range(data.held_out_count) if data.held_out_shape(number)[0] > 1]
        return evenly(moving, len(moving) if most is None else most)

    def _scores(
        self,
        model: nn.Module,
        spread: Spread,
        chosen: Sequence[int],
        shown: Sequence[int],
        judge: Judge | None,
        distances: Distances | None = None,
    ) -> list[Scored]:
        """For a `judge`, each clip is sampled again with another scene's instruction."""
        (generator,) = generators_for("shuffle", positions=[0])
        partners = torch.randperm(self.data.held_out_count, generator=generator).tolist()

        def load(index: int) -> Batch:
            number = chosen[index]
            other = {"other_task": self.data.held_out(partners[number]).task} if judge else {}
            return self._held_out_sample(number) | other

        def scores(batch: Batch) -> list[Scored]:
            encoded, tasks = self._encoded(batch), batch["task"]
            sampled = self._sample_clips(model, batch, encoded, tasks)
            numbers, true = batch["number"].tolist(), batch["frames"].cpu().numpy()
            keys = [key if n in shown else None for n, key in zip(numbers, batch["key"], strict=True)]
            scored = self._score_clips(tasks, true, sampled, encoded["latents"], keys, distances)
            if judge is None:
                return scored
            shuffled = self._sample_clips(model, batch, encoded, batch["other_task"])
            return [judged(judge, *clip) for clip in zip(scored, tasks, sampled, shuffled, strict=True)]

        return by_shape(spread, list(map(self.data.held_out_shape, chosen)), load, scores)

    def _held_out_sample(self, number: int) -> Batch:
        return self._with_cached(self.data.held_out_sample(number))

    def _with_cached(self, sample: Batch) -> Batch:
        if self._store is None:
            return sample
        return sample | self._store.read(self._store.path_of_pixels(sample["frames"]))
