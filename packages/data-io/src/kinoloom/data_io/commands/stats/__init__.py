"""`episodes stats`: the table, files, comparison and plot that it makes of the numbers."""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import LAYOUTS, NormStats, dumps, file_to_save, load
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_write, require_new_file, write_text
from kinoloom.runtime.terminal import say, show

from ...editing import executed_steps
from ...episode import Dataset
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
from .grippers import MASKED_LAYOUTS, gripper_dimensions
from .naming import Keys, entries_of, hints, stored_keys, with_proprio, written_keys
from .options import DEFAULT_IMAGE_FRAMES
from .options import add_arguments as add_arguments
from .pictures import depth_names, measure_pictures
from .plot import SUFFIXES, draw
from .report import as_ranges, table, warnings

_MOST_DIMENSIONS = 1 << 16


def run(arguments: argparse.Namespace) -> int:
    slurm = slurm_of(arguments)
    whole = dataset_of(arguments)
    dataset, layout, renames = executed_steps(whole), arguments.layout, dict(arguments.rename)
    _check_outputs(arguments)
    _cover_every_feature(arguments, dataset)
    stored = _load(arguments.compare) if arguments.compare else {}
    columns = _columns(arguments, dataset, stored)
    names = [*columns, *((*dataset.cameras, *depth_names(dataset).values()) if arguments.images else ())]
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
                notes += _write(arguments, dataset, keys, measured)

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
    # One past the last valid number is enough for the message, however long a range was typed.
    asked = _expand(arguments.episodes, len(dataset)) if arguments.episodes else range(len(dataset))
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
    relative = _expand(arguments.relative or [], _MOST_DIMENSIONS)
    steps = DEFAULT_CHUNK_STEPS if arguments.chunk is None and arguments.episode_end else arguments.chunk
    chunks = ActionChunks.from_options(steps, relative, arguments.per_step, arguments.episode_end or "cut")
    plan, pooled = make_plan(dataset, columns, episodes, chunks, arguments.skip_nonfinite), []
    if arguments.layout == "lerobot" and not chunks:
        pooled = [name for name in plan.spec.columns if len(plan.spec.shapes[name]) > 1]
        flat = [name for name in columns if name not in pooled]
        plan = make_plan(dataset, flat, episodes, chunks, arguments.skip_nonfinite)
    measured = measure(plan, levels, runner)
    measured |= {name: measure_pooled(dataset, name, episodes, levels) for name in pooled}
    if arguments.images:
        frames = None if arguments.images == "all" else arguments.images
        measured |= measure_pictures(episodes, frames, levels, runner)
    if not measured:
        raise UsageError(
            f"{dataset.path}: {', '.join(columns)} hold no numbers; choose others with --columns"
        )
    return measured


def _write(
    arguments: argparse.Namespace, dataset: Dataset, keys: Keys, measured: dict[str, ColumnStats]
) -> list[str]:
    """Write the file of `--out`, and return notes on it."""
    layout, notes = arguments.layout, list(hints(dataset, keys, arguments.layout))
    given = None if arguments.grippers is None else _expand(arguments.grippers, _MOST_DIMENSIONS)
    stats = {}
    for key, entry in entries_of(keys, measured, layout).items():
        stats[key] = entry.stats
        if layout in MASKED_LAYOUTS and key.rpartition("/")[2] == "action":
            grippers = gripper_dimensions(dataset, keys[key], measured, entry, given)
            stats[key] = replace(entry.stats, mask=~grippers)
            if given is None:
                notes.append(
                    f"the mask leaves these dimensions of the action as they are, as a gripper's: "
                    f"{as_ranges(grippers) or 'none'}; --grippers lists others"
                )
    if layout == "openvla" and not dataset.state_columns:
        stats = with_proprio(stats)
    write_text(arguments.out, dumps(stats, layout or "openpi"))
    return notes


def _cover_every_feature(arguments: argparse.Namespace, dataset: Dataset) -> None:
    """The meta/stats.json of LeRobot has every column and camera, and that of GR00T every column."""
    if arguments.layout == "lerobot" and not arguments.columns:
        arguments.all_columns = True
        if dataset.cameras or dataset.depth_cameras:
            arguments.images = arguments.images or DEFAULT_IMAGE_FRAMES
    if arguments.layout == "gr00t" and not (arguments.columns or arguments.per_step):
        arguments.all_columns = True


def _columns(arguments: argparse.Namespace, dataset: Dataset, stored: dict[str, NormStats]) -> list[str]:
    if arguments.images and not (dataset.cameras or dataset.depth_cameras):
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


def _expand(ranges: list[range], limit: int) -> list[int]:
    return [number for each in ranges for number in each[: limit + 1]]
