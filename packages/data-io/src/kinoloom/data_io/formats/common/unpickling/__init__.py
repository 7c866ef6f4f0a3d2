"""Pickles and `.pth` files, read as data: without torch, without running them, and large arrays on demand."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ....errors import DatasetError
from ....storage.lfs import refuse_lfs_pointer
from ....storage.reading import RESTORE
from .arrays import NUMPY, StoredArray, as_numbers
from .sources import BloscFile, FileBytes
from .tensors import TORCH, load_saved
from .unpickler import PickledObject, Unpickler, UnsafePickle, object_class

__all__ = ["PickledObject", "StoredArray", "as_numbers", "load_pickle", "load_pth"]


def load_pickle(path: Path, *, classes: Collection[str] = (), blosc: bool = False) -> Any:
    """Plain values, numpy arrays and tensors. An instance of one of the `classes` becomes a `PickledObject`.

    Tensors and large arrays are `StoredArray`s. With `blosc`, the file is one Blosc 1 frame.
    """
    with _explaining(path):
        names = NUMPY | TORCH | {name: object_class(name) for name in classes}
        return Unpickler(BloscFile(path) if blosc else FileBytes(path), names).load()


def load_pth(path: Path) -> Any:
    """What `torch.save` wrote, in its zip form or in the stream of before torch 1.6."""
    with _explaining(path):
        return load_saved(FileBytes(path))


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except DatasetError:
        refuse_lfs_pointer(path)
        raise
    except UnsafePickle as error:
        raise DatasetError(
            f"{path} is refused, and nothing in it was run: it {error}; save it again with plain data only"
        ) from None
    except EOFError:
        refuse_lfs_pointer(path)
        raise DatasetError(f"{path} is cut off; {RESTORE}") from None
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        refuse_lfs_pointer(path)
        raise DatasetError(f"{path} is damaged or of another format ({error}); {RESTORE}") from None
