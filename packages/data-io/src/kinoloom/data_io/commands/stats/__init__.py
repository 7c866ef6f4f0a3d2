"""`episodes stats`: the table, files, comparison and plot that it makes of the numbers."""

import argparse
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import LAYOUTS, NormStats, file_to_save, load
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_write, require_new_file
from kinoloom.runtime.terminal import say, show

from ...editing import executed_steps
from ...episode import Dataset
from ...formats.lerobot.reader import LeRobotDataset
from ...parallel import Runner
from ...stats.passes import ColumnStats, measure
from ...stats.plan import (
    DEFAULT_CHUNK_STEPS,
    ActionChunks,
    choose_episodes,
    default_columns,
    make_plan,
    without_failures,
)
from ...stats.pooling import measure_pooled
from .. import dataset_of
from ..workers import runner_of, slurm_of
from .compare import comparison
from .grippers import MASKED_LAYOUTS
from .naming import side_by_side, stored_keys, written_keys
from .options import DEFAULT_IMAGE_FRAMES, MOST_DIMENSIONS, expand
from .options import add_arguments as add_arguments
from .pictures import depth_names, measure_depths, measure_pictures
from .plot import SUFFIXES, draw
from .report import table, warnings
from .writing import write_statistics


def run(arguments: argparse.Namespace) -> int:
    slurm = slurm_of(arguments)
    whole = dataset_of(arguments)
    dataset, layout, renames = executed_steps(whole), arguments.layout, dict(arguments.rename)
    _check_outputs(arguments)
    _cover_every_feature(arguments, dataset)
    stored = _load(arguments.compare) if arguments.compare else {}
    columns = _columns(arguments, dataset, stored)
    depths = depth_names(dataset).values() if layout == "lerobot" else ()
    names = [*columns, *((*dataset.cameras, *depths) if arguments.images else ())]
    keys = written_keys(dataset, names, layout, renames)
    compared = stored_keys(dataset, names, stored, renames)
    if stored and not compared:
        raise UsageError(
            f"{arguments.compare} holds {', '.join(stored)}, but none of {', '.join(names)}; "
            "pair them with --rename COLUMN=KEY"
        )
    episodes, notes = _episodes(arguments, whole, dataset)

    levels = {*LAYOUTS[layout or "openpi"], *(level for key in compared for level in stored[key].quantiles)}
    with runner_of(arguments, dataset, slurm) as runner:  # A failure to write keeps the finished shards.
        measured = _measure(arguments, runner, columns, episodes, sorted(levels))
        with ExitStack() as stack:  # The plot appears only once the statistics have been written too.
            if arguments.plot:
                draw(measured, stack.enter_context(atomic_write(arguments.plot)))
            if arguments.out:
                notes += write_statistics(arguments, dataset, keys, measured)

    show(table(measured))
    if stored:
        lines = comparison(measured, stored, compared, arguments.tolerance)
        show("\n".join([f"\nCompared with {arguments.compare}", *lines]))
    for warning in warnings(measured):
        say(f"warning: {warning}")
    for note in notes:
        say(f"note: {note}")
    for path in filter(None, (arguments.out, arguments.plot)):
        say(f"wrote {path}")
    return 0


def _episodes(
    arguments: argparse.Namespace, whole: Dataset, dataset: Dataset
) -> tuple[NDArray[np.int64], list[str]]:
    """The episodes to count, and notes on what of the `whole` dataset is left out."""
    asked = expand(arguments.episodes, len(dataset)) if arguments.episodes else range(len(dataset))
    chosen = choose_episodes(dataset, asked)
    episodes, notes = chosen if arguments.with_failed else without_failures(dataset, chosen), []
    if failures := len(chosen) - len(episodes):
        notes.append(f"failed episodes left out: {failures:,} of {len(chosen):,}; --with-failed counts them")
    if steps := int(whole.lengths[episodes].sum() - dataset.lengths[episodes].sum()):
        notes.append(f"steps left out, as no executed action follows them: {steps:,}")
    return episodes, notes


def _measure(
    arguments: argparse.Namespace,
    runner: Runner,
    columns: list[str],
    episodes: NDArray[np.int64],
    levels: list[float],
) -> dict[str, ColumnStats]:
    dataset = runner.dataset
    relative = expand(arguments.relative or [], MOST_DIMENSIONS)
    steps = DEFAULT_CHUNK_STEPS if arguments.chunk is None and arguments.episode_end else arguments.chunk
    chunks = ActionChunks.from_options(steps, relative, arguments.per_step, arguments.episode_end or "cut")
    plan, pooled = make_plan(dataset, columns, episodes, chunks, arguments.skip_nonfinite), []
    flattened = dataset.files.info.axes if isinstance(dataset, LeRobotDataset) else {}
    if as_lerobot := arguments.layout == "lerobot" and not chunks:
        pooled = [n for n in plan.spec.columns if len(plan.spec.shapes[n]) > 1 and n not in flattened]
        others = [name for name in columns if name not in pooled]
        plan = make_plan(dataset, others, episodes, chunks, arguments.skip_nonfinite)
    measured = measure(plan, levels, runner)
    measured |= {
        name: side_by_side([measured[name]]) for name in flattened if as_lerobot and name in measured
    }
    measured |= {name: measure_pooled(dataset, name, episodes, levels) for name in pooled}
    if arguments.images:
        frames = None if arguments.images == "all" else arguments.images
        measured |= measure_pictures(episodes, frames, levels, runner) if dataset.cameras else {}
        measured |= measure_depths(dataset, episodes, frames, levels) if arguments.layout == "lerobot" else {}
    if not measured:
        raise UsageError(
            f"{dataset.path}: {', '.join(columns)} hold no numbers; choose others with --columns"
        )
    return measured


def _cover_every_feature(arguments: argparse.Namespace, dataset: Dataset) -> None:
    """The meta/stats.json of LeRobot has every column and camera, and that of GR00T every column."""
    if arguments.layout == "lerobot" and not arguments.columns:
        arguments.all_columns = True
        if dataset.cameras or dataset.depth_cameras:
            arguments.images = arguments.images or DEFAULT_IMAGE_FRAMES
    if arguments.layout == "gr00t" and not (arguments.columns or arguments.per_step):
        arguments.all_columns = True


def _columns(arguments: argparse.Namespace, dataset: Dataset, stored: dict[str, NormStats]) -> list[str]:
    if arguments.images and not (
        dataset.cameras or (arguments.layout == "lerobot" and dataset.depth_cameras)
    ):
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
    if arguments.grippers is not None and arguments.layout not in MASKED_LAYOUTS:
        raise UsageError(f"--grippers makes a mask, which needs --layout {' or '.join(MASKED_LAYOUTS)}")
    if arguments.layout == "openpi":
        arguments.out = file_to_save(arguments.out)
    for option, path in (("--out", arguments.out), ("--plot", arguments.plot)):
        if path:
            require_new_file(path, overwrite=arguments.overwrite, option=option)


def _load(path: Path) -> dict[str, NormStats]:
    try:
        return load(path)
    except OSError as error:
        if error.errno:
            raise
        raise UsageError(str(error)) from None
    except ValueError as error:
        raise UsageError(str(error)) from None
