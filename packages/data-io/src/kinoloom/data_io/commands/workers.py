"""The arguments that say where the commands that read a whole dataset do their work."""

import argparse

from ..episode import Dataset
from ..parallel import Runner, Slurm
from ..parallel.slurm import DEFAULT_JOBS


def add_workers(parser: argparse.ArgumentParser, *aliases: str) -> None:
    add = parser.add_argument_group(
        "where to work", "After a stop, the same command does what is left."
    ).add_argument
    add(
        "--workers",
        *aliases,
        type=int,
        metavar="N",
        help="how many work at once (default: one per core, up to 8; in each Slurm job, 1)",
    )
    add(
        "--slurm",
        nargs="*",
        action="extend",
        metavar="KEY=VALUE",
        help=f"run as a Slurm array of at most jobs=N (default: {DEFAULT_JOBS}); other keys are options of "
        "sbatch, such as partition=cpu time=2:00:00 mem=8G",
    )


def slurm_of(arguments: argparse.Namespace) -> Slurm | None:
    """The checked options of `--slurm`. Call it before opening the dataset, which can take long."""
    return None if arguments.slurm is None else Slurm.from_words(arguments.slurm)


def runner_of(arguments: argparse.Namespace, dataset: Dataset, slurm: Slurm | None) -> Runner:
    return Runner(dataset, arguments.workers, show_progress=True, processes=True, slurm=slurm, resume=True)
