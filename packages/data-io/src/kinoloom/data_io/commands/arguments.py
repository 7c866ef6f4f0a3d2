"""Arguments that several subcommands take."""

import argparse

from kinoloom.runtime.arguments import path_argument

from ..episode import Dataset
from ..opening import open_dataset
from ..storage import as_path
from . import add_dataset_options

path_or_url = path_argument(as_path)


def add_dataset(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=path_or_url, metavar="PATH", help="the dataset's path or URL")
    add_dataset_options(parser)


def dataset_of(arguments: argparse.Namespace) -> Dataset:
    return open_dataset(arguments.path, name=arguments.name, allow_outside=arguments.allow_outside)
