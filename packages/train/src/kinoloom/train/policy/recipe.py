"""The base of the recipes that train on windows, and of all policies."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from kinoloom.data_io.pytorch import WindowStream
from kinoloom.data_io.sampling import WindowBatch
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..data.embodiments import Embodiments, Float32
from ..data.run_data import DatasetRecipe
from ..data.windows import ChunkLayout, WindowData, model_inputs_of, only_sample, training_batch_of
from ..data.windows import WindowLayout as WindowLayout
from ..recipes.base import Batch, Evaluation, Figure, SampleStream, Spread
from .actions import RelativeActions
from .config import PolicyConfig, WindowConfig
from .environment import choose_environment
from .evaluation import closed_loop_evaluation, try_out
from .export import write_policy
from .held_out import action_errors
from .policy import Policy, action_generators, no_previous_actions

_JITTER = 0.3
"""Each row of the state has this share of the noise's deviation of its own, which blurs its movement."""


class WindowRecipe(DatasetRecipe):
    """A recipe whose sample is a window about one step, with its state and actions normalized."""

    config: WindowConfig
    data: WindowData
    layout = WindowLayout()
    """Which past observations, and which future frames, a sample has."""
    embodiments: Embodiments
    """The sizes of the model's inputs and outputs: `cameras`, `state_size`, `action_size` and `steps`."""

    def open_data(self, part: slice) -> None:
        mode = self.config.actions.normalize
        self.data = WindowData(self.config, part, self.layout, self._chunk_layout(), mode)

    def prepare(self) -> Assets:
        return self.data.assets()

    def load_assets(self, assets: Assets, device: torch.device) -> None:
        self.embodiments, self.device = Embodiments(assets, self.config.actions.normalize), device

    def samples(self) -> SampleStream:
        transform = partial(training_batch_of, layout=self.layout, embodiments=self.embodiments)
        return WindowStream(self.data.training, self.config.run.seed, transform=transform)

    def _held_out_sample(self, number: int) -> Batch:
        windows = WindowBatch.of([self.data.held_out(number)])
        batch = training_batch_of(windows, self.layout, self.embodiments)
        if bound := self.embodiments.named[windows.source].transform.bound:
            # A joint that never moved in training would otherwise be all of the held-out loss.
            batch["actions"] = batch["actions"].clip(-2 * bound, 2 * bound)
        return only_sample(batch) | {"number": number}

    def _chunk_layout(self) -> ChunkLayout | None:
        return None


class PolicyRecipe(WindowRecipe):
    """A policy is `build_model`, `loss` and `predict`. It gets evaluation, rollouts, export and serving.

    A batch has these, in the model's units. `predict` is given only the past, and `loss` the targets too.

    frames: [B, cameras, N, H, W, 3] uint8, at the offsets of `layout.frames`.
    frame_mask: [B, N], false for a picture outside the episode, which repeats the nearest.
    state: [B, S, state_size], at the offsets of `layout.state`.
    task: the instructions, as a list of texts.
    embodiment: [B], the number of each sample's robot in a mixture.
    action_dims: [B, action_size], true for the dimensions that this robot has.
    actions, action_mask: for `loss`, [B, steps, action_size]; the mask is false for padding.
    previous_actions, previous_mask: for `predict`, [B, steps, action_size] and [B, steps]: what is left of
        the chunk before, from the present step on.
    delay: for `predict`, [B]: how many of those the robot will carry out while it waits for the answer.
    """

    config: PolicyConfig

    @abstractmethod
    def predict(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        """The next actions, [B, steps, action_size]. Each sample draws from its own generator."""

    def open_data(self, part: slice) -> None:
        super().open_data(part)
        robots = {key: source.dataset.robot for key, source in self.data.sources.named.items()}
        self._environment = choose_environment(self.config, robots)

    def with_state_noise(self, batch: Batch, normal: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
        """The state with K draws of noise added, and for each the targets that mean the same actions.

        `normal`, [B, K, (1 + S) * state_size], is standard normal: an offset for all rows, then one for each.
        The state is [B, K, S, state_size] and the targets [B, K, steps, action_size], in the model's units as
        `deviation` is. Padding gets no noise, nor does a quaternion that actions count from.
        """
        free, slopes = (each[batch["embodiment"]] for each in self._state_slopes)
        rows = torch.unflatten(normal, 2, (1 + batch["state"].shape[1], free.shape[1]))
        noise = deviation * (rows[:, :, :1] + _JITTER * rows[:, :, 1:]) * free[:, None, None]
        with torch.autocast(noise.device.type, enabled=False):
            shift = (noise[:, :, -1] @ slopes.flatten(2)).unflatten(2, slopes.shape[2:])
        return batch["state"][:, None] + noise, batch["actions"][:, None] + shift

    def policy(self, model: nn.Module, robot: str | None) -> Policy:
        """The trained `model`, acting as that member of the mixture."""
        return Policy(
            partial(self.predict, model), self.config, self.layout, self.embodiments, robot, self.device
        )

    def check_evaluation(self) -> None:
        if (environment := self._environment) is not None:
            shape = (self.embodiments.steps, self.embodiments.action_size)

            def untrained(batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
                return torch.zeros(len(generators), *shape)

            rest = (self.config, self.layout, self.embodiments, environment.robot, self.device)
            try_out(Policy(untrained, *rest), environment.as_seen_by(self.embodiments))

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        figures = self._held_out_errors(model, spread)
        if self._environment is None:
            caption = "Each video shows the plan that came with the actions, and on the right the true clip."
            return Evaluation(figures, self.progress_videos(model, spread), caption)
        policy = self.policy(model, self._environment.robot)
        rolled = closed_loop_evaluation(policy, self._environment.as_seen_by(self.embodiments), spread)
        return replace(rolled, figures=rolled.figures | figures)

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
        cast = {name: each.to(dtype) if each.is_floating_point() else each for name, each in weights}
        write_policy(out, self.config, assets, cast)

    def _held_out_inputs(self, number: int) -> Batch:
        inputs = model_inputs_of(WindowBatch.of([self.data.held_out(number)]), self.layout, self.embodiments)
        return only_sample(inputs | no_previous_actions(self.embodiments, 1)) | {"number": number}

    @cached_property
    def _state_slopes(self) -> list[Tensor]:
        return [torch.from_numpy(each).to(self.device) for each in self.embodiments.state_slopes()]

    def _held_out_errors(self, model: nn.Module, spread: Spread) -> dict[str, Figure]:
        def chunks(batch: Batch) -> list[Float32]:
            generators = action_generators(batch["number"].tolist())
            return list(self.predict(model, batch, generators).float().cpu().numpy())

        windows = self.data.held_out_without_frames()
        return action_errors(windows, spread(len(windows), self._held_out_inputs, chunks), self.embodiments)

    def _chunk_layout(self) -> ChunkLayout:
        actions, names = self.config.actions, set(RelativeActions.model_fields)
        members = {key: actions.mix.get(key, actions) for key in self.config.data.members()}
        return ChunkLayout(
            actions.chunk, {key: each.model_dump(include=names) for key, each in members.items()}
        )
