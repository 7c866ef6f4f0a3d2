import argparse

from ..plan.cluster import Cluster
from .settings import add_run, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    Cluster.add_options(parser)


def run(arguments: argparse.Namespace) -> None:
    config_of(arguments)  # Its faults show before torch is imported.
    cluster = Cluster.parse(arguments)
    from ..plan.summary import show_plan

    show_plan(lambda more: config_of(arguments, more), cluster, as_json=arguments.json)
