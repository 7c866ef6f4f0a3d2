"""Importing this module registers the project's gymnasium environments."""

import gymnasium

from .tabletop import ROBOT

OF_ROBOT: dict[str | None, str] = {
    ROBOT: "kinoloom/TabletopReach-v0",
    f"{ROBOT}_place": "kinoloom/TabletopPlace-v0",
}
"""The environment of generated episodes, by their `Dataset.robot`."""

for _task, _steps in (("reach", 30), ("place", 60)):
    gymnasium.register(
        f"kinoloom/Tabletop{_task.title()}-v0",
        f"{__package__}.tabletop.env:TabletopEnv",
        max_episode_steps=_steps,
        kwargs={"task": _task},
    )
gymnasium.register("kinoloom/Maze-v0", f"{__package__}.maze.env:MazeEnv")
