"""Trajectories and their slices, with DynaMo's interface."""
