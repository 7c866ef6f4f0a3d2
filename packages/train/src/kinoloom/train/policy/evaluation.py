"""A policy in a closed loop with a gymnasium environment."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io import environments
from kinoloom.runtime.errors import UsageError

from ..recipes.base import Comparison, Evaluation, Figure, Spread
from .config import WanPolicyConfig
from .observations import Observation
from .policy import Policy

Make = Callable[[], gymnasium.Env[Any, Any]]

_Z_95 = 1.959964


def environment(config: WanPolicyConfig, robots: Mapping[str, str | None]) -> tuple[Make, str | None] | None:
    """How to make it and which member acts in it, given each member's `Dataset.robot`. It is tried once."""
    settings, member = config.rollout, config.inputs.robot
    name, options = settings.env, settings.options
    if name is None:
        own = {
            key: environments.OF_ROBOT[robot]
            for key, robot in robots.items()
            if robot in environments.OF_ROBOT
        }
        member = next(iter(own), None) if member is None else member
        name = own.get(member or "")
    if name is None or not settings.episodes:
        return None

    def make() -> gymnasium.Env[Any, Any]:
        assert name is not None
        try:
            env = gymnasium.make(name, **options)
            if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
                env.close()
                env = gymnasium.make(name, **options | {"render_mode": "rgb_array"})
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise UsageError(
                f"rollout.env = {name} cannot be made ({error}); check it and rollout.options"
            ) from None
        return env

    with closing(make()) as env:
        if not isinstance(env.action_space, gymnasium.spaces.Box):
            raise UsageError(
                f"{name} takes actions of {env.action_space}; a policy needs one that takes a Box"
            )
    return make, member


def wilson(successes: int, count: int) -> tuple[float, float]:
    """The 95% score interval of a share."""
    spread = _Z_95 * math.sqrt(successes * (count - successes) / count + _Z_95**2 / 4)
    low, high = ((successes + _Z_95**2 / 2 + sign * spread) / (count + _Z_95**2) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


@dataclass
class _Episode:
    number: int
    told: str | None
    """An instruction in place of the environment's own."""
    instruction: str = ""
    success: bool = False
    reward: float = 0.0
    steps: int = 0
    fps: float = 10.0
    film: list[NDArray[np.uint8]] = field(default_factory=list)


class _Running:
    def __init__(
        self, episode: _Episode, env: gymnasium.Env[Any, Any], policy: Policy, config: WanPolicyConfig
    ) -> None:
        self.episode, self._env, self._config, self.over = episode, env, config, False
        self._cameras, episode.fps = policy.metadata["cameras"], env.metadata.get("render_fps") or episode.fps
        observation, self._first_info = env.reset(seed=config.rollout.seed + episode.number)
        self._look(observation)
        episode.instruction = self.instruction or ""

    @property
    def instruction(self) -> str | None:
        if self.episode.told is not None:
            return self.episode.told
        seen = self.seen.instruction()
        return seen or Observation(self._first_info, self._config.inputs).instruction() or seen

    def carry_out(self, actions: NDArray[np.float32]) -> None:
        episode, space = self.episode, self._env.action_space
        assert isinstance(space, gymnasium.spaces.Box)
        if actions[0].size != space.low.size:
            raise ValueError(
                f"it takes actions of {space.low.size} numbers, and the policy gives {actions[0].size}"
            )
        for action in actions:
            fitted = action.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)
            observation, reward, ended, cut_off, info = self._env.step(fitted)
            episode.steps, episode.reward = episode.steps + 1, episode.reward + float(reward)
            episode.success |= bool(info.get("is_success", info.get("success", ended and float(reward) > 0)))
            self._look(observation)
            self.over = ended or cut_off or episode.steps >= self._config.rollout.max_steps
            if self.over:
                return

    def _look(self, observation: Any) -> None:
        self.seen = Observation(observation, self._config.inputs)
        if not self.seen.has_picture() and self._env.render_mode == "rgb_array":
            rest = observation if isinstance(observation, Mapping) else {"state": observation}
            self.seen = Observation({**rest, "image": self._env.render()}, self._config.inputs)
        if self.episode.number < self._config.eval.videos and self.episode.told is None:
            self.episode.film.append(self.seen.pictures(self._cameras)[0].copy())


def roll_out(policy: Policy, make: Make, config: WanPolicyConfig, spread: Spread) -> Evaluation:
    settings = config.rollout
    execute = settings.execute or max(config.actions.chunk // 2, 1)

    def run(episodes: Sequence[_Episode]) -> Sequence[_Episode]:
        with ExitStack() as stack, _blaming(settings.env):
            envs = [stack.enter_context(closing(make())) for _ in episodes[: settings.together]]
            for start in range(0, len(episodes), len(envs)):
                live = [_Running(*pair, policy, config) for pair in zip(episodes[start:], envs, strict=False)]
                while live := [each for each in live if not each.over]:
                    seeds = [(each.episode.number, each.episode.steps) for each in live]
                    chunks = policy.act_together(
                        [each.seen for each in live], [each.instruction for each in live], seeds
                    )
                    for each, chunk in zip(live, chunks, strict=True):
                        each.carry_out(chunk[:execute])
        return episodes

    episodes = spread.apart([_Episode(number, None) for number in range(settings.episodes)], run)
    successes, count = sum(each.success for each in episodes), len(episodes)
    low, high = wilson(successes, count)
    figures = {
        "success_rate": Figure(
            successes / count, f"The share of {count} closed-loop episodes that succeeded."
        ),
        "success_rate_low": Figure(low, "The lower end of its 95% confidence interval (Wilson's)."),
        "success_rate_high": Figure(high, "The upper end."),
        "mean_return": Figure(
            float(np.mean([each.reward for each in episodes])), "The rewards of an episode."
        ),
    }
    if len(set(instructions := [each.instruction for each in episodes])) > 1:
        Random(0).shuffle(instructions)
        misled = spread.apart([_Episode(*pair) for pair in enumerate(instructions)], run)
        figures["shuffled_success_rate"] = Figure(
            sum(each.success for each in misled) / count, "The success rate with the instructions shuffled."
        )
    films = [
        Comparison(
            each.instruction,
            f"{'succeeded' if each.success else 'failed'} in {each.steps} steps",
            np.stack(each.film),
            None,
            each.fps,
            ("rollout", ""),
        )
        for each in episodes
        if each.film
    ]
    return Evaluation(figures, films, "The first closed-loop episodes, as the policy saw them.")


@contextmanager
def _blaming(name: str | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(
            f"the environment {name or 'of this dataset'} does not fit the policy: {error}"
        ) from error
