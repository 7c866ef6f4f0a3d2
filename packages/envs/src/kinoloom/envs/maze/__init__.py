"""Mazes, and breadth-first search on them."""

from .env import MazeEnv, render
from .grid import MOVES, NO_ACTION, Maze

__all__ = ["MOVES", "NO_ACTION", "Maze", "MazeEnv", "render"]
