"""The episodes of another dataset that a run may be scored on."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from kinoloom.data_io.identity import joined, marks_of
from kinoloom.data_io.sampling import History, named_parts
from kinoloom.runtime.errors import UsageError

from .members import SplitDataset


def hold_out_unseen(
    named: Mapping[str, SplitDataset], history: History, *, by_files: bool, keep_failed: bool
) -> dict[str, SplitDataset]:
    """Hold out each recording that the weights were not trained on.

    With `by_files`, a dataset that names a validation part, or else a test part, gives that alone.
    """
    each_marks = [marks_of(each.view) for each in named.values()]
    marks = np.concatenate(each_marks)
    keys = joined(marks)
    trained = np.isin(keys, keys[np.isin(marks, history.trained).any(1)]) & (keys != 0)
    ends, split = np.cumsum([len(each) for each in each_marks])[:-1], {}
    for (key, each), unseen in zip(named.items(), np.split(~trained, ends), strict=True):
        for part in named_parts(each.view)[1:2] if by_files else ():
            unseen &= part
        if not keep_failed and each.view.failed is not None:
            unseen &= ~each.view.failed
        held_out = np.flatnonzero(unseen).tolist()
        # An evaluation needs no training episode, but a recipe always has some samples.
        split[key] = replace(each, held_out=held_out, training=held_out or each.training)
    if not any(each.held_out for each in split.values()):
        paths = ", ".join(str(each.view.path) for each in named.values())
        raise UsageError(f"the run was trained on all that {paths} could score it on; give other recordings")
    return split


def name_of(named: Mapping[str, SplitDataset]) -> str:
    """A folder's name for these datasets: the first one's, and a digest of where they all lie."""
    places = {key: str(named[key].view.path) for key in sorted(named)}
    stem = re.sub(r"[^\w-]+", "-", PurePosixPath(next(iter(places.values()))).stem)[:40]
    return f"{stem}-{zlib.crc32(repr(places).encode()):08x}"
