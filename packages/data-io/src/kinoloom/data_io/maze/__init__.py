"""Mazes, and the traces of breadth-first search on them."""

from .grid import MOVES, NO_ACTION, Maze

__all__ = ["MOVES", "NO_ACTION", "Maze"]
