"""The names of files within a replay buffer."""

ENDS = "meta/episode_ends"
METADATA = (".zarray", "zarr.json")
"""An array's metadata, in zarr v2 and v3."""
