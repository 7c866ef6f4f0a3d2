"""The file of `episodes stats --out`."""

import argparse
from dataclasses import replace

from kinoloom.norm_stats import dumps
from kinoloom.runtime.files import write_text

from ...episode import Dataset
from ...stats.passes import ColumnStats
from .grippers import MASKED_LAYOUTS, gripper_dimensions
from .naming import Keys, entries_of, hints, with_proprio
from .options import MOST_DIMENSIONS, expand
from .report import as_ranges


def write_statistics(
    arguments: argparse.Namespace, dataset: Dataset, keys: Keys, measured: dict[str, ColumnStats]
) -> list[str]:
    """Write the file, and return notes on it."""
    layout, notes = arguments.layout, list(hints(dataset, keys, arguments.layout))
    given = None if arguments.grippers is None else expand(arguments.grippers, MOST_DIMENSIONS)
    stats = {}
    for key, entry in entries_of(keys, measured, layout).items():
        stats[key] = entry.stats
        if layout in MASKED_LAYOUTS and key.rpartition("/")[2] == "action":
            grippers = gripper_dimensions(dataset, keys[key], measured, entry, given)
            stats[key] = replace(entry.stats, mask=~grippers)
            if given is None:
                notes.append(
                    f"the mask leaves these dimensions of the action as they are, as a gripper's: "
                    f"{as_ranges(grippers) or 'none'}; --grippers lists others"
                )
    if layout == "openvla" and not dataset.state_columns:
        stats = with_proprio(stats)
    write_text(arguments.out, dumps(stats, layout or "openpi"))
    return notes
