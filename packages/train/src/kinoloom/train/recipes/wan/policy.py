from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kinoloom.data_io import Window
from kinoloom.data_io.sampling.samples import evenly
from kinoloom.models import WanPolicy, WanTransformer, draw_noise, policy_losses, sample_policy, to_device
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say

from ...data.embodiments import Rows
from ...policy import export as bundle
from ...policy.config import WanPolicyConfig
from ...policy.evaluation import environment, roll_out
from ...policy.policy import Policy
from ..base import Assets, Batch, Comparison, Evaluation, Figure, Spread, generators_for
from .backbone import ActingRecipe
from .videos import model_inputs, sampler_for


class PolicyRecipe(ActingRecipe):
    def __init__(self, config: WanPolicyConfig) -> None:
        super().__init__(config)
        self.config, self._sees_ahead = config, config.actions.video_weight > 0

    def open_data(self, part: slice) -> None:
        super().open_data(part)
        robots = {key: source.dataset.robot for key, source in self.data.sources.named.items()}
        self._environment = environment(self.config, robots)

    def measures(self) -> Mapping[str, Tensor]:
        return self._measures

    def plan(self, model: nn.Module, batch: Batch, seeds: Sequence[object]) -> tuple[Tensor, Tensor]:
        """Latents, and actions in the model's units, from the first frame, `state`, `robots` and `task`."""
        wan, first = self.wan, batch["frames"][:, :1]
        generators = [generators_for("act", seed, positions=[0])[0] for seed in seeds]
        history = wan.encoders.latents(first)
        shape = (history.shape[1], self.frames if self._sees_ahead else 1, *history.shape[3:])
        noise = self._noise(shape, generators)
        inputs = self._inputs(batch, wan.encoders.conditions(first, None), noise[0])
        sizes = torch.tensor([units.action_size for units in self.robots.named.values()], device=self.device)
        present = (
            torch.arange(self.robots.action_size, device=self.device) < sizes[batch["robots"], None, None]
        )
        texts = [batch["task"], [self.config.sampling.negative_text or ""] * len(first)]
        text, negative = map(wan.encoders.embed, texts)
        history = history if wan.design.replaces or not self._sees_ahead else history[:, :, :0]
        return sample_policy(
            model, sampler_for(self.config, wan.design), noise, history, present, text, negative, **inputs
        )

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        """The plans that come with the actions."""
        shown = evenly(range(self.data.held_out_count), self.config.eval.videos if self._sees_ahead else 0)

        def plans(batch: Batch) -> list[Comparison]:
            latents, _ = self.plan(model, batch, numbers := batch["number"].tolist())
            return [
                Comparison(
                    true.task,
                    f"step {true.step}",
                    video,
                    true.frames["tiled"],
                    self.wan.fps,
                    key=self.data.key_of(true, true.step),
                )
                for true, video in zip(
                    map(self.data.held_out, numbers), self.wan.videos.decode(latents), strict=True
                )
            ]

        return spread(len(shown), lambda place: self._held_out_sample(shown[place]), plans)

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        figures = self._held_out_errors(model, spread)
        if self._environment is None:
            caption = "Each video shows the plan that came with the actions, and on the right the true clip."
            return Evaluation(figures, self.progress_videos(model, spread), caption)
        make, robot = self._environment
        with self._unsplit(model):  # Two ranks' copies of an environment need not keep in step.
            rolled = roll_out(Policy(self, model, robot), make, self.config, spread)
        return Evaluation(rolled.figures | figures, rolled.comparisons, rolled.caption)

    def export(
        self,
        assets: Assets,
        weights: Iterable[tuple[str, Tensor]],
        out: Path,
        layout: str | None,
        dtype: torch.dtype,
    ) -> None:
        if layout not in (None, "policy"):
            raise UsageError("other programs have no layers for actions; use --to policy")
        bundle.write(out, self.config, assets, {name: each.to(dtype) for name, each in weights})
        if source := self.config.pretrained.path or self.config.pretrained.hub:
            say(f"the export needs the frozen parts of {source}; for a copy elsewhere, set pretrained.path")

    def _wrap(self, video: WanTransformer, grid: tuple[int, int]) -> nn.Module:
        robots = self.robots
        return WanPolicy(video, grid, robots.steps, robots.action_size, robots.state_size, len(robots.named))

    def _noise(self, shape: Sequence[int], generators: Sequence[torch.Generator]) -> tuple[Tensor, Tensor]:
        actions = draw_noise((self.robots.steps, self.robots.action_size), generators)
        return to_device(draw_noise(shape, generators), self.device), to_device(actions, self.device)

    def _inputs(self, batch: Batch, encoded: dict[str, Tensor], like: Tensor) -> dict[str, Tensor]:
        inputs = model_inputs(self.wan.design, encoded, like) | {k: batch[k] for k in ("state", "robots")}
        return inputs | ({"side": inputs["side"][:, :, : like.shape[2]]} if "side" in inputs else {})

    def _losses(
        self,
        model: nn.Module,
        batch: Batch,
        text: Tensor,
        sigmas: Tensor,
        generators: Sequence[torch.Generator],
    ) -> Tensor:
        encoded = self.wan.encoders.clips(batch["frames"][:, : None if self._sees_ahead else 1])
        latents = encoded["latents"].float()
        frames = sigmas if self._sees_ahead else torch.zeros_like(sigmas[:, :1])
        video, actions = policy_losses(
            model,
            (latents, batch["actions"]),
            self._noise(latents.shape[1:], generators),
            (self._real_latents(batch)[:, : latents.shape[2]], batch["real_actions"]),
            torch.cat([frames, sigmas[:, -1:]], dim=1),
            text,
            error=self.wan.error,
            **self._inputs(batch, encoded, latents),
        )
        self._measures = {"action_loss": actions} | ({"video_loss": video} if self._sees_ahead else {})
        return actions + self.config.actions.video_weight * video

    def _held_out_errors(self, model: nn.Module, spread: Spread) -> dict[str, Figure]:
        def chunks(batch: Batch) -> list[Rows]:
            return list(self.plan(model, batch, batch["number"].tolist())[1].cpu().numpy())

        windows = self.data.held_out_numbers()
        made = spread(len(windows), self._held_out_sample, chunks)
        figures = {}
        for name, units in self.robots.named.items():
            mine = [(w, chunk) for w, chunk in zip(windows, made, strict=True) if w.source == name]
            if mine and units.action_size:
                errors = np.concatenate(
                    [_errors(window, partial(units.restore, chunk)) for window, chunk in mine]
                )
                ours, *still = errors.mean(0)
                end = f"_{name}" if name else ""
                figures[f"action_error{end}"] = Figure(
                    float(ours.mean()), "The mean absolute error of held-out chunks, in the robot's units."
                )
                figures[f"action_error_hold_still{end}"] = Figure(
                    float(np.minimum(*still).mean()),
                    "The same for holding still: each dimension at its state or at 0, whichever does better.",
                )
        return figures


def _errors(window: Window, restore: Callable[[Rows | None], Rows]) -> Rows:
    """[real steps, 3, D]: the errors of the policy, of repeating the state, and of zeros."""
    assert window.actions is not None
    state = None if window.state is None else window.state[0]
    guesses = np.zeros((len(window.actions), 3, window.actions.shape[1]), np.float32)
    guesses[:, 0] = restore(state)
    if state is not None:
        guesses[:, 1, : len(state)] = state[: guesses.shape[2]]
    errors: Rows = np.abs(guesses - window.actions[:, None])[~window.padded["actions"]]
    return errors
