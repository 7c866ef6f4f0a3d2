"""Mazes, and breadth-first search on them."""

from .env import MazeEnv
from .grid import MOVES, NO_ACTION, Maze
from .rendering import render

__all__ = ["MOVES", "NO_ACTION", "Maze", "MazeEnv", "render"]
