import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kinoloom.runtime.terminal import show

from ..episode import Dataset
from ..errors import DatasetError
from . import add_dataset, dataset_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    summary = _summarize(dataset_of(arguments))
    show(json.dumps(summary, indent=2) if arguments.json else _as_text(summary))
    return 0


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
        "notes": notes,
    }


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
    rows += [("note", note) for note in summary["notes"]]
    return "\n".join([summary["path"], *(f"  {label:<11}{value}" for label, value in rows)])
