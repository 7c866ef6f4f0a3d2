"""Arrays that lie in their file in one piece, as h5py stores them by default, read without HDF5.

Opening a file and walking to an array costs several times as much as reading a frame, so the place is kept.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage import open_binary
from ...storage.reading import RESTORE


@dataclass(frozen=True)
class ContiguousArray:
    path: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def rows(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        raw = values.reshape(-1).view(np.uint8).data
        edges = [0, *(np.flatnonzero(rows[1:] - rows[:-1] != 1) + 1).tolist(), len(rows)] if raw else []
        try:
            with open_binary(self.path) as file:
                for first, stop in pairwise(edges):
                    file.seek(self.offset + int(rows[first]) * row_bytes)
                    if file.readinto(raw[first * row_bytes : stop * row_bytes]) != (stop - first) * row_bytes:
                        raise DatasetError(f"{self.path} is cut off; {RESTORE}")
        except OSError as error:
            raise DatasetError(f"{self.path} cannot be read ({error.strerror}); {RESTORE}") from None
        return values


def contiguous_array(array: Any, path: str) -> ContiguousArray | None:
    """Where an h5py dataset lies, or None if it is chunked, in another file, or in need of conversion."""
    offset, dtype = array.id.get_offset(), array.dtype
    is_as_in_memory = (
        dtype.kind in "iuf" and dtype.isnative and array.id.get_type() == h5py.h5t.py_create(dtype)
    )
    if offset is None or not is_as_in_memory or array.file.filename != path or array.file.userblock_size:
        return None
    return ContiguousArray(path, offset, dtype, array.shape)
