"""Vector environments as the closed loop drives them: a chunk of actions at a time, for each that runs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array
from numpy.typing import NDArray

from kinoloom.runtime.errors import UsageError, suggest

from .benchmarks import BENCHMARKS, BenchmarkEnv
from .workers import Here, Workers


@dataclass
class Step:
    """What an environment answers to a reset or an action."""

    observation: Any
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    looked: bool = True
    picture: NDArray[np.uint8] | None = None

    @property
    def ends(self) -> bool:
        return self.terminated or self.truncated


@dataclass(frozen=True)
class Plan:
    """Actions to carry out, and after which of them to look. An episode's last step is looked at too."""

    actions: Sequence[Any]
    looks: Sequence[bool]
    render: bool = False
    """Whether a look needs a picture beside the observation."""


class _Simulator:
    """One environment, in the process that runs it."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        try:
            self._env = BENCHMARKS[name].make(**options) if name in BENCHMARKS else _make(name, options)
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            remedy = "check its id and options"
            if name not in BENCHMARKS and name.islower() and ":" not in name:
                remedy += f"; for a benchmark, {suggest(name, BENCHMARKS)}"
            raise UsageError(f"the environment {name} cannot be made ({error}); {remedy}") from None
        if not isinstance(space := self._env.action_space, Box):
            raise UsageError(f"{name} takes actions of {space}; a policy needs one that takes a Box")

    def describe(self) -> tuple[Any, ...]:
        env = self._env
        return env.observation_space, env.action_space, env.metadata, env.render_mode

    def start(self, seed: int | None, options: dict[str, Any] | None = None) -> Step:
        observation, info = self._env.reset(seed=seed, options=options)
        return Step(copy.deepcopy(observation), info)

    def advance(self, plan: Plan) -> list[Step]:
        env, steps = self._env, []
        for action, look in zip(plan.actions, plan.looks, strict=True):
            if isinstance(env, BenchmarkEnv):
                observation, (reward, terminated, truncated, info) = None, env.advance(action)
            else:
                observation, earned, terminated, truncated, info = copy.deepcopy(env.step(action))
                reward = float(earned)
            steps.append(step := Step(observation, info, reward, bool(terminated), bool(truncated)))
            step.looked = look or step.ends
            if isinstance(env, BenchmarkEnv):
                step.observation = env.observe(pictures=step.looked)
            if plan.render and step.looked:
                step.picture = self.render()
            if step.ends:
                break
        return steps

    def render(self) -> NDArray[np.uint8]:
        return np.array(self._env.render())

    def close(self) -> None:
        self._env.close()


def _make(name: str, options: Mapping[str, Any]) -> gymnasium.Env[Any, Any]:
    env = gymnasium.make(name, **options)
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        env = gymnasium.make(name, **{**options, "render_mode": "rgb_array"})
    return env


class Simulators(VectorEnv[Any, Any, Any]):
    """Environments that can each start, run and render without the others."""

    def __init__(self, name: str, count: int, options: Mapping[str, Any], workers: int) -> None:
        make = partial(_Simulator, name, dict(options))
        self._all = Workers(make, min(workers, count)) if workers else Here(make)
        try:
            described = self._all.call("describe", dict.fromkeys(range(count), ()))[0]
        except BaseException:
            self._all.close()
            raise
        self.single_observation_space, self.single_action_space, self.metadata, self.render_mode = described
        self.num_envs, self._last = count, dict[int, Step]()
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)

    def start(self, seeds: Mapping[int, int]) -> dict[int, Step]:
        return self._all.call("start", {number: (seed,) for number, seed in seeds.items()})

    def advance(self, plans: Mapping[int, Plan]) -> dict[int, list[Step]]:
        return self._all.call("advance", {number: (plan,) for number, plan in plans.items()})

    def pictures(self, numbers: Sequence[int]) -> dict[int, NDArray[np.uint8]]:
        return self._all.call("render", dict.fromkeys(numbers, ()))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not isinstance(seed, Sequence):
            seed = [None if seed is None else seed + number for number in range(self.num_envs)]
        self._last = self._all.call("start", {number: (each, options) for number, each in enumerate(seed)})
        return self._batched(list(self._last.values()))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        plans = {n: Plan([actions[n]], [True]) for n, last in self._last.items() if not last.ends}
        taken = {number: steps[0] for number, steps in self.advance(plans).items()}
        steps = [taken.get(number) or Step(last.observation, {}) for number, last in self._last.items()]
        self._last |= taken
        observations, infos = self._batched(steps)
        outcomes = zip(*((each.reward, each.terminated, each.truncated) for each in steps), strict=True)
        rewards, terminated, truncated = map(np.array, outcomes)
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Any:
        return tuple(self.pictures(range(self.num_envs)).values())

    def close_extras(self, **_: Any) -> None:
        self._all.close()

    def _batched(self, steps: Sequence[Step]) -> tuple[Any, dict[str, Any]]:
        space, infos = self.single_observation_space, dict[str, Any]()
        for number, step in enumerate(steps):
            infos = self._add_info(infos, step.info, number)
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, [each.observation for each in steps], empty), infos


def make_vector(
    name: str, count: int, options: Mapping[str, Any] | None = None, *, workers: int = 0
) -> VectorEnv[Any, Any, Any]:
    """`count` environments of a benchmark, a gymnasium id or "module:id", which render pictures if they can.

    They run in `workers` processes, or with 0 in this one. Reset them with seeds. Each rests at the end of
    its episode until then.
    """
    return Simulators(name, count, options or {}, workers)
