"""Finds what would stop or spoil a run: `episode` looks at one episode, and `whole` at how they compare."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ..episode import Dataset
    from .findings import Findings


def check_dataset(
    dataset: Dataset,
    *,
    quick: bool = False,
    workers: int = 1,
    executor: Executor | None = None,
    show_progress: bool = False,
) -> Findings:
    """Read every number and picture, and return all `faults` and `notes`, each with its episode and cause.

    Args:
        quick: Decode only the first and last picture of each episode, which misses damage between them.
        workers: How many processes to use. With more than one, a script needs its `__main__` guard.
        executor: Run the shards here instead, such as on a cluster.
    """
    from ..shards import Runner
    from .whole import check

    return check(Runner(dataset, workers, executor, show_progress, processes=True), quick)
