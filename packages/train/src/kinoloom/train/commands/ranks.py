"""What the commands that work on several ranks have in common."""

import argparse

from kinoloom.data_io import open_dataset
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import require_writable

from ..checkpoint.run_folder import RunFolder
from ..config import Config
from ..distributed.launch import launch
from ..distributed.nodes import Nodes
from ..distributed.ranks import check_ranks, count_ranks, inside_torchrun


def require_dataset(config: Config) -> None:
    """Refuse a `data.path` that does not open, before PyTorch is imported or a cache is made."""
    if (data := config.data).path is not None:
        stated = data.stated(config.version)
        open_dataset(data.path, name=data.name, allow_outside=data.allow_outside, stated=stated)


def add_ranks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", type=_positive, metavar="N", help="ranks to start (default: one per GPU, or one)"
    )
    Nodes.add_options(parser)


def launched(
    config: Config, arguments: argparse.Namespace, *, training: bool = False, trained: bool = False
) -> bool:
    """Run the command again in its ranks. False where this process is one of them, or the only one."""
    inside = inside_torchrun()
    nodes = Nodes() if inside else Nodes.parse(arguments)
    if not inside:  # Ranks check these together, since their machines may differ.
        require_dataset(config)
        if trained:
            RunFolder(config.run.dir).trained_or_first(config, arguments.step, verify=False)
        if trained or (training and nodes.count == 1):
            require_writable(config.run.dir)
    ranks = count_ranks(arguments.nproc)
    check_ranks(config, ranks * nodes.count, training=training)
    if inside or ranks * nodes.count == 1:
        return False
    try:
        launch(arguments.words, ranks, nodes)
    except BaseException as error:
        # Ranks are ended abruptly. Those of other machines might still be finishing a checkpoint.
        if training and nodes.count == 1 and not isinstance(error, UsageError):
            RunFolder(config.run.dir).tidy()
        raise
    return True


def relaunched(arguments: argparse.Namespace) -> bool:
    """As `launched`, for work that needs no dataset, and in which each rank holds the whole model."""
    ranks = count_ranks(arguments.nproc)
    if inside_torchrun() or ranks * (nodes := Nodes.parse(arguments)).count == 1:
        return False
    launch(arguments.words, ranks, nodes)
    return True


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1, and at most 1024")
    return int(text)
