import argparse
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import say, show

from ..editing.lists import is_edit_list
from ..episode import Dataset
from ..errors import DatasetError
from ..meaning import SETTINGS, UnknownLayoutError, as_toml
from ..storage import is_remote
from . import add_dataset, dataset_of, require_out

_ALWAYS = ("channels", "way_up", "depth", "fps", "state", "action", "failed")
_WITH_ACTIONS = ("filler", "observation")
_LISTED = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--out", type=path_only, metavar="FILE", help="start an edit list with the dataset's [[source]] table"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def run(arguments: argparse.Namespace) -> int:
    if out := arguments.out:
        if is_edit_list(arguments.path):
            raise UsageError(f"{arguments.path} is an edit list already; leave out --out")
        require_out(arguments, ".toml")
    try:
        summary = _summarize(dataset := dataset_of(arguments))
    except UnknownLayoutError as error:
        proposal = {"proposed_source": error.table, "notes": error.remarks}
        show(json.dumps(proposal, indent=2) if arguments.json else error.edit_list())
        say("it opens only through an edit list; keep this one as a .toml file, check it, and inspect that")
        table = error.edit_list()
    else:
        show(json.dumps(summary, indent=2) if arguments.json else _as_text(summary))
        table = _table(dataset, arguments.name, out and out.parent)
    if out:
        write_text(out, table + "\n")
        say(f"wrote {out}; check it, and give it in place of the dataset")
    return 0


def _table(dataset: Dataset, name: str | None = None, folder: Path | None = None) -> str:
    """The dataset's `[[source]]` table. Its path is relative to `folder`, where that is given."""
    path = dataset.path
    place = str(path) if folder is None or is_remote(path) else os.path.relpath(path, folder.resolve())
    names = [f"name = {as_toml(name)}"] if name else []
    return "\n".join(["[[source]]", f"path = {as_toml(place)}", *names, *dataset.source_table])


def _is_plain(dataset: Dataset) -> bool:
    """Whether the files leave nothing open that their table would settle."""
    cameras = [("channels", dataset.cameras), ("depth", dataset.depth_cameras)]
    return not (dataset.state_candidates or dataset.action_candidates) and all(
        dataset.fact(key, camera).value for key, names in cameras for camera in names
    )


@contextmanager
def _noting(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except DatasetError as error:
        if str(error) not in notes:
            notes.append(str(error))


def _summarize(dataset: Dataset) -> dict[str, Any]:
    """Totals come from the metadata; sizes, shapes and the task from the first episode's files."""
    notes = list(dataset.notes)
    with _noting(notes):
        dataset.require_known_state()
    with _noting(notes):
        dataset.require_known_action()
    proposes = dataset.source_table and not dataset.source_paths and not _is_plain(dataset)
    sizes, columns, task = {}, {}, None
    depths: list[str] = []
    for episode in dataset[:1]:
        depths = episode.depth_cameras
        with _noting(notes):
            task = episode.task
        for name in episode.columns:
            with _noting(notes):
                values = episode.column(name)
                columns[name] = {"dtype": str(values.dtype), "shape": list(values.shape[1:])}
        for camera in episode.cameras:
            with _noting(notes):
                sizes[camera] = dict(zip(("height", "width"), episode.frame_size(camera), strict=True))
    return {
        "path": str(dataset.path),
        "format": dataset.format,
        "version": dataset.version,
        "catalogue": dataset.entry.name if dataset.entry else None,
        "action_meaning": dataset.entry.action_meaning or None if dataset.entry else None,
        "robot": dataset.robot,
        "episodes": len(dataset),
        "frames": int(dataset.lengths.sum()),
        "fps": dataset.fps,
        "splits": {name: len(indices) for name, indices in dataset.splits.items()},
        "first_task": task,
        "cameras": list(dataset.cameras),
        "camera_sizes": sizes,
        "depth_cameras": depths,
        "columns": columns,
        "action_columns": list(dataset.action_columns),
        "state_columns": list(dataset.state_columns),
        "facts": _facts(dataset),
        "sources": [
            {"path": str(it.path), "episodes": len(it), "facts": _facts(it)} for it in _sources(dataset)
        ],
        "notes": notes,
        "source_table": _table(dataset) if proposes else None,
    }


def _sources(dataset: Dataset) -> list[Dataset]:
    return [source for source, _ in dataset.origins()] if dataset.source_paths else []


def _facts(dataset: Dataset) -> list[dict[str, Any]]:
    """Each fact that bears on the dataset, under its key in a `[[source]]` table."""
    facts = []
    for key, setting in SETTINGS.items():
        cameras = dataset.depth_cameras if key == "depth" else dataset.cameras if setting.per_camera else [""]
        for camera in cameras:
            fact = dataset.fact(key, camera)
            is_usual = key in _ALWAYS or (key in _WITH_ACTIONS and dataset.action_columns)
            if is_usual or fact.origin != "unknown":
                facts.append(
                    {"key": key, "camera": camera or None, "value": fact.value, "origin": fact.origin}
                )
    return facts


def _fact_rows(facts: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """A row for each fact, in which the cameras that agree are named together."""
    rows: dict[tuple[str, str], list[str]] = {}
    for fact in facts:
        key, value, origin = fact["key"], fact["value"], fact["origin"]
        shown = f"{len(value)} episodes" if key == "failed" and len(value or ()) > _LISTED else as_toml(value)
        if origin != "unknown":
            text = f"{key} = {shown}, from the {origin}"
        else:
            text = f"{key} is unknown" + (f", and taken as {shown}" if value else "")
        rows.setdefault((key, text), []).append(fact["camera"])
    counts = Counter(key for key, _ in rows)
    return [
        ("fact", f"{text}: {', '.join(of)}" if counts[key] > 1 else text) for (key, text), of in rows.items()
    ]


def _as_text(summary: dict[str, Any]) -> str:
    rows = [("format", f"{summary['format']} {summary['version'] or ''}")]
    for key in ("catalogue", "robot", "episodes", "frames", "fps", "first_task"):
        if summary[key] not in (None, ""):
            rows.append((key.replace("_", " "), summary[key]))
    if summary["splits"]:
        rows.append(("splits", ", ".join(f"{name} {count}" for name, count in summary["splits"].items())))
    for camera in summary["cameras"]:
        size = summary["camera_sizes"].get(camera)
        rows.append(("camera", f"{camera}  {size['width']}x{size['height']}" if size else camera))
    rows += [("depth", camera) for camera in summary["depth_cameras"]]
    for name, column in summary["columns"].items():
        rows.append(("column", f"{name}  {column['dtype']}{column['shape'] or ''}"))
    for role in ("action", "state"):
        if names := summary[f"{role}_columns"]:
            rows.append((role, " + ".join(names)))
    if summary["action_meaning"]:
        rows.append(("meaning", summary["action_meaning"]))
    for source in summary["sources"]:
        rows += [("source", f"{source['path']}  {source['episodes']} episodes"), *_fact_rows(source["facts"])]
    rows += [] if summary["sources"] else _fact_rows(summary["facts"])
    rows += [("note", note) for note in summary["notes"]]
    lines = [summary["path"], *(f"  {label:<11}{value}" for label, value in rows)]
    if table := summary["source_table"]:
        lines += ["", "# Save this as an edit list, as --out FILE.toml does, and correct it.", table]
    return "\n".join(lines)
