"""The writers: LeRobot datasets and keyframe packages."""
