"""Writes LeRobot v3.0 datasets."""
