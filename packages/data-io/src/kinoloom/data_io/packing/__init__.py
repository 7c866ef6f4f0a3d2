"""From raw RLBench demonstrations to keyframe packages.

`job` chooses the episodes, `plan` decides what goes into the package of one, and `run` maps that over them.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from ..parallel import Runner
from .job import make_job
from .plan import Settings
from .run import PackReport, pack_all

__all__ = ["PackReport", "Settings", "pack"]


def pack(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    settings: Settings = Settings(),  # noqa: B008 - it is frozen
    *,
    tasks: Sequence[str] | None = None,
    variations: range | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    show_progress: bool = False,
    log: Callable[[str], None] = lambda message: None,
) -> PackReport:
    """Write each raw RLBench episode under `source` as `output`/TASK+VARIATION/epNUMBER.dat.

    `source` may be an edit list of such folders.

    Finished packages are skipped, unless their pictures have changed. An episode that fails is logged and
    counted, and the others go on. The packages do not depend on `workers` or `executor`.

    Args:
        tasks: The names of their folders; by default all.
        overwrite: Pack finished episodes again, and replace files that others wrote.
        workers: By default one per core, up to 8. They are processes from 32 episodes on, so a script needs
            its `__main__` guard.
        executor: Run the shards here instead, such as on a cluster that shares both folders.
        log: Gets each failure, and each damaged or outdated package that was replaced.
    """
    job = make_job(source, output, tasks, variations)
    return pack_all(Runner(job.dataset, workers, executor, show_progress), job, settings, overwrite, log)
