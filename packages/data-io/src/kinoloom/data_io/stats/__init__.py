"""Exact statistics of a dataset's numeric columns.

`plan` decides what is counted, `blocks` reads it, `tails` and `selection` find quantiles, and `passes` maps
those over shards of episodes and merges the results. `pictures` counts colour channels, and
`surveying` tells from a few episodes what the others are like.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from .surveying import Survey, survey

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from kinoloom.norm_stats import NormStats

    from ..episode import Dataset

__all__ = ["Survey", "compute_statistics", "survey"]


def compute_statistics(
    dataset: Dataset,
    columns: Sequence[str] | None = None,
    *,
    episodes: Iterable[int] | None = None,
    quantiles: Sequence[float] = (0.01, 0.99),
    chunk_steps: int | None = None,
    relative: Iterable[int] = (),
    per_step: bool = False,
    episode_end: Literal["cut", "pad", "drop"] = "cut",
    skip_nonfinite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    show_progress: bool = False,
    resume: bool = False,
) -> dict[str, NormStats]:
    """Statistics by column name, with the quantiles of `numpy.quantile`, in bounded memory.

    No picture is read and no process is started. The result does not depend on `workers` or `executor`.

    Args:
        columns: By default the state and the actions, which may be none at all.
        episodes: Positions in the dataset, each counted once; by default all.
        quantiles: The levels to find.
        chunk_steps: Count the actions as a policy sees them, in chunks of this many steps from every frame.
            50 if one of the next three arguments is given.
        relative: The dimensions of `Episode.actions` from which the same dimension of `Episode.state`, at
            the chunk's first step, is subtracted.
        per_step: Give the actions (H, D) statistics instead of pooling the steps.
        episode_end: What becomes of a chunk that passes the end of its episode: "cut" counts its real steps,
            "pad" repeats the last action, and "drop" counts none of it.
        skip_nonfinite: Leave out a column's rows that hold NaN or infinity, instead of raising.
        workers: How many threads to use; by default one per core, up to 8.
        executor: Run the shards here instead, such as on a pool of processes or a cluster.
        resume: Keep each finished shard's result in the user's cache until the call succeeds, so that the
            same call after an interruption does only the others. The dataset must lie in files.

    Raises:
        DatasetError: A value is NaN or infinite, a file is damaged, or the arguments do not fit the dataset.
    """
    # Imported here so that commands which need no statistics start without them.
    from ..parallel import Runner
    from .passes import measure
    from .plan import ActionChunks, make_plan

    chunks = ActionChunks.from_options(chunk_steps, relative, per_step, episode_end)
    plan = make_plan(dataset, columns, episodes, chunks, skip_nonfinite)
    with Runner(dataset, workers, executor, show_progress, resume=resume) as runner:
        measured = measure(plan, quantiles, runner)
    return {name: column.stats for name, column in measured.items()}
