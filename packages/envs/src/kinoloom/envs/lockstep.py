"""Drives any gymnasium vector environment as `Simulators` are driven, but with all its parts in step."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from .vector import Plan, Step


class Lockstep:
    """Episodes start together, and each round is as long as its shortest plan."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], space: Box) -> None:
        self._envs = envs
        self._actions = np.zeros((envs.num_envs, *space.shape), space.dtype).clip(space.low, space.high)

    def start(self, seeds: Mapping[int, int]) -> dict[int, Step]:
        spare = next(iter(seeds.values()))
        padded: Any = [seeds.get(number, spare) for number in range(self._envs.num_envs)]
        observations, infos = self._envs.reset(seed=padded)
        seen = list(iterate(self._envs.observation_space, observations))
        return {number: Step(seen[number], _info_of(infos, number)) for number in seeds}

    def advance(self, plans: Mapping[int, Plan]) -> dict[int, list[Step]]:
        taken: dict[int, list[Step]] = {number: [] for number in plans}
        running, length = list(plans), min(len(plan.actions) for plan in plans.values())
        for index in range(length):
            for number in running:
                self._actions[number] = plans[number].actions[index]
            observations, rewards, terminated, truncated, infos = self._envs.step(self._actions.copy())
            seen = copy.deepcopy(list(iterate(self._envs.observation_space, observations)))
            for n in running:
                step = Step(seen[n], _info_of(infos, n), float(rewards[n]), terminated[n], truncated[n])
                step.looked = bool(plans[n].looks[index] or step.ends or index == length - 1)
                taken[n].append(step)
            shown = [number for number in running if plans[number].render and taken[number][-1].looked]
            for number, picture in self.pictures(shown).items():
                taken[number][-1].picture = picture
            if not (running := [number for number in running if not taken[number][-1].ends]):
                break
        return taken

    def pictures(self, numbers: Sequence[int]) -> dict[int, NDArray[np.uint8]]:
        pictures = self._envs.render() if numbers else None
        return {} if pictures is None else {number: np.array(pictures[number]) for number in numbers}


def _info_of(infos: Mapping[str, Any], number: int) -> dict[str, Any]:
    """One environment's part. A vector environment says under "_KEY" which of them gave KEY."""
    return {
        key: _info_of(values, number) if isinstance(values, Mapping) else values[number]
        for key, values in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][number]
    }
