import argparse
import re

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.terminal import say

from ..episode import Size
from . import add_dataset, dataset_of
from .workers import add_workers, runner_of, slurm_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    add = parser.add_argument
    add(
        "out",
        type=path_only,
        metavar="OUT",
        help="a new or empty folder; the same command resumes a stopped run",
    )
    add("--to", type=str.lower, choices=["lerobot"], default="lerobot", help="the format: LeRobot v3.0")
    add_workers(parser)
    add("--fps", type=float, help="the rate of the result (default: the source's, if it has one)")
    add("--size", type=_size, metavar="WxH", help="fit every camera into this size, such as 320x240")
    add("--task", default="", metavar="TEXT", help="the instruction wherever the source has none")
    add(
        "--without", nargs="+", action="extend", default=[], metavar="NAME", help="columns or cameras to omit"
    )
    add("--depth", action="store_true", help="keep depth maps, as columns of float32 metres")
    add("--reencode", action="store_true", help="encode all cameras as H.264, even if they could be copied")
    add("--skip-bad", action="store_true", help="leave out episodes that cannot be converted, and name them")


def run(arguments: argparse.Namespace) -> int:
    from ..converting.job import convert, require_outside  # They load PyAV, which `--help` does not need.
    from ..converting.plan import ConversionOptions

    slurm = slurm_of(arguments)
    dataset = dataset_of(arguments)
    require_outside(arguments.out, arguments.path)  # The dataset's own folder may lie deeper.
    options = ConversionOptions(
        arguments.fps,
        arguments.size,
        arguments.task,
        tuple(arguments.without),
        arguments.depth,
        arguments.reencode,
    )
    try:
        notes = convert(runner_of(arguments, dataset, slurm), arguments.out, options, arguments.skip_bad)
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            say(f"note: {note}")
        raise
    for note in notes:
        say(f"note: {note}")
    say(f"wrote {arguments.out}")
    return 0


def _size(text: str) -> Size:
    if not (match := re.fullmatch(r"\s*([0-9]{1,6})\s*(?:[x\u00d7]\s*([0-9]{1,6})\s*)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is no size; write width and height like 320x240")
    return int(match[2] or match[1]), int(match[1])
