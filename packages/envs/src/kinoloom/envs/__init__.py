"""Simulators, and the closed loop that runs a policy in them. Importing it registers them with gymnasium."""

import gymnasium

from .benchmarks import BENCHMARKS, Benchmark, BenchmarkEnv, Demonstration
from .closed_loop import Rollout, roll_out
from .demonstrations import demonstrate, scripted_benchmark
from .robots import SIMULATED_ROBOTS, Judge, SimulatedRobot
from .scoring import mean_interval, require_distinct_scenes, wilson_interval
from .vector import make_vector

__all__ = [
    "BENCHMARKS",
    "SIMULATED_ROBOTS",
    "Benchmark",
    "BenchmarkEnv",
    "Demonstration",
    "Judge",
    "Rollout",
    "SimulatedRobot",
    "demonstrate",
    "make_vector",
    "mean_interval",
    "require_distinct_scenes",
    "roll_out",
    "scripted_benchmark",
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
