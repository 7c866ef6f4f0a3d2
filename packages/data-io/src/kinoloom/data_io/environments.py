"""Records an environment's episodes as a dataset. Importing it registers ours with gymnasium."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.envs import Rollout, demonstrate, make_vector, roll_out, scripted_benchmark
from kinoloom.runtime.terminal import progress

from .errors import DatasetError
from .writers.lerobot.writer import LeRobotWriter

DEMONSTRATIONS_VERSION = 1
"""Rises when `record_demonstrations` would write other episodes for the same arguments."""

_STATE, _ACTION, _IMAGE = "observation.state", "action", "observation.images.image"


def record(
    path: str | os.PathLike[str],
    name: str,
    act: Callable[[Any], NDArray[Any]],
    seeds: Sequence[int],
    *,
    options: Mapping[str, Any] | None = None,
    max_steps: int = 1000,
) -> list[Rollout]:
    """Write an episode for each seed in the environment `name` as a LeRobot dataset, without loss.

    `act` gives a chunk of actions, [N, D], for an observation. That must be a dict with `image` and `state`,
    and may have an `instruction`.
    """
    steps: dict[str, list[Any]] = defaultdict(list)

    def watch(rollout: Rollout) -> None:
        observation = rollout.observation
        if not (isinstance(observation, Mapping) and {"image", "state"} <= observation.keys()):
            raise DatasetError(
                f"the observations of {name} lack an image or a state; wrap it so that they have both"
            )
        for key, value in {"instruction": "", **observation, "action": rollout.action}.items():
            steps[key].append(value)

    rollouts = []
    with (
        closing(make_vector(name, 1, options)) as envs,
        LeRobotWriter(path, envs.metadata.get("render_fps") or 10, quality="lossless") as writer,
    ):
        for seed in seeds:
            steps.clear()
            rollouts += roll_out(
                envs, lambda some: [act(some[0].observation)], [seed], max_steps=max_steps, watch=watch
            )
            # A step is an observation and the action that followed it, so the last observation is left out.
            columns = {_STATE: np.stack(steps["state"][:-1]), _ACTION: np.stack(steps["action"][1:])}
            writer.add_episode(steps["instruction"][0], columns, {_IMAGE: np.stack(steps["image"][:-1])})
    return rollouts


def record_demonstrations(
    path: str | os.PathLike[str],
    benchmark: str,
    episodes: int,
    size: int,
    seed: int = 0,
    *,
    jolts: float = 0.0,
    workers: int | None = None,
    show_progress: bool = False,
) -> None:
    """Write `episodes` successes of each task's scripted expert as a LeRobot dataset, without loss.

    Pictures are `size` by `size`. Whatever the `seed`, no scene is one that an evaluation has. `workers` is
    the number of processes: by default one for each core, and 0 for none. With `jolts`, noise of that
    strength now and again pushes the hand off its way, so that the episodes show how to recover. The
    recorded actions are the expert's, without it.
    """
    total = scripted_benchmark(benchmark).tasks * episodes
    with (
        closing(demonstrate(benchmark, episodes, size, seed, jolts=jolts, workers=workers)) as shown,
        progress(f"recording {benchmark}", total, show=show_progress) as advance,
    ):
        first = next(shown)
        names = {_STATE: first.state_names, _ACTION: first.action_names}
        with LeRobotWriter(path, first.fps, robot=first.robot, names=names, quality="lossless") as writer:
            for done, each in enumerate(chain([first], shown), 1):
                columns = {_STATE: each.states, _ACTION: each.actions}
                writer.add_episode(each.instruction, columns, {_IMAGE: each.images})
                advance(done, each.instruction)
