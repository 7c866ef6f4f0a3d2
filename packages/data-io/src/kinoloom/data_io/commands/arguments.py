"""Arguments that several subcommands take."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from ..episode import Dataset
from ..errors import DatasetError
from ..formats import open_dataset
from ..storage import as_path, local_path


def _explained(parse: Callable[[str], Path]) -> Callable[[str], Path]:
    """argparse would drop our message, and repeat a URL that may hold a password."""

    def convert(text: str) -> Path:
        if not text:  # As from an unset variable. It would stand for the working folder.
            raise argparse.ArgumentTypeError("it is empty; give a path")
        text = os.path.expanduser(text)  # noqa: PTH111 - a shell leaves the ~ of --out=~/x as it is
        try:
            return parse(text).absolute() if text.startswith("~") else parse(text)  # No user has that name.
        except DatasetError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


path_or_url, path_only = _explained(as_path), _explained(local_path)


def add_dataset(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=path_or_url, metavar="PATH", help="the dataset's path or URL")
    add_dataset_options(parser)


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="its name in the catalogue, which `episodes download --list` shows")
    parser.add_argument(
        "--allow-outside",
        action="store_true",
        help="follow paths in its metadata out of its folder",
    )


def dataset_of(arguments: argparse.Namespace) -> Dataset:
    return open_dataset(arguments.path, name=arguments.name, allow_outside=arguments.allow_outside)
