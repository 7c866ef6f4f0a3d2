import argparse

from .ranks import add_ranks, launched
from .settings import add_run, add_step, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_step(parser)
    add_ranks(parser)


def run(arguments: argparse.Namespace) -> None:
    if not launched(config := config_of(arguments), arguments, trained=True):
        from .. import jobs

        jobs.evaluate(config, arguments.step)
