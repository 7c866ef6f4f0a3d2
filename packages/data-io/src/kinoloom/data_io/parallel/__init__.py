"""Work on a whole dataset: a map over shards of episodes, and a merge in their order.

`runner` is that map. It runs on the `pools` of this machine, on a caller's executor or on `slurm`, and keeps
finished `results` for a rerun.
"""

from .results import ResultSpec as ResultSpec
from .runner import Runner as Runner
from .runner import split as split
from .slurm import Slurm as Slurm
