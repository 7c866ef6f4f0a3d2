"""A trained policy, from a robot's observations to actions in that robot's units."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import default_collate

from kinoloom.data_io import Window
from kinoloom.data_io.sampling import tiled
from kinoloom.runtime.terminal import say

from ..data.embodiments import Embodiments, Float32
from ..data.windows import WindowLayout, model_inputs_of, steps_per_frame
from ..distributed.precision import autocast
from ..recipes.base import Batch, generators_for
from .config import PolicyConfig
from .observations import Observation


@dataclass(frozen=True)
class _Step:
    """What is kept of an observation: its pictures at the model's size, and its state."""

    pictures: list[NDArray[np.uint8]]
    state: Float32 | None


@dataclass
class EpisodeState:
    """All that a policy remembers of one episode."""

    seed: int
    history: deque[_Step]
    """The newest steps, as many as the model needs."""
    instruction: str | None = None
    steps: int = 0
    calls: int = 0
    previous_actions: Float32 = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    delay: int = 0


def action_generators(keys: Iterable[object]) -> list[torch.Generator]:
    """The generators of `predict`, whose numbers depend on each key alone."""
    return [generators_for("act", key, positions=[0])[0] for key in keys]


def no_previous_actions(embodiments: Embodiments) -> Batch:
    actions = np.zeros((embodiments.steps, embodiments.action_size), np.float32)
    return {"previous_actions": actions, "previous_mask": np.zeros(embodiments.steps, bool), "delay": 0}


class Policy:
    """A trained policy, as `load_policy` gives it."""

    def __init__(
        self,
        predict: Callable[[Batch, Sequence[torch.Generator]], Tensor],
        config: PolicyConfig,
        layout: WindowLayout,
        embodiments: Embodiments,
        robot: str | None,
        device: torch.device,
    ) -> None:
        self._predict, self._config, self._layout, self._device = predict, config, layout, device
        self._embodiments, self._normalizer = embodiments, embodiments.acting(robot, "inputs.robot")
        stride = steps_per_frame(self._normalizer.embodiment.fps, config.data.fps)
        self._frame_steps, self._state_steps = (
            np.rint(np.multiply(offsets, stride)).astype(int)
            for offsets in (layout.past_frames, layout.state)
        )
        self.history_steps = int(-min(self._frame_steps[0], self._state_steps[0]))
        """How many steps before the present the policy looks back."""
        self.reset()

    @property
    def metadata(self) -> dict[str, Any]:
        """What the policy takes and gives."""
        normalizer, config = self._normalizer, self._config
        return {
            "cameras": list(normalizer.embodiment.cameras),
            "image_size": list(config.data.size),
            "state_dim": normalizer.state_size,
            "action_dim": normalizer.action_size,
            "action_horizon": config.actions.chunk,
            "history_steps": self.history_steps,
            "fps": normalizer.embodiment.fps,
        }

    def reset(self, seed: int = 0) -> None:
        """Start an episode. After it, the same observations give the same actions."""
        self._episode = self.new_episode(seed)

    def observe(self, observation: Any) -> None:
        """Add a step at which the policy is not asked to act. One with `history_steps` needs every step."""
        self.remember(self._episode, Observation(observation, self._config.inputs))

    def act(
        self,
        observation: Any,
        *,
        previous_actions: ArrayLike = (),
        delay: int = 0,
        episode: EpisodeState | None = None,
    ) -> Float32:
        """The next actions, [chunk, D], in the robot's own units and at its dataset's rate.

        `observation` is a dict with a picture of any size for each camera, the state and the instruction:
        under the dataset's names, or as "image", "state" and "prompt". A malformed one raises `ValueError`.
        `previous_actions`, [N, D], are those of the last chunk that have not been carried out, and the robot
        will carry out `delay` of them before it has the answer. `episode` is one from `new_episode`, for
        several robots at once.
        """
        episode, size = episode or self._episode, self._normalizer.action_size
        previous = np.asarray(previous_actions, np.float32)
        previous = previous if previous.size else previous.reshape(0, size)
        if previous.shape[1:] != (size,) or not 0 <= delay <= len(previous) <= self._embodiments.steps:
            raise ValueError(
                f"previous_actions must be [N, {size}], with delay <= N <= {self._embodiments.steps}, "
                f"not {list(previous.shape)} with a delay of {delay}"
            )
        self.remember(episode, Observation(observation, self._config.inputs))
        episode.previous_actions, episode.delay = previous, delay
        (actions,) = self.act_in([episode], [(episode.seed, episode.calls)])
        episode.calls += 1
        return actions

    def new_episode(self, seed: int = 0) -> EpisodeState:
        return EpisodeState(seed, deque(maxlen=self.history_steps + 1))

    def remember(self, episode: EpisodeState, observation: Observation) -> None:
        """Add the observation of an episode's next step."""
        pictures, size = observation.pictures(self._normalizer.embodiment.cameras), self._config.data.size
        groups = [pictures] if self._layout.tiled else [[picture] for picture in pictures]
        step = _Step([tiled(group, size) for group in groups], observation.state(self._normalizer))
        episode.instruction = observation.instruction()
        episode.history.append(step)
        episode.steps += 1

    def act_in(self, episodes: Sequence[EpisodeState], noise_keys: Sequence[object]) -> list[Float32]:
        """A chunk for each episode, from its newest step on, in one batch."""
        windows = [self._window(episode) for episode in episodes]
        batch = default_collate([self._inputs(*pair) for pair in zip(episodes, windows, strict=True)])
        batch = {
            key: each.to(self._device) if isinstance(each, Tensor) else each for key, each in batch.items()
        }
        with torch.no_grad(), autocast(self._config, self._device):
            chunks = self._predict(batch, action_generators(noise_keys)).float().cpu().numpy()
        if not np.isfinite(chunks).all():
            raise ValueError(
                "the policy gave NaN or infinity; check that the state is in the dataset's units"
            )
        pairs = zip(chunks, windows, strict=True)
        return [self._normalizer.unnormalize_actions(chunk, window.state) for chunk, window in pairs]

    def _window(self, episode: EpisodeState) -> Window:
        """The episode's past as a dataset would give it. Steps before the first repeat that one."""
        newest = len(episode.history) - 1
        of_frames, of_state = (
            [episode.history[max(newest + step, 0)] for step in steps]
            for steps in (self._frame_steps, self._state_steps)
        )
        videos = zip(*(step.pictures for step in of_frames), strict=True)
        states = [step.state for step in of_state if step.state is not None]
        return Window(
            frames={str(number): np.stack(video) for number, video in enumerate(videos)},
            state=np.stack(states) if states else None,
            actions=None,
            padded={"frames": newest + self._frame_steps < 0},
            task=self._default_instruction if episode.instruction is None else episode.instruction,
            episode=0,
            step=episode.steps - 1,
            source=self._normalizer.embodiment.name,
        )

    def _inputs(self, episode: EpisodeState, window: Window) -> Batch:
        inputs = model_inputs_of(window, self._layout, self._embodiments)
        inputs |= no_previous_actions(self._embodiments)
        if count := len(episode.previous_actions):
            shape = inputs["previous_actions"].shape
            inputs["previous_actions"] = self._normalizer.normalize_actions(
                episode.previous_actions, window.state, shape
            )
            inputs["previous_mask"][:count] = True
        return inputs | {"delay": episode.delay}

    @cached_property
    def _default_instruction(self) -> str:
        """The instruction for an observation that brings none."""
        known = self._embodiments.instructions.get(self._normalizer.embodiment.name, [])
        if len(known) > 1 and all(known):
            say(
                "warning: an observation has no instruction, and the policy was trained on several, such as "
                f'{known[0]!r}; add a "prompt", or set inputs.instruction'
            )
        return known[0] if len(known) == 1 else ""
