import argparse

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError

from ..preview.folder import PreviewFolder
from .ranks import require_dataset
from .settings import add_run, config_of

_MOST_SAMPLES = 200
"""A browser plays only so many videos in one page."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--out", type=path_only, required=True, metavar="FOLDER", help="for index.html and shares.json"
    )
    parser.add_argument(
        "--samples",
        type=int,
        default=16,
        metavar="N",
        help=f"how many of the first samples to show, up to {_MOST_SAMPLES} (default: %(default)s)",
    )
    parser.add_argument(
        "--whole",
        action="store_true",
        help="however large the clips, keep all exact frames and put all through the codec",
    )
    parser.add_argument("--no-round-trip", action="store_true", help="neither fit nor load the codec")


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.samples <= _MOST_SAMPLES:
        raise UsageError(f"--samples {arguments.samples} does not fit a page; give 0 to {_MOST_SAMPLES}")
    config, folder = config_of(arguments), PreviewFolder(arguments.out)
    require_dataset(config)
    from ..preview.job import preview

    preview(config, folder, arguments.samples, whole=arguments.whole, round_trip=not arguments.no_round_trip)
