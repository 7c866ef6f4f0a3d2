"""Converts any dataset to LeRobot v3.0.

`plan` decides what the result holds, with `naming`, `timing` and `codecs`. `parts` converts one shard of
episodes into a folder that outlives a kill, and `video` copies or encodes its videos. `job` maps that over
the dataset and joins the parts. `inheriting` and `embedded` have what is taken over from a LeRobot source.
"""
