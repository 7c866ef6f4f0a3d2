import argparse
from copy import copy

import tomli_w

from ..config import Config
from .ranks import add_ranks, launched
from .settings import add_run, add_step, config_of

_OF_ONE_DATASET = ("data.name", "data.root", "data.source_fps", "data.where", "data.scores")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_step(parser)
    parser.add_argument(
        "--data",
        metavar="DATASET",
        help="another dataset, in place of the run's own or of its mixture; the results go to evaluations/",
    )
    add_ranks(parser)


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments) if arguments.data is None else _on_other_data(arguments)
    if not launched(config, arguments, trained=True):
        from .. import jobs

        jobs.evaluate(config, arguments.step)


def _on_other_data(arguments: argparse.Namespace) -> Config:
    """The settings that describe the run's own datasets are dropped, before `--set` is applied."""
    other = copy(arguments)
    other.set = []
    own = [key for key in config_of(other).flat() if key in _OF_ONE_DATASET or key.startswith("data.mix.")]
    other.set = [*(f"{key}=none" for key in own), "data." + tomli_w.dumps({"path": arguments.data})]
    return config_of(other, ["eval.unseen=true", *arguments.set])
