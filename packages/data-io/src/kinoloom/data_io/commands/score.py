import argparse
import csv
import shlex
from pathlib import Path

import numpy as np

from kinoloom.runtime.files import atomic_write
from kinoloom.runtime.terminal import say, show

from ..converting.job import require_outside
from ..editing.scores import VERSION
from ..episode import Dataset
from ..meaning import as_toml
from ..measuring.scoring import Score, score
from . import add_dataset, add_out, dataset_of, require_out
from .workers import add_workers, runner_of, slurm_of

_QUANTILES = {"least": 0, "10%": 0.1, "median": 0.5, "90%": 0.9, "most": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    add_out(parser, "the table", "scores.csv")
    parser.add_argument("--camera", help="the camera to score (default: the first)")
    add_workers(parser)


def run(arguments: argparse.Namespace) -> int:
    slurm, out = slurm_of(arguments), arguments.out
    require_out(arguments, ".csv")
    dataset = dataset_of(arguments)
    for source in (dataset.path, *dataset.source_paths):
        require_outside(out, source)
    with runner_of(arguments, dataset, slurm) as runner:
        scores = score(runner, arguments.camera)
        _write(out, dataset, scores)
    sound = [each for each in scores if not each.fault]
    if faults := [each.fault for each in scores if each.fault]:
        say(f"episodes with no scores, which pass no filter: {len(faults)}, the first as {faults[0]}")
    if not sound:
        return 1
    show(f"{'':<10}" + "".join(f"{label:>9}" for label in _QUANTILES))
    figures = np.array([(each.motion, len(each.cuts), each.brightness) for each in sound], float)
    quantiles = np.quantile(figures, list(_QUANTILES.values()), 0, method="nearest")
    for name, values in zip(("motion", "cuts", "brightness"), quantiles.T, strict=True):
        show(f"{name:<10}" + "".join(f"{round(value, 2):>9g}" for value in values))
    settings = (f"data.scores={out}", f"data.where={as_toml(['motion > 0.5', 'cuts == 0'])}")
    say(
        f"wrote {out}; to filter by it, give train: {' '.join(f'--set {shlex.quote(it)}' for it in settings)}"
    )
    return 0


def _write(out: Path, dataset: Dataset, scores: list[Score]) -> None:
    with (
        atomic_write(out) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        figures = ("motion", "cuts", "brightness", "cut_steps")
        table.writerow(("episode", "name", "steps", *figures, "fault", "checksum"))
        for it in scores:
            cells: tuple[object, ...] = ("",) * len(figures)
            if not it.fault:
                cells = f"{it.motion:.2f}", len(it.cuts), f"{it.brightness:.1f}", " ".join(map(str, it.cuts))
            mark = f"v{VERSION}:{it.checksum}"
            table.writerow(
                (it.episode, _inert(it.name), dataset.lengths[it.episode], *cells, _inert(it.fault), mark)
            )


def _inert(text: str) -> str:
    """Text that no spreadsheet takes for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
