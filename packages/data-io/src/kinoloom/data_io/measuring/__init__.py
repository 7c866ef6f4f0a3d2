"""The one pass over an episode's pictures, whose results `check`, `score` and `curate` read.

`pictures` is that pass, `cuts` finds the changes of shot in its results, and `scoring` maps both
over a dataset.
"""
