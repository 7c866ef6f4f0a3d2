"""A maze as a gymnasium environment, and its picture."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .grid import MOVES, Cell, Maze

_BY_ACTION = np.array([(240, 170, 70), (110, 190, 230), (170, 140, 230), (130, 205, 160), (245, 245, 240)])
_WALL, _GOAL, _AGENT = (38, 40, 48), (20, 140, 50), (225, 45, 40)


def render(maze: Maze, agent: Cell, actions: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Action maps [..., size, size] as RGB, with a pixel for each cell and a colour for each move."""
    pictures = _BY_ACTION.astype(np.uint8)[actions]
    pictures[..., maze.walls, :] = _WALL
    pictures[..., *maze.goal, :], pictures[..., *agent, :] = _GOAL, _AGENT
    return pictures


class MazeEnv(gymnasium.Env[NDArray[np.uint8], np.int64]):
    """The seed of `reset` fixes the walls, the goal and the start.

    An observation is `Maze.observe`. Reaching the goal gives reward 1 and ends the episode, which is cut off
    after `max_moves`: by default, as many as there are cells.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 - gymnasium's convention

    def __init__(self, size: int = 16, max_moves: int | None = None, render_mode: str | None = None) -> None:
        self._size, self._max_moves, self.render_mode = size, max_moves or size * size, render_mode
        self.action_space = spaces.Discrete(len(MOVES))
        self.observation_space = spaces.Box(0, 1, (size, size, 3), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.uint8], dict[str, Any]]:
        super().reset(seed=seed)
        self.maze = Maze.random(self.np_random, self._size)
        self.position, self.moves = self.maze.start, 0
        return self.maze.observe(self.position), {"distance": int(self.maze.distances[self.position])}

    def step(self, action: int | np.int64) -> tuple[NDArray[np.uint8], float, bool, bool, dict[str, Any]]:
        if action not in range(len(MOVES)):
            raise ValueError(f"an action is 0, 1, 2 or 3, not {action!r}")
        self.position, self.moves = self.maze.move(self.position, int(action)), self.moves + 1
        arrived = self.position == self.maze.goal
        cut_off = not arrived and self.moves >= self._max_moves
        return self.maze.observe(self.position), float(arrived), arrived, cut_off, {"is_success": arrived}

    def render(self) -> Any:
        return render(self.maze, self.position, self.maze.action_map(0)).repeat(8, 0).repeat(8, 1)
