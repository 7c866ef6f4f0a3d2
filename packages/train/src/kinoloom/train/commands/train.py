import argparse

from kinoloom.runtime.arguments import path_only

from .ranks import add_ranks, launched
from .settings import add_overrides, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=path_only, required=True, metavar="FILE", help="a TOML config")
    parser.set_defaults(run_dir=None)
    add_overrides(parser)
    add_ranks(parser)


def run(arguments: argparse.Namespace) -> None:
    if not launched(config := config_of(arguments), arguments, training=True):
        from .. import jobs

        jobs.train(config)
