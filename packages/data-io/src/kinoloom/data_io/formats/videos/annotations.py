"""The columns of a dataset's tables that its listing does not hold. They are read only for a filter."""

import ast
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ...meaning import unstated
from ...storage import as_path
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.indexes import Arrays, cached_index
from .listing import PackedStrings, VideoListing
from .table_row import key
from .tables import read_rows


def read_annotations(
    source: Path, listing: VideoListing, wanted: Collection[str]
) -> dict[str, list[str] | None]:
    """As `Dataset.annotations`."""
    tables = [json.loads(each) for each in listing.tables]

    def build() -> Arrays:
        names, columns, number = dict[str, str](), {each: list[str]() for each in wanted}, 0
        for path, aliases in tables:
            for row in read_rows(as_path(path), aliases):
                for name, cell in row.cells():
                    if name not in names:
                        names[name] = key(name)
                    if (column := columns.get(names[name])) is not None and len(column) <= number:
                        column += [""] * (number - len(column)) + ["" if cell is None else str(cell).strip()]
                number += 1
        arrays: Arrays = {}
        padded = {f"_{each}": column + [""] * (number + 1 - len(column)) for each, column in columns.items()}
        for name, texts in ({"names": list(names)} | padded).items():
            arrays |= PackedStrings.of(texts).arrays(name)
        return arrays

    if not tables:
        return {}
    fingerprints = [*listing.tables, *(fingerprint_or_absent(path) for path, _ in tables)]
    place = source / "-".join(["columns", *sorted(wanted)])
    arrays = cached_index("annotations-1", place, fingerprints, build)

    def cells_of(name: str) -> list[str]:
        texts = list(PackedStrings.within(arrays, f"_{key(name)}"))  # The last is for episodes of no row.
        own, further = (
            [_item(texts[row], item) for row, item in rows[["row", "item"]].tolist()]
            for rows in (listing.rows, listing.further)
        )
        for episode, cell in zip(listing.owners.tolist(), further, strict=True):
            if cell != own[episode]:
                cause = (
                    f"the rows that word episode {episode} differ in {name}, so a filter must take them apart"
                )
                raise unstated(source, cause, "wordings", "apart")
        return own

    names = PackedStrings.within(arrays, "names")
    return {name: cells_of(name) if key(name) in wanted else None for name in names}


def _item(cell: str, item: int) -> str:
    """One clip's entry in a cell that lists all clips of a video, or else the cell."""
    if item >= 0 and cell.startswith("["):
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError, IndexError):
            return str(ast.literal_eval(cell)[item])
    return cell
