"""Converts any dataset to LeRobot v3.0.

`plan` decides what the result holds, `parts` converts one shard of episodes into a folder that outlives a
kill, `video` copies or encodes its videos, and `job` maps that over the dataset and joins the parts.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..storage import local_path

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ..episode import Dataset, Size


def convert_to_lerobot(
    dataset: Dataset,
    out: str | os.PathLike[str],
    *,
    fps: float | None = None,
    size: Size | None = None,
    task: str = "",
    without: Sequence[str] = (),
    depth: bool = False,
    reencode: bool = False,
    skip_bad: bool = False,
    workers: int = 1,
    executor: Executor | None = None,
    show_progress: bool = False,
) -> list[str]:
    """Write a dataset as LeRobot v3.0, and return notes on what was assumed, changed or left out.

    `out` appears only once it is complete. After an interruption, the same call does what is left. The result
    does not depend on `workers` or `executor`.

    Args:
        fps: The rate of the result; by default that of the source, or 10 if it has none.
        size: (height, width) for every camera; by default each camera's usual size.
        task: The instruction wherever the source has none.
        without: Columns and cameras to leave out.
        depth: Keep depth maps, as columns of float32 metres.
        reencode: Encode every video as H.264, even where it could be copied.
        skip_bad: Leave out episodes that cannot be converted, and name them in the notes.
        workers: How many processes to use. With more than one, a script needs its `__main__` guard.
        executor: Run the shards here instead, such as on a cluster that shares the folder of `out`.
    """
    from ..parallel import Runner
    from .job import convert
    from .plan import ConversionOptions

    options = ConversionOptions(
        fps, size, task, (without,) if isinstance(without, str) else tuple(without), depth, reencode
    )
    runner = Runner(dataset, workers, executor, show_progress, processes=True)
    return convert(runner, local_path(out), options, skip_bad)
