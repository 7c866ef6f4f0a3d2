"""Converts any dataset to LeRobot v3.0.

`plan` decides what the result holds, `parts` converts one shard of episodes into a folder that outlives a
kill, `video` copies or encodes its videos, and `job` maps that over the dataset and joins the parts.
"""
