"""One module per subcommand of `episodes`, each with `add_arguments(parser)` and `run(arguments)`."""

import argparse

from kinoloom.runtime.arguments import path_argument, path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import require_new_file

from ..episode import Dataset
from ..opening import open_dataset
from ..storage import as_path

path_or_url = path_argument(as_path)


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    """Add `--name` and `--allow-outside`, which say how a dataset is opened."""
    parser.add_argument("--name", help="its name in the catalogue, which `episodes download --list` shows")
    parser.add_argument(
        "--allow-outside",
        action="store_true",
        help="follow paths in its metadata out of its folder",
    )


def add_dataset(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=path_or_url, metavar="PATH", help="the dataset's path or URL")
    add_dataset_options(parser)


def add_out(parser: argparse.ArgumentParser, what: str, default: str) -> None:
    add = parser.add_argument
    add(
        "--out", type=path_only, default=default, metavar="FILE", help=f"{what} to write (default: {default})"
    )
    add("--overwrite", action="store_true", help="replace it if it exists")


def require_out(arguments: argparse.Namespace, suffix: str) -> None:
    """Refuse now an `--out` that cannot be written, or that nobody would know by its name."""
    require_new_file(out := arguments.out, overwrite=arguments.overwrite)
    if out.suffix.lower() != suffix:
        raise UsageError(f"--out {out} must end in {suffix}; write {out.name}{suffix}")


def dataset_of(arguments: argparse.Namespace) -> Dataset:
    return open_dataset(arguments.path, name=arguments.name, allow_outside=arguments.allow_outside)
