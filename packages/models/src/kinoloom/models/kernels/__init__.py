"""Quicker ways to compute parts of a model on the CPU."""
