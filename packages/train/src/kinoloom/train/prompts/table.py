"""Reads a table of prompts."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from kinoloom.data_io.tables import TableRow, caption, columns_in, object_rows, read_rows, text
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.text import open_text

MOST_ROWS = 100_000
_LONGEST_PROMPT = 20_000

FILES = ("image", "goal", "actions")
"""The columns that name a file."""
_COLUMNS = {
    "prompt": ("prompt", "prompts", "instruction", "caption"),
    "image": ("image", "image_path", "image_file", "first_frame"),
    "goal": ("goal", "goal_image", "goal_path", "last_frame"),
    "actions": ("actions", "actions_path"),
    "robot": ("robot",),
    "seed": ("seed",),
}

Prompts = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]
"""A table's file, or its rows: each a prompt alone, or its cells by column."""


@dataclass(frozen=True)
class Row:
    where: str
    """The file and the line, for messages."""
    prompt: str
    seed: int
    robot: str | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    """By the names of `FILES`."""


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    unused: list[str]
    """The columns that have no effect."""

    def given(self, parts: Collection[str] | None) -> "Table":
        """Each row with the files that the model takes, which are its `parts`. With None it keeps all."""
        rows, unused = [], dict.fromkeys(self.unused)
        for row in self.rows:
            files = {name: path for name, path in row.files.items() if parts is None or name in parts}
            unused |= dict.fromkeys(sorted(row.files.keys() - files.keys()))
            for name in files if parts is None else parts:
                if name not in files:
                    raise UsageError(f"{row.where}: this run needs its {name}; name a file in that column")
                if not os.path.isfile(files[name]):  # noqa: PTH113 - Path's raises for a name that is too long
                    raise UsageError(
                        f"{row.where}: its {name}, {files[name]!s:.300}, is no file; "
                        "give its path from the table's folder"
                    )
            rows.append(replace(row, files=files))
        return Table(rows, list(unused))


def read_table(prompts: Prompts, seed: int) -> Table:
    """A row with no seed of its own gets `seed`, plus one for each equal row before it."""
    if isinstance(prompts, str | os.PathLike):
        name = Path(prompts).expanduser()
        if name.exists() and not name.is_file():
            raise UsageError(f"{name} is no regular file; give a table of prompts, such as a CSV file")
        folder, cells = name.parent, _rows_of(name)
    elif hasattr(prompts, "keys"):  # A dict or a data frame would give the names of its columns as prompts.
        raise UsageError("prompts is a mapping; give a list of rows, or the path of a table")
    else:
        records = (each if isinstance(each, Mapping) else {"prompt": each} for each in prompts)
        numbered = (("item", n, {str(k): v for k, v in it.items()}) for n, it in enumerate(records, 1))
        folder, cells = Path(), object_rows(name := Path("prompts"), numbered, _COLUMNS)
    rows, unused, repeats = [], dict[str, None](), Counter[object]()
    for each in islice(cells, MOST_ROWS + 1):
        if "prompt" not in each.columns:
            raise UsageError(f"{each} has no column named prompt; name the column of the instructions so")
        prompt = each.get("prompt", _prompt) or ""
        named = {column: each.get(column, caption) for column in FILES}
        files = {
            column: folder / os.path.expanduser(path.replace("\\", "/"))  # noqa: PTH111 - Path's may raise
            for column, path in named.items()
            if path
        }
        if (own := each.get("seed", _seed)) is None:
            own = seed + repeats[equal := (prompt, *files.items())]
            repeats[equal] += 1
        rows.append(Row(str(each), prompt, own, each.get("robot", caption), files))
        unused |= {column: None for column, cell in each.unread() if column and cell not in (None, "")}
    if not rows:
        raise UsageError(f"{name} holds no prompt; add a row for each video")
    if len(rows) > MOST_ROWS:
        raise UsageError(f"{name} has more than {MOST_ROWS:,} rows; split it into several tables")
    return Table(rows, list(unused))


def _rows_of(path: Path) -> Iterator[TableRow]:
    """A .txt file with no header has a prompt on each line."""
    if path.suffix.lower() != ".txt" or columns_in(path, {"prompt": ("prompt", "prompts")}):
        yield from read_rows(path, _COLUMNS)
        return
    with open_text(path) as file:
        lines = ((number, line.strip().strip("\x1a\ufeff")) for number, line in enumerate(file, 1))
        records = (("line", n, {"prompt": line}) for n, line in lines if line and not line.startswith("# "))
        yield from object_rows(path, records, _COLUMNS)


def _prompt(cell: object) -> str:
    if len(text(cell)) > _LONGEST_PROMPT:
        raise ValueError(f"is longer than {_LONGEST_PROMPT:,} characters")
    return caption(cell)


def _seed(cell: object) -> int | None:
    """pandas writes the whole numbers of a column with gaps as 7.0. But 7.000 may be seven thousand."""
    if not (word := caption(cell)):
        return None
    if not (digits := re.fullmatch(r"\+?([0-9]{1,20})(?:[.,]00?)?", word)):
        raise ValueError("is not a whole number of 0 or more, in plain digits")
    return int(digits[1])
