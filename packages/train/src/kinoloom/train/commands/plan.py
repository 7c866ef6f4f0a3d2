import argparse

from ..plan.cluster import USUAL_GPU_GB, Cluster
from .settings import add_run, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    ranks = parser.add_mutually_exclusive_group()
    ranks.add_argument("--gpus", type=int, metavar="N", help="on each machine (default: plan for this one)")
    ranks.add_argument("--nproc", type=int, metavar="N", help="or the ranks to start on this machine")
    parser.add_argument("--nodes", type=int, default=1, metavar="N", help="machines (default: 1)")
    parser.add_argument(
        "--memory", type=float, metavar="GB", help=f"of a GPU (default with --gpus: {USUAL_GPU_GB:g})"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    config_of(arguments)  # Its faults show before torch is imported.
    cluster = Cluster.parse(arguments)
    from ..plan.summary import show_plan

    show_plan(lambda more: config_of(arguments, more), cluster, as_json=arguments.json)
