"""Runs any policy, given as a callable, in any gymnasium vector environment."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from kinoloom.runtime.errors import UsageError

_Z_95 = 1.959964


@dataclass(eq=False)
class Rollout:
    """One episode, as far as it has come."""

    seed: int
    first_info: dict[str, Any]
    """The `info` of the episode's reset, where some environments state the instruction."""
    observation: Any = None
    """The newest observation."""
    picture: NDArray[np.uint8] | None = None
    """What the environment rendered with the newest observation, where that was asked for."""
    action: NDArray[Any] | None = None
    """The action that led to the newest observation."""
    planned: NDArray[Any] = field(default_factory=lambda: np.zeros((0, 0)))
    """[N, D]: the actions of the newest chunk that have not been carried out."""
    steps: int = 0
    total_reward: float = 0.0
    success: bool = False
    """Whether `info["is_success"]` or `info["success"]` was ever true; without those, whether it terminated
    on a positive reward."""
    over: bool = False


Actor = Callable[[Sequence[Rollout]], Sequence[NDArray[Any]]]
"""Gives a chunk of actions, [N, D], for each of the episodes that are still running."""


def roll_out(
    envs: VectorEnv[Any, Any, Any],
    act: Actor,
    seeds: Sequence[int],
    *,
    execute: int | None = None,
    max_steps: int = 1000,
    watch: Callable[[Rollout], None] = lambda rollout: None,
    needs_picture: Callable[[Any], bool] = lambda observation: False,
) -> list[Rollout]:
    """Run an episode for each seed, as many at once as there are `envs`.

    `act` is called again after `execute` actions, by default a whole chunk. `watch` is called with every
    observation, from that of the reset on. One that `needs_picture` is rendered too.
    """
    space = envs.single_action_space
    if not isinstance(space, Box):
        raise ValueError(f"it takes actions of {space}, and a policy needs one that takes a Box")

    def observe(rollouts: Sequence[Rollout], observations: Any) -> None:
        pictures = None
        for number, observation in enumerate(iterate(envs.observation_space, observations)):
            if number < len(rollouts) and not (rollout := rollouts[number]).over:
                rollout.observation = observation
                if envs.render_mode == "rgb_array" and needs_picture(observation):
                    pictures = pictures or envs.render()
                    rollout.picture = np.asarray(pictures[number]) if pictures else None
                watch(rollout)

    finished = []
    for start in range(0, len(seeds), envs.num_envs):
        some = list(seeds[start : start + envs.num_envs])
        padded: Any = some + some[:1] * (envs.num_envs - len(some))
        observations, infos = envs.reset(seed=padded)
        rollouts = [Rollout(seed, _info_of(infos, number)) for number, seed in enumerate(some)]
        observe(rollouts, observations)
        actions = np.zeros((envs.num_envs, *space.shape), space.dtype).clip(space.low, space.high)
        while running := [each for each in rollouts if not each.over]:
            for rollout, chunk in zip(running, act(running), strict=True):
                if chunk[0].size != space.low.size:
                    raise ValueError(
                        f"it takes actions of {space.low.size} numbers, and the policy gives {chunk[0].size}"
                    )
                rollout.planned = chunk
            for _ in range(min(len(each.planned[:execute]) for each in running)):
                for number, rollout in enumerate(rollouts):
                    if not rollout.over:
                        actions[number] = rollout.planned[0].reshape(space.shape).clip(space.low, space.high)
                        rollout.action, rollout.planned = actions[number].copy(), rollout.planned[1:]
                observations, rewards, terminated, truncated, infos = envs.step(actions.copy())
                live = [(number, each) for number, each in enumerate(rollouts) if not each.over]
                for number, rollout in live:
                    info, reward = _info_of(infos, number), float(rewards[number])
                    rollout.steps += 1
                    rollout.total_reward += reward
                    rollout.success |= bool(
                        info.get("is_success", info.get("success", terminated[number] and reward > 0))
                    )
                observe(rollouts, observations)
                for number, rollout in live:
                    rollout.over = bool(terminated[number] or truncated[number]) or rollout.steps >= max_steps
                if all(each.over for each in rollouts):
                    break
        finished += rollouts
    return finished


def _info_of(infos: Mapping[str, Any], number: int) -> dict[str, Any]:
    """One environment's part. A vector environment says under "_KEY" which of them gave KEY."""
    return {
        key: _info_of(values, number) if isinstance(values, Mapping) else values[number]
        for key, values in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][number]
    }


class _RestWhenOver(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A vector environment would start another episode, which nobody looks at, while the others finish."""

    _last: Any

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._resting = seed is None
        if self._resting:
            return self._last, {}
        self._last, info = super().reset(seed=seed, options=options)
        return self._last, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._resting:
            return self._last, 0.0, False, False, {}
        result = super().step(action)
        self._last = result[0]
        return result


def make_vector(name: str, count: int, options: Mapping[str, Any] | None = None) -> VectorEnv[Any, Any, Any]:
    """`count` environments of a gymnasium id, or of "module:id", which render pictures if they can.

    Reset them with seeds. Each rests at the end of its episode until then.
    """

    def make() -> gymnasium.Env[Any, Any]:
        env = gymnasium.make(name, **options or {})
        if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = gymnasium.make(name, **{**(options or {}), "render_mode": "rgb_array"})
        if not isinstance(env.action_space, Box):
            raise UsageError(
                f"{name} takes actions of {env.action_space}; a policy needs one that takes a Box"
            )
        return _RestWhenOver(env)

    try:
        return SyncVectorEnv([make] * count)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise UsageError(
            f"the environment {name} cannot be made ({error}); check its id and options"
        ) from None


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """The 95% score interval of a success rate."""
    spread = _Z_95 * math.sqrt(successes * (count - successes) / count + _Z_95**2 / 4)
    low, high = ((successes + _Z_95**2 / 2 + sign * spread) / (count + _Z_95**2) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)
