"""The figures of a policy: its errors on held-out actions, and its success in a closed loop."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io import Window
from kinoloom.envs import SIMULATED_ROBOTS, Rollout, make_vector, roll_out, wilson_interval
from kinoloom.runtime.errors import UsageError

from ..data.embodiments import Embodiments, Float32
from ..recipes.base import Comparison, Evaluation, Figure, Spread
from .config import PolicyConfig
from .observations import Observation
from .policy import EpisodeState, Policy


def action_errors(
    windows: Sequence[Window], chunks: Sequence[Float32], embodiments: Embodiments
) -> dict[str, Figure]:
    """For each robot, the errors of holding still and of `chunks`, which are in the model's units."""
    figures = {}
    for name, normalizer in embodiments.named.items():
        errors = [
            _errors(window, normalizer.unnormalize_actions(chunk, window.state))
            for window, chunk in zip(windows, chunks, strict=True)
            if window.source == name and normalizer.action_size
        ]
        if errors:
            of_policy, of_state, of_zeros = np.concatenate(errors).mean(0)
            suffix = f"_{name}" if name else ""
            figures[f"action_error{suffix}"] = Figure(
                float(of_policy.mean()), "The mean absolute error of held-out chunks, in the robot's units."
            )
            figures[f"action_error_hold_still{suffix}"] = Figure(
                float(np.minimum(of_state, of_zeros).mean()),
                "The error of holding still: each dimension at its state or at 0, whichever does better.",
            )
    return figures


def _errors(window: Window, predicted: Float32) -> Float32:
    """[steps within the episode, 3, D]: the errors of the policy, of repeating the state, and of zeros."""
    assert window.actions is not None
    guesses = np.zeros((len(predicted), 3, predicted.shape[1]), np.float32)
    guesses[:, 0] = predicted
    if window.state is not None:
        state = window.state[-1, : guesses.shape[2]]
        guesses[:, 1, : len(state)] = state
    errors: Float32 = np.abs(guesses - window.actions[:, None])[~window.padded["actions"]]
    return errors


def choose_environment(
    config: PolicyConfig, robots: Mapping[str, str | None]
) -> tuple[str, str | None] | None:
    """The environment's id and the member that acts in it, given each member's `Dataset.robot`.

    The environment is made once, so that a mistake shows before the training.
    """
    name, member = config.rollout.env, config.inputs.robot
    if name is None:
        own = {
            key: SIMULATED_ROBOTS[robot].environment
            for key, robot in robots.items()
            if robot in SIMULATED_ROBOTS
        }
        member = next(iter(own), None) if member is None else member
        name = own.get(member or "")
    if name is None or not config.rollout.episodes:
        return None
    make_vector(name, 1, config.rollout.options).close()
    return name, member


@dataclass
class _Trial:
    """One episode to run, and then its result."""

    number: int
    other_instruction: str | None = None
    """An instruction in place of the environment's own."""
    instruction: str = ""
    success: bool = False
    total_reward: float = 0.0
    steps: int = 0
    fps: float = 10.0
    video: NDArray[np.uint8] | None = None


@dataclass
class _Running:
    trial: _Trial
    state: EpisodeState
    frames: list[NDArray[np.uint8]] = field(default_factory=list)


def closed_loop_evaluation(policy: Policy, name: str, config: PolicyConfig, spread: Spread) -> Evaluation:
    """The policy in the environment `name`, and again with the instructions shuffled where they differ."""

    def run(trials: Sequence[_Trial]) -> Sequence[_Trial]:
        try:
            _run(policy, name, config, trials)
        except ValueError as error:
            raise UsageError(f"the environment {name} does not fit the policy: {error}") from error
        return trials

    trials = spread.apart([_Trial(number) for number in range(config.rollout.episodes)], run)
    successes, count = sum(each.success for each in trials), len(trials)
    low, high = wilson_interval(successes, count)
    figures = {
        "success_rate": Figure(
            successes / count, f"The share of {count} closed-loop episodes that succeeded."
        ),
        "success_rate_low": Figure(low, "The lower end of its 95% confidence interval (Wilson's)."),
        "success_rate_high": Figure(high, "The upper end of that interval."),
        "mean_return": Figure(
            float(np.mean([each.total_reward for each in trials])), "The rewards of an episode."
        ),
    }
    if len(set(instructions := [each.instruction for each in trials])) > 1:
        Random(0).shuffle(instructions)
        shuffled = spread.apart([_Trial(*pair) for pair in enumerate(instructions)], run)
        figures["shuffled_success_rate"] = Figure(
            sum(each.success for each in shuffled) / count, "The success rate with the instructions shuffled."
        )
    videos = [
        Comparison(
            each.instruction,
            f"{'succeeded' if each.success else 'failed'} in {each.steps} steps",
            each.video,
            None,
            each.fps,
            ("rollout", ""),
            key=f"{name}, seed {config.rollout.seed + each.number}",
        )
        for each in trials
        if each.video is not None
    ]
    return Evaluation(figures, videos, "The first closed-loop episodes, as the policy saw them.")


def _run(policy: Policy, name: str, config: PolicyConfig, trials: Sequence[_Trial]) -> None:
    """Fill in the results of the `trials`."""
    settings, inputs, cameras = config.rollout, config.inputs, policy.metadata["cameras"]
    by_seed = {settings.seed + trial.number: _Running(trial, policy.new_episode()) for trial in trials}

    def observation_of(rollout: Rollout) -> Observation:
        observation: Any = rollout.observation
        if rollout.picture is not None:
            rest = observation if isinstance(observation, Mapping) else {"state": observation}
            observation = {**rest, "image": rollout.picture}
        return Observation(observation, inputs)

    def watch(rollout: Rollout) -> None:
        running = by_seed[rollout.seed]
        if policy.history_steps:
            policy.remember(running.state, observation_of(rollout))
        if running.trial.number < config.eval.videos and running.trial.other_instruction is None:
            running.frames.append(observation_of(rollout).pictures(cameras)[0].copy())

    def state_of(rollout: Rollout) -> EpisodeState:
        trial, state = by_seed[rollout.seed].trial, by_seed[rollout.seed].state
        if not policy.history_steps:  # It has no use for the steps in between.
            policy.remember(state, observation_of(rollout))
        if trial.other_instruction is not None:
            state.instruction = trial.other_instruction
        elif not state.instruction:
            state.instruction = Observation(rollout.first_info, inputs).instruction() or state.instruction
        if not rollout.steps:
            trial.instruction = state.instruction or ""
        state.previous_actions = rollout.planned
        return state

    def act(rollouts: Sequence[Rollout]) -> list[Float32]:
        keys = [(by_seed[each.seed].trial.number, each.steps) for each in rollouts]
        return policy.act_in([state_of(each) for each in rollouts], keys)

    with closing(make_vector(name, min(settings.together, len(trials)), settings.options)) as envs:
        rollouts = roll_out(
            envs,
            act,
            list(by_seed),
            execute=settings.execute or max(config.actions.chunk // 2, 1),
            max_steps=settings.max_steps,
            watch=watch,
            needs_picture=lambda observation: not Observation(observation, inputs).has_picture(),
        )
        for rollout in rollouts:
            trial, frames = by_seed[rollout.seed].trial, by_seed[rollout.seed].frames
            trial.success, trial.steps = rollout.success, rollout.steps
            trial.total_reward = rollout.total_reward
            trial.fps = envs.metadata.get("render_fps") or trial.fps
            trial.video = np.stack(frames) if frames else None
