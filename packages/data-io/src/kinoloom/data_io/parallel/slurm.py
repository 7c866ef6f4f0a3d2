"""Runs shards as one Slurm job array, through submitit. Their results come back as files."""

from __future__ import annotations

import importlib.util
import io
import os
import re
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.runtime.errors import KinoloomError, UsageError
from kinoloom.runtime.files import user_cache
from kinoloom.runtime.terminal import progress, say

from .pools import blocking_sigint
from .results import Results

if TYPE_CHECKING:
    import submitit

    SlurmJob = submitit.Job[Exception | None]

DEFAULT_JOBS = 32

JobWork = Callable[[list[list[int]]], None]

_NOT_OPTIONS = {
    "array": "give the size of the array as jobs=N",
    "cpus-per-task": "give each job's processes as --workers N",
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "a job is one task, so give more jobs=N"),
    **dict.fromkeys(("output", "error"), "the logs lie beside the results, under XDG_CACHE_HOME"),
}
_ENDINGS = {
    "COMPLETED": "left no result",
    "FAILED": "failed",
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was preempted",
    "TIMEOUT": "ran out of time (see time= and jobs=)",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory (see mem=)",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
}
_LONGEST_POLL_S = 2.0
_LONGEST_QUERY_S = 60.0
"""The longest wait between calls of `sacct`, whose database the whole cluster shares."""


@dataclass(frozen=True)
class Slurm:
    jobs: int
    options: dict[str, str]
    """Long options of `sbatch`."""

    @classmethod
    def from_words(cls, words: Sequence[str]) -> Slurm:
        """Reads the KEY=VALUE words of `--slurm`, and refuses now what could not be submitted."""
        options = {}
        for word in words:
            if not (match := re.fullmatch(r"([A-Za-z][\w-]+)=(.+)", word)) or not word.isprintable():
                raise UsageError(f"--slurm cannot take {word!r}; write pairs like partition=cpu time=2:00:00")
            key = match[1].lower().replace("_", "-")
            if key in _NOT_OPTIONS:
                raise UsageError(f"--slurm cannot take {key}; {_NOT_OPTIONS[key]}")
            options[key] = match[2]
        jobs = options.pop("jobs", str(DEFAULT_JOBS))
        if not jobs.isdecimal() or not int(jobs):
            raise UsageError(f"--slurm cannot take jobs={jobs}; give 1 or more")
        if importlib.util.find_spec("submitit") is None:
            raise UsageError("--slurm needs another library; install submitit")
        for program in ("sbatch", "srun", "sacct", "scancel"):
            if shutil.which(program) is None:
                raise UsageError(
                    f"--slurm needs {program}, which is not on PATH; run this on a login node of the "
                    "cluster, or leave out --slurm"
                )
        return cls(int(jobs), options)

    def run(
        self, label: str, work: JobWork, shards: Sequence[list[int]], results: Results, cpus: int, show: bool
    ) -> None:
        """Return once `work` has stored the result of every shard. No job outlives the call."""
        count = min(self.jobs, len(shards))
        # Neighbours share files, so each job takes a run of them.
        shares = [
            list(shards[len(shards) * n // count : len(shards) * (n + 1) // count]) for n in range(count)
        ]
        sizes = {results.path(shard).name: len(shard) for shard in shards}
        with (
            self._submitted(work, shares, results.folder / f"jobs-{secrets.token_hex(4)}", cpus) as jobs,
            progress(label, sum(sizes.values()), show=show) as advance,
        ):
            if show:
                say(f"{label}: Slurm job {_array_id(jobs)} has {len(shards)} of the shards; array of {count}")
            done = None
            for failed in _watch(jobs):
                os.utime(results.folder)  # NFS then forgets what it knew of the folder.
                before, done = done, sum(sizes.get(path.name, 0) for path in results.folder.iterdir())
                if done != before or failed:
                    advance(done, f"episodes; failed jobs: {len(failed)}" if failed else "episodes")
            if failed:
                raise ChildProcessError(_describe(failed, count))

    @contextmanager
    def _submitted(
        self, work: JobWork, shares: list[list[list[int]]], folder: Path, cpus: int
    ) -> Iterator[list[SlurmJob]]:
        # In a thread, which Ctrl-C does not stop: jobs whose number is never learnt could not be cancelled.
        with ThreadPoolExecutor(1) as pool:
            submission = pool.submit(self._submit, work, shares, folder, cpus)
            try:
                yield submission.result()
            except BaseException:
                if submission.exception() is None:
                    with blocking_sigint():
                        subprocess.run(["scancel", _array_id(submission.result())], capture_output=True)
                raise

    def _submit(
        self, work: JobWork, shares: list[list[list[int]]], folder: Path, cpus: int
    ) -> list[SlurmJob]:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        try:
            folder.mkdir(0o700, parents=True)  # The jobs' arguments may hold the keys to object storage.
        except OSError as error:
            raise UsageError(
                f"the jobs cannot keep their results in {user_cache()} ({error.strerror}); set "
                "XDG_CACHE_HOME to a folder that all nodes can write"
            ) from None
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(
            job_name="episodes",
            time=None,  # The partition's limit, instead of submitit's five minutes.
            cpus_per_task=cpus,
            srun_args=[f"--cpus-per-task={cpus}"],  # Some versions of srun do not inherit it.
            array_parallelism=len(shares),
            stderr_to_stdout=True,
            additional_parameters={key.replace("-", "_"): value for key, value in self.options.items()},
        )
        try:
            with blocking_sigint(), redirect_stderr(io.StringIO()):  # It would print the error too.
                return executor.map_array(_in_job, [work] * len(shares), shares)
        except (FailedJobError, FailedSubmissionError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            cause = "; ".join(
                line.removeprefix("sbatch: error: ") for line in str(error).splitlines() if line
            )
            raise UsageError(f"Slurm refused the jobs ({cause}); correct the options of --slurm") from None


def _in_job(work: JobWork, shards: list[list[int]]) -> Exception | None:
    """Do one job's shards. An error that the user can mend is returned, to be raised as if it were local."""
    import submitit

    # submitit ignores SIGTERM, and on its warning of the time limit raises an error wherever the work stands,
    # which a check would record as a fault of the episode.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"], signal.SIG_IGN)
    try:
        work(shards)
    except (KinoloomError, OSError, MemoryError) as error:
        return error
    return None


def _watch(jobs: list[SlurmJob]) -> Iterator[list[tuple[SlurmJob, str]]]:
    """Yield the jobs that have failed, with their states, until all have ended.

    The others go on when Slurm ends one, since their shards count for the rerun. Bad input ends all at once.
    """
    from submitit.core.utils import UncompletedJobError

    began = query_at = time.monotonic()
    states: dict[str, str] = {}
    succeeded = set()
    while True:
        if (now := time.monotonic()) >= query_at:
            states, query_at = _states(jobs), now + min(max((now - began) / 4, 1), _LONGEST_QUERY_S)
        failed = []
        for job in (job for job in jobs if job.job_id not in succeeded):
            state = states[job.job_id]
            if job.paths.result_pickle.exists() or state == "COMPLETED":
                with suppress(UncompletedJobError):
                    if error := job.result():
                        raise error
                    succeeded.add(job.job_id)
                    continue
                state = state if state in _ENDINGS else "FAILED"
            if state in _ENDINGS:
                failed.append((job, state))
        yield failed
        if len(succeeded) + len(failed) == len(jobs):
            return
        time.sleep(min(0.1 + (now - began) / 20, _LONGEST_POLL_S))


def _states(jobs: list[SlurmJob]) -> dict[str, str]:
    from submitit.slurm.slurm import SlurmInfoWatcher

    watcher = SlurmInfoWatcher()  # A used one takes a suspended job for ended, and stops asking.
    watcher.get_state(jobs[0].job_id, "force")
    return {job.job_id: watcher.get_state(job.job_id, "cache").split()[0] for job in jobs}


def _describe(failed: list[tuple[SlurmJob, str]], count: int) -> str:
    job, state = failed[0]
    others = f", and {len(failed) - 1} more of the {count} did not finish" if failed[1:] else ""
    log = f"its log is {job.paths.stdout}"
    if state == "FAILED" and not job.paths.stdout.exists():
        log = f"it wrote no log at {job.paths.stdout}, so see that the nodes share {user_cache()}"
        log += " (XDG_CACHE_HOME moves it)"
    return (
        f"Slurm job {job.job_id} {_ENDINGS[state]}{others}; {log}; run the command again to go on with the "
        "unfinished shards"
    )


def _array_id(jobs: list[SlurmJob]) -> str:
    return jobs[0].job_id.partition("_")[0]
