"""One module per subcommand of `episodes`, each with `add_arguments(parser)` and `run(arguments)`."""

import argparse

__all__ = ["add_dataset_options"]


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    """Add `--name` and `--allow-outside`, which say how a dataset is opened."""
    parser.add_argument("--name", help="its name in the catalogue, which `episodes download --list` shows")
    parser.add_argument(
        "--allow-outside",
        action="store_true",
        help="follow paths in its metadata out of its folder",
    )
