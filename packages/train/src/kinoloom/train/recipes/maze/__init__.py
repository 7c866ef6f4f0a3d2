"""Procedure cloning on mazes."""
