"""The lists of episodes and tasks under `meta/`, held by column so that they open quickly."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage.reading import RESTORE, read_text, well_formed
from .info import Info
from .parquet import parquet_file

NO_TASKS_KEY = b"kinoloom.wordless"
"""A key in the metadata of `tasks.parquet`: its task is empty only because LeRobot needs one."""
UNKNOWN = -1
"""Stands in a column of the listing where an episode has no value, as one whose video was never encoded."""

_TASK_COLUMNS = ("task", "__index_level_0__")


@dataclass(frozen=True)
class EpisodeListing:
    """One row per episode, in the order of `episode_index`."""

    numbers: dict[str, NDArray[Any]]
    """`episode_index` and `length`, and in v3.0 the columns that place an episode in shared files."""
    tasks: pa.ChunkedArray
    faults: list[str]
    """Why episodes that ought to be listed may not be."""

    def tasks_of(self, row: int) -> list[str]:
        tasks = self.tasks[row].as_py()
        return [task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str)]


def read_listing(root: Path, info: Info) -> EpisodeListing:
    files = _episode_tables(root, info) if info.shares_files else []
    lines = root / "meta" / "episodes.jsonl"
    if info.shares_files and not files and not lines.exists():
        raise DatasetError(f"{root / 'meta/episodes'} holds no parquet file; {RESTORE}")
    source = root / "meta" / "episodes" if files else lines
    faults: list[str] = []
    try:
        table = _from_parquet(files, faults) if files else _from_lines(lines)
        if not len(table):
            raise DatasetError(f"{source} lists no episode; {RESTORE}")
        unused = [n for n in table.column_names if "/" in n and table[n].null_count == len(table)]
        table = table.drop_columns(unused)
        for name in ("episode_index", "length"):
            if name not in table.column_names or (_numbers(table, name) == UNKNOWN).all():
                raise DatasetError(f'{source}: "{name}" is missing or negative in every row; {RESTORE}')
        table = _in_order(source, table, faults)
        ranges = [name for name in ("dataset_from_index", "dataset_to_index") if name in table.column_names]
        numbers = {n: _numbers(table, n) for n in table.column_names if n not in ("tasks", *ranges)}
        for name in ranges:  # Reading does not need them, so they may hold anything.
            with suppress(pa.ArrowException):
                column = table[name] if table[name].type == pa.int64() else table[name].cast(pa.float64())
                numbers[name] = column.to_numpy().astype(np.float64)
    except (pa.ArrowException, OverflowError) as error:
        raise DatasetError(
            f"{source} has a value of the wrong type ({error}); correct it, or {RESTORE}"
        ) from None
    numbers["length"] = np.where(numbers["length"] == UNKNOWN, 1, numbers["length"])
    tasks = table["tasks"] if "tasks" in table.column_names else pa.chunked_array([pa.nulls(len(table))])
    return EpisodeListing(numbers, tasks, faults)


def has_no_tasks(root: Path) -> bool:
    if not (path := root / "meta" / "tasks.parquet").exists():
        return False
    with parquet_file(path) as file:
        return NO_TASKS_KEY in (file.schema_arrow.metadata or {})


def read_tasks(root: Path) -> dict[int, str]:
    """The instruction for each `task_index`; empty where the dataset has no such list."""
    if (path := root / "meta" / "tasks.parquet").exists():
        with parquet_file(path) as file:
            table = file.read()
        # pandas stores the text as the table's index, which has no name unless one was given.
        index = (table.schema.pandas_metadata or {}).get("index_columns", ())
        rows, keys = table.to_pylist(), [*filter(lambda name: isinstance(name, str), index), *_TASK_COLUMNS]
    elif (path := root / "meta" / "tasks.jsonl").exists():
        rows, keys = _json_lines(path), list(_TASK_COLUMNS)
    else:
        return {}
    return {
        row["task_index"]: well_formed(row[key])
        for key in reversed(keys)
        for row in rows
        if isinstance(row.get(key), str) and isinstance(row.get("task_index"), int | float)
    }


def _episode_tables(root: Path, info: Info) -> list[Path]:
    """The files that list the episodes. Where a web server lists nothing, LeRobot's usual names are tried."""
    folder = root / "meta" / "episodes"
    places = (divmod(number, info.chunks_size) for number in count())
    usual = (folder / f"chunk-{chunk:03d}" / f"file-{file:03d}.parquet" for chunk, file in places)
    found = sorted(folder.glob("**/[!.]*.parquet")) or list(takewhile(lambda path: path.exists(), usual))
    own = [path for path in found if re.fullmatch(r"chunk-\d+/file-\d+", f"{path.parent.name}/{path.stem}")]
    return own or found  # Others beside them are backups and copies.


def _from_parquet(files: list[Path], faults: list[str]) -> pa.Table:
    """The files as one table. One that is damaged, as a stopped recording leaves it, goes into `faults`."""
    places = ("/chunk_index", "/file_index", "/from_timestamp", "/to_timestamp")
    tables = []
    for path in files:
        try:
            with parquet_file(path) as file:
                names = [
                    name
                    for name in file.schema_arrow.names
                    if name in ("episode_index", "length", "tasks", "dataset_from_index", "dataset_to_index")
                    or (name.startswith(("data/", "videos/")) and name.endswith(places))
                ]
                tables.append(file.read(names, use_threads=False))
        except DatasetError as error:
            faults.append(str(error))
    if not tables:
        raise DatasetError(faults[0])
    return pa.concat_tables(tables, promote_options="permissive")


def _from_lines(path: Path) -> pa.Table:
    rows = _json_lines(path)
    columns = {name: [_whole(row.get(name)) for row in rows] for name in ("episode_index", "length")}
    listed = (row.get("tasks", row.get("task")) for row in rows)
    tasks = [
        [well_formed(task) for task in (each if isinstance(each, list) else [each]) if isinstance(task, str)]
        for each in listed
    ]
    return pa.table({**columns, "tasks": tasks})


def _whole(value: Any) -> int:
    """A count as JSON may write it, or `UNKNOWN`."""
    if type(value) is not int:
        value = (
            int(digits[1]) if (digits := re.fullmatch(r"\s*(\d{1,18})(\.0*)?\s*", str(value))) else UNKNOWN
        )
    return int(value) if 0 <= value < 1 << 62 else UNKNOWN


def _in_order(source: Path, table: pa.Table, faults: list[str]) -> pa.Table:
    """The rows by `episode_index`. Of an episode that was recorded again, the last row holds."""
    ids = _numbers(table, "episode_index")
    if ids[0] != UNKNOWN and (np.diff(ids) > 0).all():
        return table  # `take` imports pyarrow.compute, which takes longer than opening most datasets.
    listed, from_end, counts = np.unique(ids[::-1], return_index=True, return_counts=True)
    if listed[0] == UNKNOWN:
        faults.append(f'{source}: "episode_index" is missing in row {ids.argmin() + 1}; {RESTORE}')
    if (repeated := listed[(counts > 1) & (listed != UNKNOWN)]).size:
        faults.append(f"{source} lists episode {repeated[0]} twice; remove one of the two")
    return table.take((len(ids) - 1 - from_end)[listed != UNKNOWN])


def _json_lines(path: Path) -> list[dict[Any, Any]]:
    rows = []
    # Not `splitlines`, which also breaks at Unicode separators that JSON allows inside a string.
    for number, line in enumerate(read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (json.JSONDecodeError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise DatasetError(f"{path}: line {number} is not a JSON object; correct it, or {RESTORE}")
            rows.append(row)
    return rows


def _numbers(table: pa.Table, name: str) -> NDArray[Any]:
    """A column, with `UNKNOWN` for what is missing or negative."""
    is_time = name.endswith("_timestamp")
    kind = pa.float64() if is_time else pa.int64()
    column = table[name] if table[name].type == kind else table[name].cast(kind)
    values = column.to_numpy()  # Nulls arrive as NaN.
    return np.where(values >= 0, values, UNKNOWN).astype(np.float64 if is_time else np.int64)
