import numpy as np
from numpy.typing import NDArray

from .grid import Cell, Maze

_BY_ACTION = np.array([(240, 170, 70), (110, 190, 230), (170, 140, 230), (130, 205, 160), (245, 245, 240)])
_WALL, _GOAL, _AGENT = (38, 40, 48), (20, 140, 50), (225, 45, 40)


def render(maze: Maze, agent: Cell, actions: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Action maps [..., size, size] as RGB, with a pixel for each cell and a colour for each move."""
    pictures = _BY_ACTION.astype(np.uint8)[actions]
    pictures[..., maze.walls, :] = _WALL
    pictures[..., *maze.goal, :], pictures[..., *agent, :] = _GOAL, _AGENT
    return pictures
