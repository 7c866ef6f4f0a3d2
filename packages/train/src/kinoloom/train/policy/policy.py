from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from kinoloom.data_io.sampling.cameras import tiled
from kinoloom.runtime.terminal import say

from ..distributed.precision import autocast
from .observations import Observation

if TYPE_CHECKING:
    from ..recipes.wan.policy import PolicyRecipe


class Policy:
    """A trained policy, as `load_policy` gives it. It keeps nothing between calls but their count."""

    def __init__(self, recipe: "PolicyRecipe", model: nn.Module, robot: str | None) -> None:
        self._recipe, self._model, self._units = recipe, model, recipe.robots.acting(robot, "inputs.robot")
        self.reset()

    @property
    def metadata(self) -> dict[str, Any]:
        """What it takes and gives."""
        units, config = self._units, self._recipe.config
        return {
            "cameras": list(units.robot.cameras),
            "image_size": list(config.data.size),
            "state_dim": units.state_size,
            "action_dim": units.action_size,
            "action_horizon": config.actions.chunk,
            "fps": units.robot.fps,
        }

    def reset(self, seed: int = 0) -> None:
        """After it, the same observations give the same actions."""
        self._seed, self._calls = seed, 0

    def act(self, observation: Any) -> NDArray[np.float32]:
        """The next actions, [chunk, D], in the robot's own units and at its dataset's rate.

        `observation` is a dict with a picture of any size for each camera, the state and the instruction:
        under the dataset's names, or as "image", "state" and "prompt". A malformed one raises `ValueError`.
        """
        seen = Observation(observation, self._recipe.config.inputs)
        (actions,) = self.act_together([seen], [seen.instruction()], [(self._seed, self._calls)])
        self._calls += 1
        return actions

    def act_together(
        self, observations: Sequence[Observation], instructions: Sequence[str | None], seeds: Sequence[object]
    ) -> list[NDArray[np.float32]]:
        recipe, units, config = self._recipe, self._units, self._recipe.config
        states = [each.state(units) for each in observations]
        arrays = {
            "frames": [
                tiled(each.pictures(units.robot.cameras), config.data.size)[None] for each in observations
            ],
            "state": [units.state(state, recipe.robots.state_size) for state in states],
            "robots": [units.number] * len(states),
        }
        batch = {name: torch.from_numpy(np.array(rows)).to(recipe.device) for name, rows in arrays.items()}
        tasks = [self._unasked if each is None else each for each in instructions]
        with torch.no_grad(), autocast(config, recipe.device):
            _, chunks = recipe.plan(self._model, batch | {"task": tasks}, seeds)
        if not chunks.isfinite().all():
            raise ValueError(
                "the policy gave NaN or infinity; check that the state is in the dataset's units"
            )
        return [
            units.restore(chunk, state) for chunk, state in zip(chunks.cpu().numpy(), states, strict=True)
        ]

    @cached_property
    def _unasked(self) -> str:
        """The instruction for an observation that brings none."""
        known = self._recipe.robots.instructions.get(self._units.robot.name, [])
        if len(known) > 1 and all(known):
            say(
                "warning: an observation has no instruction, and the policy was trained on several, such as "
                f'{known[0]!r}; add a "prompt", or set inputs.instruction'
            )
        return known[0] if len(known) == 1 else ""
