"""The options of `episodes stats`."""

import argparse
import re

from kinoloom.norm_stats import LAYOUTS
from kinoloom.runtime.arguments import path_only

from ...stats.plan import DEFAULT_CHUNK_STEPS, EPISODE_ENDS
from .. import add_dataset
from ..workers import add_workers

DEFAULT_IMAGE_FRAMES = 100
MOST_DIMENSIONS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    add_workers(parser)

    add = parser.add_argument_group("what to count").add_argument
    add("--columns", nargs="+", action="extend", metavar="NAME", help="default: the state and the actions")
    add("--all-columns", action="store_true", help="every numeric column")
    add("--episodes", type=_ranges, metavar="LIST", help="such as 0-9,15 (default: all)")
    add("--with-failed", action="store_true", help="count the episodes that are failures too")
    add("--skip-nonfinite", action="store_true", help="skip and count frames with NaN or infinity")
    add(
        "--images",
        nargs="?",
        const=DEFAULT_IMAGE_FRAMES,
        type=_frames,
        metavar="N",
        help="also each camera's channels, from N frames of each episode, or 'all' (N: %(const)s)",
    )

    add = parser.add_argument_group("action chunks", "Each of these options implies --chunk.").add_argument
    add(
        "--chunk",
        nargs="?",
        const=DEFAULT_CHUNK_STEPS,
        type=int,
        metavar="STEPS",
        help="count the actions in chunks that start at every frame (STEPS: %(const)s)",
    )
    add(
        "--relative", type=_ranges, metavar="DIMS", help="subtract the chunk's first state in these, as 0-5,7"
    )
    add("--per-step", action="store_true", help="keep statistics for each step, instead of pooling them")
    add(
        "--episode-end",
        choices=EPISODE_ENDS,
        help="cut a chunk there (default), pad it with the last action as LeRobot does, or drop it",
    )

    add = parser.add_argument_group("results").add_argument
    add("--out", type=path_only, metavar="FILE", help="write the statistics as JSON")
    add("--overwrite", action="store_true", help="replace the files of --out and --plot if they exist")
    add(
        "--layout",
        type=str.lower,
        choices=LAYOUTS,
        metavar="NAME",
        help=f"{', '.join(LAYOUTS)} (default: openpi's file, with the columns' names as keys)",
    )
    add(
        "--grippers",
        type=_ranges_or_none,
        metavar="DIMS",
        help="the actions that octo and openvla leave as they are, or 'none' (default: by names and values)",
    )
    add(
        "--rename",
        nargs="+",
        action="extend",
        type=_pair,
        default=[],
        metavar="COLUMN=KEY",
        help="keys in files",
    )
    add(
        "--plot",
        nargs="?",
        const="histograms.png",
        type=path_only,
        metavar="FILE",
        help=".png or .svg (FILE: %(const)s)",
    )
    add(
        "--compare",
        type=path_only,
        metavar="FILE",
        help="show where these stored statistics disagree with the data",
    )
    add(
        "--tolerance",
        type=float,
        default=0.01,
        metavar="STDS",
        help="for --compare (default: %(default)s std)",
    )


def expand(ranges: list[range], limit: int) -> list[int]:
    """The numbers in some ranges. One past the `limit` is enough for a message, however long they are."""
    return [number for each in ranges for number in each[: limit + 1]]


def _ranges(text: str) -> list[range]:
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,15})(?:([-:])([0-9]{1,15}))?\s*", part)
        if match:
            start, end = int(match[1]), int(match[3] or match[1])
            ranges.append(range(start, end if match[2] == ":" else end + 1))
        if not match or not ranges[-1]:
            raise argparse.ArgumentTypeError(f"{part!r} is no number or rising range; write it like 0-5,7")
    return ranges


def _ranges_or_none(text: str) -> list[range]:
    return [] if text.lower() == "none" else _ranges(text)


def _frames(text: str) -> int | str:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of frames; give 1 or more, or 'all'")
    return text if text == "all" else int(text)


def _pair(text: str) -> tuple[str, str]:
    column, _, key = text.rpartition("=")
    if not column or not key:
        raise argparse.ArgumentTypeError(f"{text!r} is no pair; write it like observation.state=state")
    return column, key
