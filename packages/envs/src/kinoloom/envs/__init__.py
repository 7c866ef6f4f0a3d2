"""Simulators, and the closed loop that runs a policy in them. Importing it registers them with gymnasium."""

import gymnasium

from .closed_loop import Rollout, make_vector, roll_out, wilson_interval
from .robots import SIMULATED_ROBOTS, Judge, SimulatedRobot

__all__ = [
    "SIMULATED_ROBOTS",
    "Judge",
    "Rollout",
    "SimulatedRobot",
    "make_vector",
    "roll_out",
    "wilson_interval",
]

for _task, _steps in (("reach", 30), ("place", 60)):
    gymnasium.register(
        f"kinoloom/Tabletop{_task.title()}-v0",
        "kinoloom.envs.tabletop.env:TabletopEnv",
        max_episode_steps=_steps,
        kwargs={"task": _task},
    )
gymnasium.register("kinoloom/Maze-v0", "kinoloom.envs.maze.env:MazeEnv")
