"""Tells a chunk that zarr left out, because it was all fill value, from one that was lost."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ...errors import DatasetError

if TYPE_CHECKING:
    from .array import ZarrArray

_PROBED_BYTES = 64 << 20


def may_be_left_out(array: "ZarrArray", across: tuple[int, ...]) -> bool:
    """Whether the chunks at one place across the rows are all absent, or a stored row there is all fill."""
    height, probed = array.file_shape[0], 0
    part = [slice(n * side, (n + 1) * side) for n, side in zip(across, array.file_shape[1:], strict=True)]
    for band in range(math.ceil(array.shape[0] / height)):
        if array.is_absent((band, *across)):
            continue
        for start in range(band * height, min((band + 1) * height, array.shape[0]), array.chunk[0]):
            rows = np.arange(start, min(start + array.chunk[0], array.shape[0]))
            probed += len(rows) * math.prod(array.shape[1:]) * array.dtype.itemsize or 1
            try:
                values = array.rows_or_fill(rows)[:, *part].reshape(len(rows), -1)
            except DatasetError:
                continue
            if (np.isnan(values) if np.isnan(array.fill) else values == array.fill).all(axis=1).any():
                return True
            if height == 1 or probed > _PROBED_BYTES:  # A chunk of one such row would not be stored.
                return False
    return not probed
