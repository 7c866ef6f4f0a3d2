from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from kinoloom.data_io import Clips
from kinoloom.data_io.pytorch import ClipStream
from kinoloom.data_io.sampling import evenly
from kinoloom.envs import Judge
from kinoloom.models import draw_noise, flow_loss
from kinoloom.runtime.errors import UsageError

from ...assets import Assets
from ...data.clips import ClipData
from ..base import Batch, Comparison, Evaluation, Prompt, SampleStream, Spread, generators_for
from . import cache, export
from .caching import CachingRecipe
from .scoring import Frames, Scored, judged, summarize
from .videos import image_conditions, prompt_samples

_WAN_FPS = 16.0


class WanVideoRecipe(CachingRecipe):
    """A Wan transformer denoises a clip's latents, given its instruction and as a rule some of its frames."""

    data: ClipData
    takes_prompts = True

    def open_data(self, part: slice) -> None:
        self.source.require_found()
        self._prompts = prompt_samples(self.config)
        self.data = ClipData(self.config, part)

    def prepare(self) -> Assets:
        clips = self.data.training

        def as_trained_on(index: int) -> Frames:
            frames = torch.from_numpy(clips[index].frames)[None]
            return self._augmented(frames, generators_for("codec", positions=[index])).squeeze(0).numpy()

        chosen = clips.spread(self.config.codec.clips)
        return self.model_assets(lambda: map(as_trained_on, chosen), self.data.fps) | self.data.assets()

    def untrained_assets(self) -> Assets:
        return self.model_assets(tuple, self.config.data.fps or _WAN_FPS)

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        return self.network(self.spec, device)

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
        latents, (text, rows) = encoded["latents"], self._embed_with_rows(tasks)
        noise = draw_noise(latents.shape[1:], generators)
        inputs = image_conditions(self.spec, encoded, latents)
        return flow_loss(model, latents, text, sigmas, noise, error=self.error, text_rows=rows, **inputs)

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
            videos += spread(len(self._prompts), lambda n: self._with_cached(self._prompts[n]), from_prompts)
        if self._store is not None:
            self.encoders.release()
        return [each for each in videos if each]

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        if not (chosen := self._sampled_numbers()):
            return Evaluation()
        judge = self.data.judge if self.config.takes_frames else None
        return summarize(self._scores(model, spread, chosen, evenly(chosen, self.config.eval.videos), judge))

    def sample(self, model: nn.Module, prompt: Prompt) -> tuple[Frames, float]:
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
        export.export(self.config, self.source, assets, weights, out, layout or "diffusers", dtype)

    def _cut_at_random(self) -> bool:
        return any(isinstance(each, Clips) and each.varies for each in self.data.training.members.values())

    def _sampled_numbers(self) -> list[int]:
        """The held-out clips that get a video. A model for some of the noise levels can make none."""
        if self.flow.noise_range != (0, 1):
            return []
        count, most = self.data.held_out_count, self.config.sampling.clips
        return evenly(range(count), count if most is None else most)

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

        def load(index: int) -> Batch:
            number = chosen[index]
            other = {"other_task": self.data.held_out(partners[number]).task} if judge else {}
            return self._held_out_sample(number) | other

        def scores(batch: Batch) -> list[Scored]:
            encoded, tasks = self._encoded(batch), batch["task"]
            sampled = self._sample_clips(model, batch, encoded, tasks)
            numbers, true = batch["number"].tolist(), batch["frames"].cpu().numpy()
            keys = [key if n in shown else None for n, key in zip(numbers, batch["key"], strict=True)]
            scored = self._score_clips(tasks, true, sampled, encoded["latents"], keys)
            if judge is None:
                return scored
            shuffled = self._sample_clips(model, batch, encoded, batch["other_task"])
            return [judged(judge, *clip) for clip in zip(scored, tasks, sampled, shuffled, strict=True)]

        return spread(len(chosen), load, scores)

    def _held_out_sample(self, number: int) -> Batch:
        return self._with_cached(self.data.held_out_sample(number))

    def _with_cached(self, sample: Batch) -> Batch:
        if self._store is None:
            return sample
        return sample | self._store.read(self._store.path_of_pixels(sample["frames"]))
