"""Arguments that several subcommands take."""

import argparse
from pathlib import Path

from ..episode import Dataset
from ..formats import open_dataset


def add_dataset(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="the dataset")
    parser.add_argument("--name", help="its name in the catalogue, which `episodes download --list` shows")
    parser.add_argument(
        "--allow-outside",
        action="store_true",
        help="follow paths in its metadata out of its folder",
    )


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=int, metavar="N", help="how many work at once (default: one per core, up to 8)"
    )


def dataset_of(arguments: argparse.Namespace) -> Dataset:
    return open_dataset(arguments.path, name=arguments.name, allow_outside=arguments.allow_outside)
