from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kinoloom.data_io.sampling.samples import evenly
from kinoloom.models import WanTransformer, WanWorld, draw_noise, flow_loss
from kinoloom.runtime.errors import UsageError

from ..base import Batch, Comparison, Evaluation, Figure, Prompt, Spread
from .backbone import ActingRecipe
from .scoring import Scored, psnr, score, summarize
from .videos import model_inputs


class WorldRecipe(ActingRecipe):
    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        return self._evaluation(model, spread, only_shown=True).comparisons

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        return self._evaluation(model, spread, only_shown=False)

    def _evaluation(self, model: nn.Module, spread: Spread, *, only_shown: bool) -> Evaluation:
        config, wan = self._config, self.wan
        windows = self.data.held_out_numbers()
        whole = [
            n
            for n, each in enumerate(windows)
            if each.actions is not None and not each.padded["frames"].any()
        ]
        chosen = evenly(whole, len(whole) if config.sampling.clips is None else config.sampling.clips)
        shown = evenly(chosen, config.eval.videos)
        chosen = shown if only_shown else chosen
        if not chosen:
            return Evaluation()
        keys = {n: self.data.key_of(windows[n], windows[n].step) for n in shown}

        def load(place: int) -> Batch:
            number = chosen[place]
            alike = [n for n in whole if windows[n].source == windows[number].source]
            others = [n for n in alike if windows[n].episode != windows[number].episode] or alike
            other = others[(alike.index(number) + len(others) // 2) % len(others)]
            return self._held_out_sample(number) | {"other_actions": self._held_out_sample(other)["actions"]}

        def scores(batch: Batch) -> list[tuple[Scored, float]]:
            numbers, given = batch["number"].tolist(), wan.encoders.clips(batch["frames"])
            latents = given.pop("latents")
            given |= {"latents": latents[:, :, :1]} if wan.design.replaces else {}
            texts = [batch["task"], [config.sampling.negative_text or ""] * len(numbers)]
            text, negative = map(wan.encoders.embed, texts)
            sampled, misled = (
                wan.videos.clips(
                    partial(model, actions=actions, robots=batch["robots"]),
                    given,
                    text,
                    negative,
                    wan.videos.noise(numbers),
                )
                for actions in (batch["actions"], batch["other_actions"])
            )
            true, coded = batch["frames"].cpu().numpy(), wan.videos.decode(latents)
            scored = partial(score, shuffled=None, given=1, fps=wan.fps, device=self.device)
            return [
                (
                    scored(batch["task"][i], true[i], sampled[i], coded[i], key=keys.get(number)),
                    psnr(misled[i, 1:], true[i, 1:]),
                )
                for i, number in enumerate(numbers)
            ]

        clips, misled = zip(*spread(len(chosen), load, scores), strict=True)
        evaluation = summarize(list(clips))
        evaluation.figures["psnr_other_actions"] = Figure(
            float(np.mean(misled)),
            "The PSNR with another episode's actions, or a lone one's from another time.",
        )
        return evaluation

    def sample(self, model: nn.Module, prompt: Prompt) -> tuple[NDArray[np.uint8], float]:
        units = self.robots.acting(prompt.robot, "--robot")
        shape = (self.robots.steps, self.robots.action_size)
        wanted = (shape[0], units.action_size)
        if prompt.actions is None or prompt.actions.shape != wanted or len(prompt.instructions) > 1:
            raise UsageError(
                f"this run makes one clip; give one --instruction, and --actions of shape {wanted}"
            )
        actions = torch.from_numpy(units.actions(prompt.actions, None, shape))[None].to(self.device)
        told = partial(model, actions=actions, robots=torch.tensor([units.number], device=self.device))
        return self.wan.videos.windows(told, prompt), self.wan.fps

    def _wrap(self, video: WanTransformer, grid: tuple[int, int]) -> nn.Module:
        per_frame = self.robots.steps // (self.frames - 1) * self.robots.action_size
        return WanWorld(video, grid, per_frame, len(self.robots.named))

    def _losses(
        self,
        model: nn.Module,
        batch: Batch,
        text: Tensor,
        sigmas: Tensor,
        generators: Sequence[torch.Generator],
    ) -> Tensor:
        encoded = self.wan.encoders.clips(batch["frames"])
        latents = encoded["latents"]
        inputs = model_inputs(self.wan.design, encoded, latents) | {
            k: batch[k] for k in ("actions", "robots")
        }
        noise = draw_noise(latents.shape[1:], generators)
        real = self._real_latents(batch)
        return flow_loss(model, latents, text, sigmas, noise, counted=real, error=self.wan.error, **inputs)
