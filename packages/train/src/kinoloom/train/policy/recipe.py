"""The base of the recipes that train on windows, and of all policies."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from kinoloom.data_io.pytorch import WindowStream
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..data.embodiments import Embodiments, Float32
from ..data.run_data import DatasetRecipe
from ..data.windows import ChunkLayout, WindowData, model_inputs_of, training_sample_of
from ..data.windows import WindowLayout as WindowLayout
from ..recipes.base import Batch, Evaluation, Figure, SampleStream, Spread
from .config import PolicyConfig, WindowConfig
from .evaluation import action_errors, choose_environment, closed_loop_evaluation
from .export import write_policy
from .policy import Policy, action_generators, no_previous_actions


class WindowRecipe(DatasetRecipe):
    """A recipe whose sample is a window about one step, with its state and actions normalized."""

    config: WindowConfig
    data: WindowData
    layout = WindowLayout()
    """Which past observations, and which future frames, a sample has."""
    embodiments: Embodiments
    """The sizes of the model's inputs and outputs: `cameras`, `state_size`, `action_size` and `steps`."""

    def open_data(self, part: slice) -> None:
        self.data = WindowData(self.config, part, self.layout, self._chunk_layout())

    def prepare(self) -> Assets:
        return self.data.assets()

    def load_assets(self, assets: Assets, device: torch.device) -> None:
        self.embodiments, self.device = Embodiments(assets, self.config.actions.normalize), device

    def samples(self) -> SampleStream:
        transform = partial(training_sample_of, layout=self.layout, embodiments=self.embodiments)
        return WindowStream(self.data.training, self.config.run.seed, transform=transform)

    def _held_out_sample(self, number: int) -> Batch:
        sample = training_sample_of(self.data.held_out(number), self.layout, self.embodiments)
        return sample | {"number": number}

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

    def policy(self, model: nn.Module, robot: str | None) -> Policy:
        """The trained `model`, acting as that member of the mixture."""
        return Policy(
            partial(self.predict, model), self.config, self.layout, self.embodiments, robot, self.device
        )

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        figures = self._held_out_errors(model, spread)
        if self._environment is None:
            caption = "Each video shows the plan that came with the actions, and on the right the true clip."
            return Evaluation(figures, self.progress_videos(model, spread), caption)
        name, robot = self._environment
        rolled = closed_loop_evaluation(self.policy(model, robot), name, self.config, spread)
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
        cast = {name: each.to(dtype) if each.is_floating_point() else each for name, each in weights}
        write_policy(out, self.config, assets, cast)

    def _held_out_inputs(self, number: int) -> Batch:
        inputs = model_inputs_of(self.data.held_out(number), self.layout, self.embodiments)
        return inputs | no_previous_actions(self.embodiments) | {"number": number}

    def _held_out_errors(self, model: nn.Module, spread: Spread) -> dict[str, Figure]:
        def chunks(batch: Batch) -> list[Float32]:
            generators = action_generators(batch["number"].tolist())
            return list(self.predict(model, batch, generators).float().cpu().numpy())

        windows = self.data.held_out_without_frames()
        return action_errors(windows, spread(len(windows), self._held_out_inputs, chunks), self.embodiments)

    def _chunk_layout(self) -> ChunkLayout:
        actions = self.config.actions
        return ChunkLayout(
            actions.chunk, {key: actions.mix.get(key, actions).relative for key in self.config.data.members()}
        )
