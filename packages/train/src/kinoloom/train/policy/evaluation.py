"""Evaluates a policy in a closed loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.envs import Rollout, require_distinct_scenes, roll_out
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import Advance, progress, say

from ..data.embodiments import Float32
from ..recipes.base import Comparison, Evaluation, Figure, Spread
from .config import Inputs
from .environment import Environment
from .observations import Observation, StateSizeError
from .policy import EpisodeState, Policy
from .results import figures_of, outcome_of, tables_of, worth_showing

_VIDEO_FPS = 20
"""Videos of faster environments leave out steps."""

_SMALLEST_BATCH = 4
"""On a CPU, smaller batches take kernels that round otherwise, and episodes would depend on their company."""


@dataclass(frozen=True)
class _Trial:
    number: int
    other_instruction: str | None = None
    """An instruction in place of the environment's own."""


@dataclass
class _Result:
    rollout: Rollout
    instruction: str = ""
    actions: list[NDArray[Any]] = field(default_factory=list)


def try_out(policy: Policy, environment: Environment) -> None:
    """Take one step in two episodes, so that what does not fit shows before the training."""
    trials = [_Trial(number) for number in range(min(2, environment.episodes))]
    try:
        _run(policy, environment, trials, max_steps=1)
    except UsageError as error:
        if not isinstance(error.__cause__, StateSizeError):
            raise
        raise UsageError(
            f"{error}; train on the numbers that it shows, by naming them in data.state"
        ) from None


def closed_loop_evaluation(policy: Policy, environment: Environment, spread: Spread) -> Evaluation:
    """The policy in its environment. Where instructions differ, except in a benchmark, also with others."""
    config, benchmark = environment.config, environment.benchmark
    if benchmark and config.rollout.max_steps < benchmark.max_steps:
        say(f"warning: rollout.max_steps is below the limit of {benchmark.name}, {benchmark.max_steps}")

    def run_all(label: str, trials: Sequence[_Trial]) -> list[_Result]:
        def run(mine: Sequence[_Trial]) -> list[_Result]:
            with progress(label, len(mine), show=mine[0] == trials[0]) as advance:
                return _run(policy, environment, mine, config.rollout.max_steps, advance)

        return spread.apart(trials, run)

    results = run_all(environment.name, [_Trial(number) for number in range(environment.episodes)])
    rollouts, instructions = [each.rollout for each in results], [each.instruction for each in results]
    try:
        require_distinct_scenes(rollouts)  # Each rank has seen only its own.
    except ValueError as error:
        raise UsageError(f"the environment {environment.name} cannot be scored: {error}") from None
    scored = bool(benchmark and benchmark.scored)
    figures = figures_of(rollouts, scored=scored)
    tasks = [str(each.rollout.first_info.get("task_name", each.instruction)) for each in results]
    if not benchmark and "success_rate" in figures and len(set(instructions)) > 1:
        Random(0).shuffle(instructions)
        shuffled = run_all("shuffled instructions", [_Trial(*pair) for pair in enumerate(instructions)])
        figures["shuffled_success_rate"] = Figure(
            sum(bool(each.rollout.success) for each in shuffled) / len(shuffled),
            "The success rate with the instructions shuffled.",
        )
    shown = [results[number] for number in worth_showing(rollouts, config.eval.videos)]
    videos = spread.apart(shown, partial(_replay, environment, policy.metadata["cameras"])) if shown else []
    caption = "The first successes and the first failures, from the policy's first camera."
    return Evaluation(figures, videos, caption, tables_of(rollouts, tasks, scored=scored))


def _run(
    policy: Policy,
    environment: Environment,
    trials: Sequence[_Trial],
    max_steps: int,
    advance: Advance = lambda done, note: None,
) -> list[_Result]:
    config, benchmark = environment.config, environment.benchmark
    settings, inputs = config.rollout, config.inputs
    by_seed = {settings.seed + trial.number: trial for trial in trials}
    states, results, finished = dict[int, EpisodeState](), dict[int, _Result](), list[Rollout]()
    by_scene: dict[bytes, Rollout] = {}

    def watch(rollout: Rollout) -> None:
        if rollout.action is None:
            require_distinct_scenes([by_scene.setdefault(rollout.scene, rollout), rollout])
            states[rollout.seed], results[rollout.seed] = policy.new_episode(), _Result(rollout)
        else:
            results[rollout.seed].actions.append(rollout.action)
        if rollout.over:
            del states[rollout.seed]
            rollout.observation = rollout.picture = None
            finished.append(rollout)
            successes = sum(bool(each.success) for each in finished)
            advance(len(finished), "" if rollout.success is None else f"{successes} succeeded")
        elif policy.history_steps:
            policy.remember(states[rollout.seed], _observation_of(rollout, inputs))

    def state_of(rollout: Rollout) -> EpisodeState:
        trial, state = by_seed[rollout.seed], states[rollout.seed]
        if not policy.history_steps:  # It has no use for the steps in between.
            policy.remember(state, _observation_of(rollout, inputs))
        if trial.other_instruction is not None:
            state.instruction = trial.other_instruction
        elif not state.instruction:
            state.instruction = Observation(rollout.first_info, inputs).instruction() or state.instruction
        if not rollout.steps:
            results[rollout.seed].instruction = state.instruction or ""
        state.previous_actions = rollout.planned
        return state

    def act(rollouts: Sequence[Rollout]) -> list[Float32]:
        keys = [(by_seed[each.seed].number, each.steps) for each in rollouts]
        episodes = [state_of(each) for each in rollouts]
        spare = _SMALLEST_BATCH - len(keys) if policy.device.type == "cpu" else 0
        chunks = policy.act_in(episodes + episodes[:1] * spare, keys + keys[:1] * spare)[: len(keys)]
        space: Any = envs.single_action_space
        if settings.clip and chunks[0].shape[1] == space.low.size:
            return [each.clip(space.low.ravel(), space.high.ravel()) for each in chunks]
        return chunks

    # A task's episodes run side by side, so that its simulator is loaded once.
    seeds = sorted(by_seed, key=lambda seed: by_seed[seed].number % (benchmark.tasks if benchmark else 1))
    with environment.opened(len(trials)) as envs:
        roll_out(
            envs,
            act,
            seeds,
            execute=config.executed,
            max_steps=max_steps,
            watch=watch,
            needs_picture=partial(_lacks_picture, inputs),
            picture_lags=policy.picture_lags,
            success=settings.success,
        )
    return [results[seed] for seed in by_seed]


def _replay(environment: Environment, cameras: Sequence[str], shown: Sequence[_Result]) -> list[Comparison]:
    """Videos of some episodes, by carrying out their actions again. The notes say how the replays went."""
    config, inputs = environment.config, environment.config.inputs
    actions = {each.rollout.seed: np.stack(each.actions) for each in shown}
    frames: dict[int, list[NDArray[np.uint8]]] = {seed: [] for seed in actions}

    def watch(rollout: Rollout) -> None:
        if rollout.looked and (observation := _observation_of(rollout, inputs)).has_picture():
            frames[rollout.seed].append(observation.pictures(cameras or ["image"])[0])

    def act(rollouts: Sequence[Rollout]) -> list[NDArray[Any]]:
        # The last action is kept up where an environment does not end as it did before.
        return [actions[each.seed].take(each.steps + np.arange(stride), 0, mode="clip") for each in rollouts]

    with environment.opened(len(shown)) as envs:
        fps = envs.metadata.get("render_fps") or 10
        stride = max(int(fps // _VIDEO_FPS), 1)
        replays = roll_out(
            envs,
            act,
            list(actions),
            max_steps=max(map(len, actions.values())),
            watch=watch,
            needs_picture=partial(_lacks_picture, inputs),
            picture_lags=[0],
            success=config.rollout.success,
        )
    return [
        Comparison(
            result.instruction,
            outcome_of(replay),
            np.stack(frames[replay.seed]),
            None,
            fps / stride,
            ("rollout", ""),
            key=f"{environment.name}, seed {replay.seed}",
        )
        for result, replay in zip(shown, replays, strict=True)
        if frames[replay.seed]
    ]


def _lacks_picture(inputs: Inputs, observation: Any) -> bool:
    return not Observation(observation, inputs).has_picture()


def _observation_of(rollout: Rollout, inputs: Inputs) -> Observation:
    observation: Any = rollout.observation
    if rollout.picture is not None:
        rest = observation if isinstance(observation, Mapping) else {"state": observation}
        observation = {**rest, "image": rollout.picture}
    return Observation(observation, inputs)
