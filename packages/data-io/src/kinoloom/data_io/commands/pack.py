"""`episodes pack`, whose options are spelt as in the scripts of 3D Diffuser Actor and AnyBimanual."""

import argparse
import re
from typing import Any

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say

from ..episode import Size
from ..packing import Settings
from ..packing.job import make_job
from ..packing.run import pack_all
from . import path_or_url
from .workers import add_workers, runner_of, slurm_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, *others: str, **settings: Any) -> None:
        parser.add_argument(*dict.fromkeys([name, name.replace("_", "-"), *others]), **settings)

    parser.add_argument(
        "path",
        type=path_or_url,
        nargs="?",
        metavar="PATH",
        help="a root, task, variation or episode, or an edit list",
    )
    parser.add_argument(
        "out", type=path_only, nargs="?", metavar="OUT", help="gets TASK+VARIATION/epNUMBER.dat"
    )
    option("--data_dir", type=path_or_url, metavar="PATH", help="another way to give PATH")
    option("--output", type=path_only, metavar="OUT", help="another way to give OUT")
    option("--tasks", nargs="+", metavar="TASK", help="default: all")
    option("--cameras", nargs="+", metavar="CAMERA", help="default: the usual four for each arm")
    option(
        "--image_size",
        type=_size,
        default="256,256",
        metavar="W,H",
        help="or `stored`, for no resizing (default: %(default)s)",
    )
    option("--offset", type=_count, default=0, metavar="V", help="the first variation (default: %(default)s)")
    option(
        "--max_variations",
        type=_count,
        default=199,
        metavar="V",
        help="the first variation to leave out (default: %(default)s)",
    )
    option(
        "--store_intermediate_actions",
        type=int,
        choices=(0, 1),
        default=1,
        help="0 leaves out the trajectories between keyframes",
    )
    option("--seed", type=int, help="has no effect, as nothing is random")
    option(
        "--every_step",
        action=argparse.BooleanOptionalAction,
        help="keep every step (default: where the steps are keyframes already)",
    )
    option("--wrap", action="store_true", help="find keyframes as AnyBimanual does, false ones included")
    option("--overwrite", action="store_true", help="pack finished episodes again, and replace others' files")
    add_workers(parser, "--num_workers", "--num-workers")


def run(arguments: argparse.Namespace) -> int:
    loose = [path for path in (arguments.path, arguments.out) if path]
    source = arguments.data_dir or (loose.pop(0) if loose else None)
    output = arguments.output or (loose.pop(0) if loose else None)
    if not source or not output or loose:
        raise UsageError("pack needs one source and one output: give PATH OUT, or --data_dir and --output")
    settings = Settings(
        _names(arguments.cameras),
        arguments.image_size,
        bool(arguments.store_intermediate_actions),
        arguments.every_step,
        arguments.wrap,
    )
    if arguments.workers == 0:  # In those scripts, it means this process.
        arguments.workers = 1
    slurm = slurm_of(arguments)
    job = make_job(source, output, _names(arguments.tasks), range(arguments.offset, arguments.max_variations))
    report = pack_all(runner_of(arguments, job.dataset, slurm), job, settings, arguments.overwrite, say)
    if report.left_out:
        say(f"--offset and --max_variations left out {report.left_out} of the episodes")
    say(f"{output}: {report.packed} packed, {report.skipped} finished before, {len(report.failures)} failed")
    return 1 if report.failures else 0


def _names(words: list[str] | None) -> list[str] | None:
    """Commas part names too, and the slash that a shell completes a folder with is dropped."""
    names = [name.strip().rstrip("/") for word in words or () for name in word.split(",")]
    return list(dict.fromkeys(filter(None, names))) or None


def _size(text: str) -> Size | None:
    if text.lower() == "stored":
        return None
    match = re.fullmatch(r"\s*([1-9]\d{0,3})\s*(?:[,xX]\s*([1-9]\d{0,3})\s*)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is no size; use WIDTH,HEIGHT such as 256,256, or stored")
    return int(match[2] or match[1]), int(match[1])


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number of 0 or more")
    return int(text)
