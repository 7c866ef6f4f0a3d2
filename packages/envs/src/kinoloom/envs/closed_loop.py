"""Runs any policy, given as a callable, in any gymnasium vector environment."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from .lockstep import Lockstep
from .vector import Plan, Simulators, Step

SuccessRule = Literal["any", "last"]

_USUAL_RULES: dict[str, SuccessRule] = {"is_success": "last", "success": "any"}
"""The flags of success, each with the rule of the environments that use it: Fetch, and Meta-World."""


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
    success: bool | None = None
    """What `info["is_success"]` or `info["success"]` says, or None while neither has been given."""
    over: bool = False
    best_reward: float = -np.inf
    looked: bool = True
    """Whether pictures were asked for at the newest step. If not, the observation may lack them."""
    scene: bytes = b""
    """A digest of how the episode began: its observation and picture, and its info's texts and `scene`."""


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
    picture_lags: Collection[int] | None = None,
    success: SuccessRule | None = None,
) -> list[Rollout]:
    """Run an episode for each seed, as many at once as there are `envs`.

    `act` is called again after `execute` actions, by default a whole chunk. Actions are not clipped. `watch`
    is called with every observation, from that of the reset on. An episode whose first observation
    `needs_picture` is rendered too. With `picture_lags`, pictures are made only that many steps before each
    call of `act`, and at an episode's first and last step. `success` counts the flag at "any" step or at the
    "last"; by default `info["success"]` at any, and `info["is_success"]` at the last.

    In the environments of `make_vector`, a new episode takes the place of one that ends. Others run in waves.
    """
    space = envs.single_action_space
    if not isinstance(space, Box):
        raise ValueError(f"it takes actions of {space}, and a policy needs one that takes a Box")
    driver = envs if isinstance(envs, Simulators) else Lockstep(envs, space)
    waiting, rollouts, running = deque(seeds), list[Rollout](), dict[int, Rollout]()
    rendered: set[Rollout] = set()

    def start() -> None:
        free = [number for number in range(envs.num_envs) if number not in running]
        chosen = {number: waiting.popleft() for number in free[: len(waiting)]}
        steps = driver.start(chosen)
        blind = [n for n in chosen if envs.render_mode == "rgb_array" and needs_picture(steps[n].observation)]
        pictures = driver.pictures(blind)
        for number, step in steps.items():
            rollout = running[number] = Rollout(
                chosen[number], step.info, step.observation, pictures.get(number)
            )
            rollout.scene = _scene_of(rollout)
            rollouts.append(rollout)
            rendered.update([rollout] if number in pictures else [])
            watch(rollout)

    def plan(rollout: Rollout, chunk: NDArray[Any]) -> Plan:
        if not len(chunk) or chunk[0].size != space.low.size:
            size = chunk[0].size if len(chunk) else "none"
            raise ValueError(f"it takes actions of {space.low.size} numbers, and the policy gives {size}")
        rollout.planned, period, left = chunk, len(chunk[:execute]), max_steps - rollout.steps
        actions = [each.reshape(space.shape).astype(space.dtype) for each in chunk[: min(period, left)]]
        looks = [
            picture_lags is None or done == left or any((done + lag) % period == 0 for lag in picture_lags)
            for done in range(1, len(actions) + 1)
        ]
        return Plan(actions, looks, rollout in rendered)

    while waiting or running:
        if waiting and len(running) < (envs.num_envs if driver is envs else 1):
            start()
        chunks = zip(running.items(), act(list(running.values())), strict=True)
        plans = {number: plan(rollout, chunk) for (number, rollout), chunk in chunks}
        for number, steps in driver.advance(plans).items():
            rollout = running[number]
            for action, step in zip(plans[number].actions, steps, strict=False):
                _take(rollout, action, step, success)
                rollout.over = bool(step.ends) or rollout.steps >= max_steps
                watch(rollout)
            if rollout.over:
                del running[number]
    return rollouts


def _take(rollout: Rollout, action: NDArray[Any], step: Step, rule: SuccessRule | None) -> None:
    rollout.observation, rollout.picture, rollout.looked = step.observation, step.picture, step.looked
    rollout.action, rollout.planned = action, rollout.planned[1:]
    rollout.steps += 1
    rollout.total_reward += step.reward
    rollout.best_reward = max(rollout.best_reward, step.reward)
    if flag := next((key for key in _USUAL_RULES if key in step.info), None):
        earlier = (rule or _USUAL_RULES[flag]) == "any" and rollout.success
        rollout.success = bool(earlier or step.info[flag])


def _scene_of(rollout: Rollout) -> bytes:
    told = {key: each for key, each in rollout.first_info.items() if key == "scene" or isinstance(each, str)}
    parts = _as_bytes((rollout.observation, rollout.picture, told))
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).digest()


def _as_bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _as_bytes(each)
    else:
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
        yield repr(value).encode() if array.dtype == object else array.tobytes()
