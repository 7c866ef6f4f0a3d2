"""Exact statistics of a dataset's numeric columns.

`plan` decides what is counted, `blocks` reads it, `tails` and `selection` find quantiles, and `passes` maps
those over shards of episodes and merges the results. `pictures` counts colour channels, and `pooling` what
has several axes. `surveying` and `layouts` tell from a few episodes what the others are like.
"""

from .layouts import action_layout
from .surveying import Survey, survey

__all__ = ["Survey", "action_layout", "survey"]
