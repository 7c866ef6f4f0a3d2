"""A dataset seen otherwise than its files have it, with nothing copied and no file changed.

`view` is the dataset, and `columns` reads the names of columns that end in a slice.
"""

from .columns import split_slice
from .view import EditedDataset

__all__ = ["EditedDataset", "split_slice"]
