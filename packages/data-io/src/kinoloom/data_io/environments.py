"""Importing this module registers the project's gymnasium environments."""

import gymnasium

for _task, _steps in (("reach", 30), ("place", 60)):
    gymnasium.register(
        f"kinoloom/Tabletop{_task.title()}-v0",
        f"{__package__}.tabletop.env:TabletopEnv",
        max_episode_steps=_steps,
        kwargs={"task": _task},
    )
gymnasium.register("kinoloom/Maze-v0", f"{__package__}.maze.env:MazeEnv")
