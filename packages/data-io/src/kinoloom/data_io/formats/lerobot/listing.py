"""The lists of episodes, tasks and recordings under `meta/`, held by column so that they open quickly."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage.reading import RESTORE, read_json, read_text
from .info import Info
from .tables import parquet_file

NO_TASKS_KEY = b"kinoloom.wordless"
"""A key in the metadata of `tasks.parquet`: its task is empty only because LeRobot needs one."""
RECORDINGS_FILE = "meta/recordings.json"
"""Says which episodes were cut from one recording. LeRobot has no place for that, and ignores this file."""
RECORDINGS_VERSION = 1


@dataclass(frozen=True)
class EpisodeListing:
    """One row per episode, in the order of `episode_index`."""

    numbers: dict[str, NDArray[Any]]
    """`episode_index` and `length`, and in v3.0 the columns that place an episode in shared files."""
    tasks: pa.ChunkedArray

    def tasks_of(self, row: int) -> list[str]:
        tasks = self.tasks[row].as_py()
        return [task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str)]


def read_listing(root: Path, info: Info) -> EpisodeListing:
    files = _episode_tables(root, info) if info.shares_files else []
    lines = root / "meta" / "episodes.jsonl"
    if info.shares_files and not files and not lines.exists():
        raise DatasetError(f"{root / 'meta/episodes'} holds no parquet file; {RESTORE}")
    source = root / "meta" / "episodes" if files else lines
    try:
        table = _from_parquet(files) if files else _from_lines(lines)
        if not len(table):
            raise DatasetError(f"{source} lists no episode; {RESTORE}")
        unused = [n for n in table.column_names if "/" in n and table[n].null_count == len(table)]
        table = table.drop_columns(unused)
        for name in ("episode_index", "length"):
            if name not in table.column_names:
                raise DatasetError(f'{source} has no column "{name}"; {RESTORE}')
        # `take` and `cast` import pyarrow.compute, which takes longer than opening most datasets.
        if (np.diff(listed := _numbers(source, table, "episode_index")) < 0).any():
            table = table.take(np.argsort(listed, kind="stable"))
        ranges = [name for name in ("dataset_from_index", "dataset_to_index") if name in table.column_names]
        numbers = {n: _numbers(source, table, n) for n in table.column_names if n not in ("tasks", *ranges)}
        for name in ranges:  # Reading does not need them, so they may hold anything.
            with suppress(pa.ArrowException):
                column = table[name] if table[name].type == pa.int64() else table[name].cast(pa.float64())
                numbers[name] = column.to_numpy().astype(np.float64)
    except (pa.ArrowException, OverflowError) as error:
        raise DatasetError(
            f"{source} has a value of the wrong type ({error}); correct it, or {RESTORE}"
        ) from None
    ids = numbers["episode_index"]
    if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
        raise DatasetError(f"{source} lists episode {repeated[0]} twice; remove one of the two")
    has_tasks = "tasks" in table.column_names
    return EpisodeListing(numbers, table["tasks"] if has_tasks else pa.chunked_array([pa.nulls(len(ids))]))


def has_no_tasks(root: Path) -> bool:
    if not (path := root / "meta" / "tasks.parquet").exists():
        return False
    with parquet_file(path) as file:
        return NO_TASKS_KEY in (file.schema_arrow.metadata or {})


def read_tasks(root: Path) -> dict[int, str]:
    """The instruction for each `task_index`; empty where the dataset has no such list."""
    if (path := root / "meta" / "tasks.parquet").exists():
        with parquet_file(path) as file:
            rows = file.read().to_pylist()
    elif (path := root / "meta" / "tasks.jsonl").exists():
        rows = _json_lines(path)
    else:
        return {}
    # pandas stores the text as the table's index, which has no name unless one was given.
    texts = {row.get("task_index"): row.get("task", row.get("__index_level_0__")) for row in rows}
    return {index: text for index, text in texts.items() if isinstance(text, str)}


def read_recordings(root: Path, episode_ids: NDArray[np.int64]) -> NDArray[np.int64] | None:
    """The recording of each episode, where they are stored. One that was added later has its own."""
    if not (path := root / RECORDINGS_FILE).exists():
        return None
    match read_json(path):
        case {"version": version, "recordings": list(numbers)} if version == RECORDINGS_VERSION and all(
            type(number) is int and 0 <= number < len(numbers) for number in numbers
        ):
            recordings, listed = episode_ids.copy(), episode_ids < len(numbers)
            recordings[listed] = np.array(numbers, np.int64)[episode_ids[listed]]
            return recordings
    raise DatasetError(
        f"{path} is no list of recordings in version {RECORDINGS_VERSION}; convert again, or remove it"
    )


def _episode_tables(root: Path, info: Info) -> list[Path]:
    """The files that list the episodes. Where a web server lists nothing, LeRobot's usual names are tried."""
    folder = root / "meta" / "episodes"
    places = (divmod(number, info.chunks_size) for number in count())
    usual = (folder / f"chunk-{chunk:03d}" / f"file-{file:03d}.parquet" for chunk, file in places)
    return sorted(folder.glob("**/[!.]*.parquet")) or list(takewhile(lambda path: path.exists(), usual))


def _from_parquet(files: list[Path]) -> pa.Table:
    places = ("/chunk_index", "/file_index", "/from_timestamp", "/to_timestamp")
    tables = []
    for path in files:
        with parquet_file(path) as file:
            names = [
                name
                for name in file.schema_arrow.names
                if name in ("episode_index", "length", "tasks", "dataset_from_index", "dataset_to_index")
                or (name.startswith(("data/", "videos/")) and name.endswith(places))
            ]
            tables.append(file.read(names, use_threads=False))
    return pa.concat_tables(tables, promote_options="permissive")


def _from_lines(path: Path) -> pa.Table:
    rows = _json_lines(path)
    columns = {name: [row.get(name) for row in rows] for name in ("episode_index", "length")}
    tasks = [row.get("tasks", row.get("task")) for row in rows]
    return pa.table({**columns, "tasks": [[t] if isinstance(t, str) else t for t in tasks]})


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


def _numbers(source: Path, table: pa.Table, name: str) -> NDArray[Any]:
    kind = pa.float64() if name.endswith("_timestamp") else pa.int64()
    column = table[name] if table[name].type == kind else table[name].cast(kind)
    values: NDArray[Any] = column.to_numpy()
    if (bad := np.flatnonzero(~(values >= 0))).size:  # Nulls arrive as NaN.
        raise DatasetError(f'{source}: "{name}" is missing or negative in row {bad[0] + 1}; {RESTORE}')
    return values
