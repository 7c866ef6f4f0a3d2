"""Runs a conversion in a hidden folder beside its result, where a later run finds the finished parts."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from kinoloom.runtime.files import is_fixed_folder, locked, move_contents, remove
from kinoloom.runtime.terminal import say

from ..checking.findings import listed
from ..episode import Dataset, Size
from ..errors import DatasetError
from ..parallel import ResultSpec, Runner
from ..storage import is_remote, local_path
from ..writers.lerobot.writer import require_vacant
from .joining import join
from .parts import PartOutcome, make_part
from .plan import ConversionOptions, ConversionPlan, make_plan, make_shards

_TREATMENTS = {
    "copied": "video was copied as it is",
    "encoded": "video was encoded",
    "resized": "pictures were scaled to fit the camera's size, and encoded",
    "resampled": "steps were dropped or repeated to keep their times at {fps:g} fps",
    "relabelled": "the source has another or an uneven rate, and every row was kept, so motion has "
    "another speed at {fps:g} fps; `fps` atop an edit list keeps the speed, and drops rows",
    "wordless": "there is no instruction; --task gives one",
    "empty": "there are no steps, so nothing was written",
}


def convert_to_lerobot(
    dataset: Dataset,
    out: str | os.PathLike[str],
    *,
    fps: float | None = None,
    size: Size | None = None,
    task: str = "",
    without: Sequence[str] = (),
    depth: bool = False,
    reencode: bool = False,
    skip_bad: bool = False,
    workers: int = 1,
    executor: Executor | None = None,
    show_progress: bool = False,
) -> list[str]:
    """Write a dataset as LeRobot v3.0, and return notes on what was assumed, changed or left out.

    `out` appears only once it is complete. After an interruption, the same call does what is left. The result
    does not depend on `workers` or `executor`.

    Args:
        fps: The rate of the result; by default that of the source. One that has none is refused.
        size: (height, width) for every camera; by default each camera's usual size.
        task: The instruction wherever the source has none.
        without: Columns and cameras to leave out.
        depth: Keep depth maps, as columns of float32 metres.
        reencode: Encode every camera as H.264, even where it could be copied.
        skip_bad: Leave out episodes that cannot be converted, and name them in the notes.
        workers: How many processes to use. With more than one, a script needs its `__main__` guard.
        executor: Run the shards here instead, such as on a cluster that shares the folder of `out`.
    """
    options = ConversionOptions(
        fps, size, task, (without,) if isinstance(without, str) else tuple(without), depth, reencode
    )
    runner = Runner(dataset, workers, executor, show_progress, processes=True)
    return convert(runner, local_path(out), options, skip_bad)


def require_outside(out: Path, source: Path) -> None:
    if not is_remote(source) and out.expanduser().resolve().is_relative_to(source.expanduser().resolve()):
        raise DatasetError(
            f"{out} lies within the source, which is never changed; choose a folder outside it"
        )


def convert(runner: Runner, out: Path, options: ConversionOptions, skip_bad: bool) -> list[str]:
    dataset, out = runner.dataset, out.expanduser().resolve()
    for source in dataset.source_paths or (dataset.path,):
        require_outside(out, source)
    work = _work_folder(out)
    root, parts, receipt = work / "dataset", work / "parts", work / "joined"
    signature = ascii((str(dataset.path), options))
    if receipt.exists() and not root.exists() and (out / "meta/info.json").exists():
        is_same = receipt.read_text() == signature  # A kill came after the rename, while tidying up.
        _discard(work)
        if is_same:
            return ["an earlier run had already finished"]
    require_vacant(out, work.name)
    plan = make_plan(dataset, options)

    with _claimed(work, out):
        for leftover in (receipt, root, *parts.glob(".*")):
            remove(leftover)
        outcomes: list[PartOutcome] = []
        shards, keep = make_shards(dataset, plan), ResultSpec(out, (PartOutcome,))
        with runner:
            runner.map("converting", partial(make_part, plan, skip_bad, parts), shards, outcomes.append, keep)
        kept = [index for outcome in outcomes for index in outcome.episodes]
        skipped = [note for outcome in outcomes for note in outcome.skipped]
        if not kept:
            remove(parts)
            raise DatasetError(f"no episode could be converted; {skipped[0]}")
        if runner.show_progress:
            say("writing the tables and their statistics")
        notes = join(root, [parts / outcome.name for outcome in outcomes], dataset, np.array(kept), plan)
        receipt.write_text(signature)
        if work.parent == out or is_fixed_folder(out):
            move_contents(root, out)
        else:
            root.replace(out)
    reused = sum(len(outcome.episodes) for outcome in outcomes if outcome.reused)
    resumed = [f"{reused} episodes were taken over from an earlier run"] if reused else []
    copied = tuple(f"{name} is not read" for name in plan.embedded)
    inherited = [f"in the source, {note}" for note in dataset.notes if not note.startswith(copied)]
    return [*resumed, *inherited, *_treatment_notes(plan, outcomes), *plan.notes, *notes, *skipped]


def _work_folder(out: Path) -> Path:
    """Where an earlier run worked, or else beside `out`, or within an `out` that cannot be replaced."""
    beside, within = out.parent / f".{out.name}.converting", out / f".{out.name}.converting"
    takes_beside = beside.exists() and not out.is_mount()
    return within if within.exists() or (is_fixed_folder(out) and not takes_beside) else beside


def _treatment_notes(plan: ConversionPlan, outcomes: list[PartOutcome]) -> Iterator[str]:
    for treatment, text in _TREATMENTS.items():
        if episodes := [index for outcome in outcomes for index in outcome.treated.get(treatment, ())]:
            yield f"{listed('episode', episodes)}: {text.format(fps=plan.fps)}"


@contextmanager
def _claimed(work: Path, out: Path) -> Iterator[None]:
    """Keeps other runs out of the folder, and afterwards leaves only finished parts in it, if any."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(work / "lock", wait_s=0))
        except TimeoutError:
            raise DatasetError(
                f"another run is writing {out}; wait for it, or choose another folder"
            ) from None
        except OSError as error:
            error.filename = os.fspath(work.parent)
            raise
        try:
            yield
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.filename = os.fspath(out)  # Libraries name no file, or one that is gone by now.
            for leftover in (work / "dataset", *work.glob("parts/.*")):
                shutil.rmtree(leftover, ignore_errors=True)
            if any(work.glob("parts/*")):
                error.add_note(
                    f"the finished parts wait in {work}: run the command again to go on, or delete it"
                )
            else:
                _discard(work)
            raise
        _discard(work)


def _discard(work: Path) -> None:
    shutil.rmtree(work / "parts", ignore_errors=True)  # First, so that the receipt outlasts the long step.
    shutil.rmtree(work, ignore_errors=True)
