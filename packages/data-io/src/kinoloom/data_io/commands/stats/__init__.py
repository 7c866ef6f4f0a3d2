"""`episodes stats`: its options, and the table, files, comparison and plot that it makes of the numbers."""

import argparse
import re
from contextlib import ExitStack
from pathlib import Path

from kinoloom.norm_stats import LAYOUTS, NormStats, load, save
from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_write, require_writable
from kinoloom.runtime.terminal import say, show

from ...episode import Dataset
from ...parallel import Runner
from ...stats.passes import ColumnStats, measure
from ...stats.plan import (
    DEFAULT_CHUNK_STEPS,
    EPISODE_ENDS,
    ActionChunks,
    choose_episodes,
    default_columns,
    make_plan,
)
from .. import add_dataset, dataset_of
from ..workers import add_workers, runner_of, slurm_of
from .compare import comparison
from .naming import hints, stored_keys, written_keys
from .pictures import measure_pictures
from .plot import SUFFIXES, draw
from .report import table, warnings

_DEFAULT_IMAGE_FRAMES = 100
_MOST_DIMENSIONS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    add_workers(parser)

    add = parser.add_argument_group("what to count").add_argument
    add("--columns", nargs="+", action="extend", metavar="NAME", help="default: the state and the actions")
    add("--all-columns", action="store_true", help="every numeric column")
    add("--episodes", type=_ranges, metavar="LIST", help="such as 0-9,15 (default: all)")
    add("--skip-nonfinite", action="store_true", help="skip and count frames with NaN or infinity")
    add(
        "--images",
        nargs="?",
        const=_DEFAULT_IMAGE_FRAMES,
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
    add(
        "--layout",
        type=str.lower,
        choices=LAYOUTS,
        metavar="NAME",
        help=f"{', '.join(LAYOUTS)} (default: openpi)",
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


def run(arguments: argparse.Namespace) -> int:
    slurm = slurm_of(arguments)
    dataset = dataset_of(arguments)
    _check_outputs(arguments)
    stored = _load(arguments.compare) if arguments.compare else {}
    columns = _columns(arguments, dataset, stored)
    names = [*columns, *(dataset.cameras if arguments.images else ())]
    layout, renames = arguments.layout or "openpi", dict(arguments.rename)
    keys = written_keys(dataset, names, layout, renames)
    compared = stored_keys(dataset, names, stored, renames)
    if stored and not compared:
        raise UsageError(
            f"{arguments.compare} holds {', '.join(stored)}, but none of {', '.join(names)}; "
            "pair them with --rename COLUMN=KEY"
        )

    levels = {*LAYOUTS[layout], *(level for key in compared.values() for level in stored[key].quantiles)}
    with runner_of(arguments, dataset, slurm) as runner:  # A failure to write keeps the finished shards.
        measured = _measure(arguments, runner, columns, sorted(levels))
        with ExitStack() as stack:  # The plot appears only once the statistics have been written too.
            if arguments.plot:
                draw(measured, stack.enter_context(atomic_write(arguments.plot)))
            if arguments.out:
                save(arguments.out, {keys[name]: column.stats for name, column in measured.items()}, layout)

    show(table(measured))
    if stored:
        lines = comparison(measured, stored, compared, arguments.tolerance)
        show("\n".join([f"\nCompared with {arguments.compare}", *lines]))
    for warning in warnings(measured):
        say(f"warning: {warning}")
    if arguments.out:
        for hint in hints(dataset, keys, layout):
            say(f"note: {hint}")
    for path in filter(None, (arguments.out, arguments.plot)):
        say(f"wrote {path}")
    return 0


def _measure(
    arguments: argparse.Namespace, runner: Runner, columns: list[str], levels: list[float]
) -> dict[str, ColumnStats]:
    dataset = runner.dataset
    # One past the last valid number is enough for the message, however long a range was typed.
    episodes = _expand(arguments.episodes, len(dataset)) if arguments.episodes else None
    relative = _expand(arguments.relative or [], _MOST_DIMENSIONS)
    steps = DEFAULT_CHUNK_STEPS if arguments.chunk is None and arguments.episode_end else arguments.chunk
    chunks = ActionChunks.from_options(steps, relative, arguments.per_step, arguments.episode_end or "cut")
    plan = make_plan(dataset, columns, episodes, chunks, arguments.skip_nonfinite)
    measured = measure(plan, levels, runner)
    if arguments.images:
        frames = None if arguments.images == "all" else arguments.images
        measured |= measure_pictures(choose_episodes(dataset, episodes), frames, levels, runner)
    if not measured:
        raise UsageError(
            f"{dataset.path}: {', '.join(columns)} hold no numbers; choose others with --columns"
        )
    return measured


def _columns(arguments: argparse.Namespace, dataset: Dataset, stored: dict[str, NormStats]) -> list[str]:
    if arguments.images and not dataset.cameras:
        raise UsageError(f"{dataset.path} has no cameras; leave out --images")
    if arguments.columns and not arguments.all_columns:
        return [name for word in arguments.columns for name in _split_names(word, dataset)]
    columns = list(dataset.columns if arguments.all_columns else default_columns(dataset))
    if not arguments.out:
        columns += [name for name in dataset.columns if name in stored and name not in columns]
    if not columns and not arguments.images:
        remedy = (
            f"choose with --columns from: {', '.join(dataset.columns)}" if dataset.columns else "try --images"
        )
        raise UsageError(f"{dataset.path} has neither state nor actions; {remedy}")
    return columns


def _split_names(word: str, dataset: Dataset) -> list[str]:
    return [word] if word in dataset.columns else [name.strip() for name in word.split(",")]


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after all the work."""
    if arguments.plot and arguments.plot.suffix.lower() not in SUFFIXES:
        raise UsageError(f"cannot draw {arguments.plot}; end its name in {' or '.join(SUFFIXES)}")
    if arguments.layout and not arguments.out:
        raise UsageError("--layout chooses how --out is written; add --out FILE")
    if not arguments.tolerance >= 0:
        raise UsageError(f"--tolerance cannot be {arguments.tolerance}; give 0 or more")
    for path in filter(None, (arguments.out, arguments.plot)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder; name the file to write")
        require_writable(path)


def _load(path: Path) -> dict[str, NormStats]:
    try:
        return load(path)
    except OSError as error:
        if error.errno:
            raise
        raise UsageError(str(error)) from None
    except ValueError as error:
        raise UsageError(str(error)) from None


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


def _expand(ranges: list[range], limit: int) -> list[int]:
    return [number for each in ranges for number in each[: limit + 1]]


def _frames(text: str) -> int | str:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of frames; give 1 or more, or 'all'")
    return text if text == "all" else int(text)


def _pair(text: str) -> tuple[str, str]:
    column, _, key = text.rpartition("=")
    if not column or not key:
        raise argparse.ArgumentTypeError(f"{text!r} is no pair; write it like observation.state=state")
    return column, key
