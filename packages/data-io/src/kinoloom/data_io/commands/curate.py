import argparse
import os
import re
import shlex
from pathlib import Path

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import say, show

from ..curating import propose
from ..curating.writing import edit_list_text
from ..episode import Dataset
from ..storage import is_remote
from . import add_dataset, add_out, dataset_of, require_out
from .workers import add_workers, runner_of, slurm_of

_SHOWN_PROPOSALS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    add_out(parser, "the edit list", "curated.toml")
    add_workers(parser)


def run(arguments: argparse.Namespace) -> int:
    slurm, out = slurm_of(arguments), arguments.out
    require_out(arguments, ".toml")
    dataset = dataset_of(arguments)
    _require_no_source(out, dataset)
    source = {"path": _path_from(out, dataset.path)} | ({"name": arguments.name} if arguments.name else {})
    with runner_of(arguments, dataset, slurm) as runner:
        curation = propose(runner)
        write_text(out, edit_list_text(dataset, curation, source))
    proposals = curation.proposals
    for it in proposals[:_SHOWN_PROPOSALS]:
        show(f"{'drop' if it.keep is None else 'trim'}  episode {it.episode}: {it.reason}")
    if more := proposals[_SHOWN_PROPOSALS:]:
        show(f"and {len(more):,} more, which {out} lists")
    for camera, reason in curation.dead_cameras.items():
        show(f"drop  camera {camera}: {reason}")
    for note in curation.notes:
        show(f"note  {note}")
    dropped, steps = sum(it.keep is None for it in proposals), int(dataset.lengths.sum())
    lost = sum(int(dataset.lengths[it.episode]) - len(it.keep or ()) for it in proposals)
    show(
        f"keeps {len(dataset) - dropped:,} of {len(dataset):,} episodes, {len(proposals) - dropped:,} of "
        f"them trimmed, and {steps - lost:,} of {steps:,} steps"
    )
    flag = " --allow-outside" * arguments.allow_outside
    say(f"wrote {out}; read it, and use it as a dataset: train init {shlex.quote(str(out))}{flag}")
    return 0


def _require_no_source(out: Path, dataset: Dataset) -> None:
    if not is_remote(dataset.path) and out.resolve() == dataset.path.resolve():
        raise UsageError(f"--out {out} is a list that the new one would build on; choose another name")
    for origin, _ in dataset.origins():
        _require_no_source(out, origin)


def _path_from(out: Path, path: Path) -> str:
    """Relative where the two lie near each other, so that they can move together."""
    if is_remote(path):
        return str(path)
    relative = os.path.relpath(path, out.parent.resolve())
    text = str(path) if relative.startswith("../../") else re.sub("^~", "./~", relative)
    if re.search(r"[\ud800-\udfff\\\x7f]", text):
        raise UsageError(f"an edit list cannot hold the path {text}; rename it")
    return text
