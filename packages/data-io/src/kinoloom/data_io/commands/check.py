import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from kinoloom.runtime.terminal import show

from ..catalogue import lookup
from ..checking.findings import Finding, Findings, by_cause, listed
from ..checking.whole import check
from ..episode import Dataset
from ..errors import DatasetError
from ..opening import looks_like_dataset
from . import add_dataset, dataset_of
from .workers import add_workers, runner_of, slurm_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    add_workers(parser)
    parser.add_argument(
        "--quick", action="store_true", help="decode only each episode's first and last frame"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    if arguments.name:
        lookup(arguments.name)  # A mistyped name is no fault of the dataset's.
    slurm = slurm_of(arguments)
    dataset: Dataset | None
    try:
        dataset = dataset_of(arguments)
    except DatasetError as error:
        if not looks_like_dataset(arguments.path):
            raise
        dataset, findings = None, Findings([Finding(None, "metadata", str(error))])
    else:
        with runner_of(arguments, dataset, slurm) as runner:
            findings = check(runner, arguments.quick)
    summary = {
        "path": str(arguments.path if dataset is None else dataset.path),
        "ok": not findings.faults,
        "episodes": None if dataset is None else len(dataset),
        "bad_episodes": sorted({fault.episode for fault in findings.faults if fault.episode is not None}),
    }
    if arguments.json:
        show(json.dumps(summary | asdict(findings), indent=2))
    else:
        for line in _lines(dataset, findings):
            show(line)
        show(_verdict(summary, len(findings.faults)))
    return 1 if findings.faults else 0


def _lines(dataset: Dataset | None, findings: Findings) -> Iterator[str]:
    """A line for each cause. Faults come last, nearest the prompt."""
    for label, some in (("note ", findings.notes), ("fault", findings.faults)):
        for message, episodes in by_cause(some):
            where = listed("episode", episodes, whole=label == "fault") if episodes else "dataset"
            if dataset is not None and len(episodes) == 1:
                with suppress(DatasetError):
                    if name := dataset[episodes[0]].name:
                        where += f" ({name})"
            yield f"{label}  {where}: {message}"


def _verdict(summary: dict[str, Any], faults: int) -> str:
    path, episodes, bad = summary["path"], summary["episodes"], len(summary["bad_episodes"])
    if episodes is None:
        return f"{path} cannot be opened, so its episodes were not checked"
    if not faults:
        return f"{path}: no faults in {episodes} episode{'s' if episodes != 1 else ''}"
    where = f"{bad} of {episodes} episodes" if bad else "the metadata"
    return f"{path}: {faults} fault{'s' if faults > 1 else ''}, in {where}"
