"""Datasets of the simulated tabletop, which its scripted expert writes."""

import os

import numpy as np

from kinoloom.envs.tabletop import FPS, ROBOT, TASKS, named_block, reached_block, render
from kinoloom.runtime.terminal import progress

from ..errors import DatasetError
from ..media.encoding import Quality
from ..writers.lerobot.writer import LeRobotWriter

__all__ = ["ROBOT", "VERSION", "generate", "named_block", "reached_block"]

VERSION = 1
"""The version of the generator, which rises when the same seed would give other episodes."""


def generate(
    path: str | os.PathLike[str],
    episodes: int,
    *,
    task: str = "reach",
    size: int = 64,
    seed: int = 0,
    quality: Quality = "lossless",
    show_progress: bool = False,
) -> None:
    """Write the expert's episodes as a LeRobot v3.0 dataset. Each depends on its number and the seed."""
    if task not in TASKS:
        raise DatasetError(f"the tabletop has no task {task!r}; use one of: {', '.join(TASKS)}")
    if episodes < 1:
        raise DatasetError(f"cannot generate {episodes} episodes; ask for at least 1")
    if not 16 <= size <= 1024:
        raise DatasetError(f"cannot draw the tabletop at size {size}; use 16 to 1024 pixels")
    if seed < 0:
        raise DatasetError(f"the seed is {seed}; use 0 or more")
    names = dict.fromkeys(("observation.state", "action"), ("x", "y", "grip"))
    with (
        LeRobotWriter(
            path, FPS, robot=ROBOT if task == "reach" else f"{ROBOT}_{task}", names=names, quality=quality
        ) as writer,
        progress("generating episodes", episodes, show=show_progress) as advance,
    ):
        for number in range(episodes):
            rng = np.random.default_rng([seed, number])
            scenes, actions = TASKS[task].random(rng).demonstrate(rng)
            states, blocks = np.stack([s.state for s in scenes]), np.stack([s.blocks for s in scenes])
            frames = render(blocks, states, size, scenes[0].trays, [scene.held for scene in scenes])
            columns = {"observation.state": states.astype(np.float32), "action": actions.astype(np.float32)}
            writer.add_episode(scenes[0].instruction, columns, {"observation.images.top": frames})
            advance(number + 1, "")
