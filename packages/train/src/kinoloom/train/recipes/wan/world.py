from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from kinoloom.data_io.sampling import evenly
from kinoloom.models import WanWorld, draw_noise, flow_loss
from kinoloom.runtime.errors import UsageError

from ...assets import Assets
from ...data.rates import action_steps, steps_per_frame
from ..base import Batch, Comparison, Evaluation, Prompt, Spread
from .backbone import WanWindowRecipe
from .scoring import Frames, Scored, psnr, summarize
from .videos import image_conditions


class WanWorldRecipe(WanWindowRecipe):
    """A Wan model is given a frame and the actions that follow it, and makes the video."""

    takes_network = True
    prompt_parts = ("image", "actions")

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        sizes = self.embodiments
        per_frame = sizes.steps // (self.latent_frames - 1) * sizes.action_size
        return WanWorld(self.network(self.spec, device), self.grid, per_frame, len(sizes.named))

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        tasks, sigmas = self.noise_levels(batch, generators)
        encoded = self.encoders.clips(batch["frames"][:, 0])
        latents, text = encoded["latents"], self.encoders.embed(tasks)
        inputs = image_conditions(self.spec, encoded, latents)
        inputs |= {"actions": batch["actions"], "embodiment": batch["embodiment"]}
        noise = draw_noise(latents.shape[1:], generators)
        return flow_loss(
            model, latents, text, sigmas, noise, mask=self.latent_mask(batch), error=self.error, **inputs
        )

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        return self._evaluation(model, spread, only_shown=True).comparisons

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        return self._evaluation(model, spread, only_shown=False)

    def _evaluation(self, model: nn.Module, spread: Spread, *, only_shown: bool) -> Evaluation:
        config = self.config
        windows = self.data.held_out_without_frames()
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
        distances = None if only_shown else self._distances()
        keys = {n: self.data.key_of(windows[n], windows[n].step) for n in shown}

        def load(index: int) -> Batch:
            number = chosen[index]
            alike = [n for n in whole if windows[n].source == windows[number].source]
            others = [n for n in alike if windows[n].episode != windows[number].episode] or alike
            other = others[(alike.index(number) + len(others) // 2) % len(others)]
            return self._held_out_sample(number) | {"other_actions": self._held_out_sample(other)["actions"]}

        def scores(batch: Batch) -> list[Scored]:
            frames, tasks = batch["frames"][:, 0], batch["task"]
            encoded, true = self.encoders.clips(frames), frames.cpu().numpy()

            def sampled_with(actions: Tensor) -> Frames:
                denoiser = partial(model, actions=actions, embodiment=batch["embodiment"])
                return self._sample_clips(denoiser, batch, encoded, tasks)

            sampled, others = sampled_with(batch["actions"]), sampled_with(batch["other_actions"])
            shown_as = [keys.get(number) for number in batch["number"].tolist()]
            scored = self._score_clips(tasks, true, sampled, encoded["latents"], shown_as, distances)
            for each, other, clip in zip(scored, others, true, strict=True):
                each.figures["psnr_other_actions"] = psnr(other[1:], clip[1:])
            return scored

        return summarize(spread(len(chosen), load, scores), self.data.held_out_members(chosen))

    def sample(self, model: nn.Module, prompt: Prompt) -> tuple[Frames, float]:
        return self.videos.windows(partial(model, **self._actions_of(prompt)), prompt), self.fps

    def check_prompt(self, prompt: Prompt) -> None:
        self._actions_of(prompt)

    def _actions_of(self, prompt: Prompt) -> dict[str, Tensor]:
        normalizer = self.embodiments.acting(prompt.robot, "--robot")
        shape = (self.embodiments.steps, self.embodiments.action_size)
        data, given = self.config.data, prompt.actions
        steps = action_steps(steps_per_frame(normalizer.embodiment.fps, data.fps), data.frames - 1, shape[0])
        steps = steps if self.config.version > 1 else list(range(shape[0]))
        wanted = (steps[-1] + 1, normalizer.action_size)
        if given is None or given.shape != wanted or len(prompt.instructions) > 1:
            raise UsageError(
                f"this run makes one clip; give one --instruction, and --actions of shape {wanted}"
            )
        actions = torch.from_numpy(normalizer.normalize_actions(given[steps], None, shape))
        embodiment = torch.tensor([normalizer.number], device=self.device)
        return {"actions": actions[None].to(self.device), "embodiment": embodiment}
