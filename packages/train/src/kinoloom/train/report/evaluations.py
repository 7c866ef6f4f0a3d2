"""A run's `evaluations.jsonl`: every evaluation that it has had, with what that rests on."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoloom.runtime.files import remove, write_text

from ..checkpoint.metadata import BOOKKEEPING, is_within
from ..checksums import is_sealed, sealed
from ..config import Config

if TYPE_CHECKING:
    from ..recipes.base import Evaluation

Record = dict[str, Any]

_RECORDS, _VERSION = "evaluations.jsonl", 1
_NEWEST, _TABLES = "eval.json", "eval_tables.json"

_OF_TRAINING = (
    *("optim", "train.steps", "train.from", "train.freeze", "train.drop_non_finite"),
    *("eval.every", "eval.videos_every", *BOOKKEEPING),
)
"""The keys and sections that have no bearing on an evaluation of given weights."""


def record_of(
    step: int, evaluation: Evaluation, config: Config, trained_with: Config, skipped: Mapping[str, int]
) -> Record:
    """The record of an evaluation with `config`, of weights that were trained with other settings maybe."""
    settings = {key: value for key, value in config.flat().items() if not is_within(key, _OF_TRAINING)}
    then = trained_with.flat()
    figures = {name: _finite(figure.value) for name, figure in evaluation.figures.items()}
    return {
        "version": _VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "figures": figures,
        "counts": {name: value for name, value in figures.items() if type(value) is int} | evaluation.counts,
        "changed": {key: value for key, value in settings.items() if then.get(key) != value},
        "settings": settings,
        "skipped": dict(skipped),
        "tables": {
            name: [{key: _finite(value) for key, value in row.items()} for row in rows]
            for name, rows in evaluation.tables.items()
        },
    }


def add_record(run: Path, record: Record) -> None:
    """Append a record, and write it to `eval.json` and `eval_tables.json` too, as the newest."""
    unrecorded = [each for each in read_records(run) if "checksum" not in each]
    _append(run / _RECORDS, "".join(json.dumps(sealed(each)) + "\n" for each in (*unrecorded, record)))
    step = {"step": record["step"]}
    if record["tables"]:
        write_text(run / _TABLES, json.dumps(step | record["tables"], indent=1) + "\n")
    else:
        remove(run / _TABLES)
    causes = {"skipped": record["skipped"]} if record["skipped"] else {}
    write_text(run / _NEWEST, json.dumps(step | record["figures"] | causes, indent=2) + "\n")


def read_records(run: Path) -> list[Record]:
    """The undamaged records, oldest first. A run from before there were any has that of its `eval.json`."""
    records = []
    for line in (run / _RECORDS).read_bytes().splitlines() if (run / _RECORDS).exists() else ():
        with suppress(ValueError):
            if is_sealed(record := json.loads(line)) and record["version"] == _VERSION:
                records.append(record)
    if not records:
        with suppress(FileNotFoundError, ValueError, KeyError, AttributeError):
            found = json.loads((run / _NEWEST).read_bytes())
            figures = {name: each for name, each in found.items() if isinstance(each, int | float)}
            records.append({"version": _VERSION, "step": figures.pop("step"), "figures": figures})
            records[0]["skipped"] = found.get("skipped", {})
            tables = json.loads((run / _TABLES).read_bytes())
            records[0]["tables"] = {name: rows for name, rows in tables.items() if name != "step"}
    return records


def changes_of(record: Record) -> str:
    """The settings in which an evaluation differed from the training, in words."""
    if "changed" not in record:
        return "not recorded"
    return ", ".join(f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in record["changed"].items())


def _append(path: Path, lines: str) -> None:
    try:
        with path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            is_cut = file.read() not in (b"", b"\n")  # A kill or a full disk can cut the last line short.
            file.write(b"\n" * is_cut + lines.encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)
        raise


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
