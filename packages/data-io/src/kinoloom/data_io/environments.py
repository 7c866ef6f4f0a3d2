"""Records an environment's episodes as a dataset. Importing it registers ours with gymnasium."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.envs import Rollout, make_vector, roll_out

from .errors import DatasetError
from .writers.lerobot.writer import LeRobotWriter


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
            columns = {
                "observation.state": np.stack(steps["state"][:-1]),
                "action": np.stack(steps["action"][1:]),
            }
            writer.add_episode(
                steps["instruction"][0], columns, {"observation.images.image": np.stack(steps["image"][:-1])}
            )
    return rollouts
