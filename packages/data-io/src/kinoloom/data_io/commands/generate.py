import argparse

from kinoloom.envs.tabletop import TASKS
from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.terminal import say

from ..tabletop import generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=path_only, metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--task",
        type=str.lower,
        choices=TASKS,
        default="reach",
        help="what the arm does (default: %(default)s)",
    )
    parser.add_argument(
        "--episodes", type=int, default=200, metavar="N", help="how many (default: %(default)s)"
    )
    parser.add_argument(
        "--size", type=int, default=64, metavar="PIXELS", help="side of the picture (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the scenes (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    generate(
        arguments.out,
        arguments.episodes,
        task=arguments.task,
        size=arguments.size,
        seed=arguments.seed,
        show_progress=True,
    )
    say(f"wrote {arguments.episodes} episodes to {arguments.out}")
    return 0
