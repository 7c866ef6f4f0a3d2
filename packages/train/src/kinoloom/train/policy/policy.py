"""A trained policy, from a robot's observations to actions in that robot's units."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kinoloom.data_io.sampling import WindowBatch, tiled
from kinoloom.runtime.terminal import say

from ..data.embodiments import Embodiments, Float32
from ..data.rates import steps_per_frame
from ..data.windows import WindowLayout, model_inputs_of
from ..distributed.precision import autocast
from ..recipes.base import Batch, generators_for
from .cameras import as_camera
from .config import PolicyConfig
from .gaps import state_between, steps_taken
from .observations import Observation
from .ranges import StateRange


@dataclass
class _Step:
    """What is kept of an observation: its state, and its pictures if it had any."""

    state: Float32 | None
    pictures: list[NDArray[np.uint8]]
    is_fitted: bool = False
    """Whether the pictures are at the model's size yet."""


@dataclass
class EpisodeState:
    """All that a policy remembers of one episode."""

    seed: int
    history: deque[_Step]
    """The newest steps, as many as the model needs."""
    instruction: str | None = None
    steps: int = 0
    calls: int = 0
    unseen: Float32 | None = None
    """The chunk that `act` gave, until the next observation."""
    previous_actions: Float32 = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    delay: int = 0


def action_generators(keys: Iterable[object]) -> list[torch.Generator]:
    """The generators of `predict`, whose numbers depend on each key alone."""
    return [generators_for("act", key, positions=[0])[0] for key in keys]


def no_previous_actions(embodiments: Embodiments, count: int) -> Batch:
    return {
        "previous_actions": np.zeros((count, embodiments.steps, embodiments.action_size), np.float32),
        "previous_mask": np.zeros((count, embodiments.steps), bool),
        "delay": np.zeros(count, np.int64),
    }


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
        self._predict, self._config, self._layout, self.device = predict, config, layout, device
        self._embodiments, self._normalizer = embodiments, embodiments.acting(robot, "inputs.robot")
        self._range = StateRange(self._normalizer)
        stride = steps_per_frame(self._normalizer.embodiment.fps, config.data.fps)
        self._frame_steps, self._state_steps = (
            np.rint(np.multiply(offsets, stride)).astype(int)
            for offsets in (layout.past_frames, layout.state)
        )
        oldest_state = self._state_steps[0] if self._normalizer.state_size else 0
        self.history_steps = int(-min(self._frame_steps[0], oldest_state))
        """How many steps before the present the policy looks back."""
        self.picture_lags = frozenset(-int(step) for step in self._frame_steps)
        """How many steps before it acts the policy needs pictures. At other steps the state will do."""
        self.reset()

    @property
    def metadata(self) -> dict[str, Any]:
        """What the policy takes and gives."""
        normalizer, config = self._normalizer, self._config
        return {
            "cameras": list(normalizer.embodiment.cameras),
            "camera_sizes": dict(normalizer.embodiment.camera_sizes),
            "way_up": dict(normalizer.embodiment.way_up),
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

    def observe(self, observation: Any, *, episode: EpisodeState | None = None) -> None:
        """Add a step at which the policy is not asked to act.

        One with `history_steps` needs that many before each `act`, but pictures only at its `picture_lags`.
        """
        self.remember(episode or self._episode, Observation(observation, self._config.inputs), checked=True)

    def act(
        self,
        observation: Any,
        *,
        previous_actions: ArrayLike = (),
        delay: int = 0,
        episode: EpisodeState | None = None,
    ) -> Float32:
        """The next actions, [chunk, D], in the robot's own units and at its dataset's rate.

        `observation` is a dict with a picture for each camera, the state and the instruction: under the
        dataset's names, or as "image", "state" and "prompt". One that cannot be right raises `ValueError`.
        `previous_actions`, [N, D], are those of the last chunk that have not been carried out, and the robot
        will carry out `delay` of them before it has the answer. `episode` is one from `new_episode`, for
        several robots at once. With no `observe` since the last call, the steps in between are estimated.
        """
        episode, size = episode or self._episode, self._normalizer.action_size
        previous = np.asarray(previous_actions, np.float32)
        previous = previous if previous.size else previous.reshape(0, size)
        if previous.shape[1:] != (size,) or not 0 <= delay <= len(previous) <= self._embodiments.steps:
            raise ValueError(
                f"previous_actions must be [N, {size}], with delay <= N <= {self._embodiments.steps}, "
                f"not {list(previous.shape)} with a delay of {delay}"
            )
        if not np.isfinite(previous).all():
            raise ValueError("previous_actions hold NaN or infinity")
        unseen, seen = episode.unseen, Observation(observation, self._config.inputs)
        self.remember(episode, seen, acting=True, checked=True)
        if self.history_steps and unseen is not None:
            self._fill_in(episode.history, unseen, left=len(previous))
        episode.previous_actions, episode.delay = previous, delay
        (actions,) = self.act_in([episode], [(episode.seed, episode.calls)])
        episode.calls, episode.unseen = episode.calls + 1, actions.copy()
        return actions

    def new_episode(self, seed: int = 0) -> EpisodeState:
        return EpisodeState(seed, deque(maxlen=self.history_steps + 1))

    def remember(
        self,
        episode: EpisodeState,
        observation: Observation,
        *,
        acting: bool = False,
        checked: bool = False,
    ) -> None:
        """Add the observation of an episode's next step, which unless `acting` may be the state alone.

        Unless it is `checked`, only the first state must be in range: a simulator goes where it is driven.
        """
        pictures, robot = [], self._normalizer.embodiment
        if acting or observation.has_picture():
            given = zip(robot.cameras, observation.pictures(robot.cameras, robot.unused_cameras), strict=True)
            # The caller may use its arrays again before they are fitted.
            pictures = [
                as_camera(name, each, robot.camera_sizes.get(name), self._config.inputs.fit).copy()
                for name, each in given
            ]
        step = _Step(observation.state(self._normalizer), pictures)
        if step.state is not None and (checked or not episode.history):
            self._range.require_near(step.state, episode.history[-1].state if episode.history else None)
        instruction = observation.instruction()
        episode.instruction = self._task(instruction) if acting else instruction
        episode.history.append(step)
        episode.steps, episode.unseen = episode.steps + 1, None

    def act_in(self, episodes: Sequence[EpisodeState], noise_keys: Sequence[object]) -> list[Float32]:
        """A chunk for each episode, from its newest step on, in one batch."""
        windows = self._windows(episodes)
        batch = {
            key: torch.from_numpy(each).to(self.device) if isinstance(each, np.ndarray) else each
            for key, each in self._inputs(episodes, windows).items()
        }
        with torch.no_grad(), autocast(self._config, self.device, acting=True):
            chunks = self._predict(batch, action_generators(noise_keys)).float().cpu().numpy()
        if not np.isfinite(chunks).all():
            raise ValueError(
                "the policy gave NaN or infinity; check that the state is in the dataset's units"
            )
        return list(self._normalizer.unnormalize_actions(chunks, windows.state))

    def _fill_in(self, history: deque[_Step], chunk: Float32, left: int) -> None:
        """Put a steady movement between the two newest steps, in which a part of `chunk` was carried out."""
        now, before, robot = history.pop(), history[-1], self._normalizer
        gap = len(chunk) - left if left else self._config.rollout.execute
        if gap is None:
            gap = steps_taken(chunk, before.state, now.state, robot, self._usual_gap)
        for lag in reversed(range(1, min(gap, self.history_steps + 1))):
            history.append(step := replace(now if 2 * lag <= gap else before))
            if before.state is not None and now.state is not None:
                step.state = state_between(before.state, now.state, 1 - lag / gap, robot)
        history.append(now)

    def _windows(self, episodes: Sequence[EpisodeState]) -> WindowBatch:
        """The episodes' pasts as a dataset would give them. Steps before the first repeat that one."""
        newest = np.array([len(each.history) - 1 for each in episodes])[:, None]

        def past(offsets: NDArray[np.int64]) -> list[list[_Step]]:
            places = np.maximum(newest + offsets, 0).tolist()
            return [[each.history[i] for i in own] for each, own in zip(episodes, places, strict=True)]

        pictures = np.array([[self._fitted(step) for step in steps] for steps in past(self._frame_steps)])
        states = [[step.state for step in steps] for steps in past(self._state_steps)]
        return WindowBatch(
            frames={str(camera): pictures[:, :, camera] for camera in range(pictures.shape[2])},
            state=np.array(states) if self._normalizer.state_size else None,
            actions=None,
            padded={"frames": newest + self._frame_steps < 0},
            task=[self._task(each.instruction) for each in episodes],
            episode=np.arange(len(episodes)),
            step=np.array([each.steps - 1 for each in episodes]),
            skipped=[""] * len(episodes),
            source=self._normalizer.embodiment.name,
        )

    def _fitted(self, step: _Step) -> list[NDArray[np.uint8]]:
        if not step.pictures and self._normalizer.embodiment.cameras:
            raise ValueError(
                "an observation had no picture, and the policy looks at it; give pictures at the first step, "
                f"and these many steps before each action: {sorted(self.picture_lags)}"
            )
        if not step.is_fitted:
            groups = [step.pictures] if self._layout.tiled else [[picture] for picture in step.pictures]
            size, crop = self._config.data.size, self._normalizer.embodiment.random_crop
            step.pictures, step.is_fitted = [tiled(group, size, crop) for group in groups], True
        return step.pictures

    def _inputs(self, episodes: Sequence[EpisodeState], windows: WindowBatch) -> Batch:
        inputs = model_inputs_of(windows, self._layout, self._embodiments)
        inputs |= no_previous_actions(self._embodiments, len(episodes))
        counts = np.array([len(each.previous_actions) for each in episodes])
        if counts.any():
            mask = inputs["previous_mask"] = np.arange(self._embodiments.steps) < counts[:, None]
            previous = np.zeros((*mask.shape, self._normalizer.action_size), np.float32)
            previous[mask] = np.concatenate(
                [it.previous_actions for it in episodes if len(it.previous_actions)]
            )
            shape = inputs["previous_actions"].shape
            inputs["previous_actions"] = self._normalizer.normalize_actions(previous, windows.state, shape)
            inputs["previous_actions"][~mask] = 0
        return inputs | {"delay": np.array([each.delay for each in episodes])}

    @cached_property
    def _usual_gap(self) -> int:
        """The steps between two calls of `act`, where nothing tells."""
        if self._config.actions.chunk > 1:
            say(
                "warning: the policy looks at past steps, and has to guess how many lie between two calls; "
                'set rollout.execute to that number, or show it them with `observe` or a request\'s "past"'
            )
        return self._config.executed

    def _task(self, instruction: str | None) -> str:
        """The text for the model, from an observation's instruction or its lack of one."""
        if instruction is not None and (instruction.strip() or self._config.learns_without_instruction):
            return instruction
        known = self._embodiments.instructions.get(self._normalizer.embodiment.name, [])
        if len(known) > 1 and all(known):
            raise ValueError(
                "an observation has no instruction, and the policy was trained on several, such as "
                f'{known[0][:200]!r}; add a "prompt", or set inputs.instruction'
            )
        return known[0] if len(known) == 1 else ""
