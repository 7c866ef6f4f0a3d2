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
    resume: bool = False,
) -> Findings:
    """Read every number and picture, and return all `faults` and `notes`, each with its episode and cause.

    Args:
        quick: Decode only the first and last picture of each episode, which misses damage between them.
        workers: How many processes to use. With more than one, a script needs its `__main__` guard.
        executor: Run the shards here instead, such as on a cluster.
        resume: Keep each finished shard's result in the user's cache until the call succeeds, so that the
            same call after an interruption does only the others. The dataset must lie in files.
    """
    from ..parallel import Runner
    from .whole import check

    with Runner(dataset, workers, executor, show_progress, processes=True, resume=resume) as runner:
        return check(runner, quick)
