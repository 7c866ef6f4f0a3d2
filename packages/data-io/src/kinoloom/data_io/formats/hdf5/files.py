"""Objects and rows of an HDF5 file, through links that may not leave the dataset."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...errors import DatasetError
from ...storage import as_path, is_remote, open_binary, open_for_library
from ...storage.lfs import refuse_lfs_pointer
from ...storage.reading import RESTORE, inside
from ..common.chunks import blosc_rows, read_rows
from .heaps import require_sound_heaps

DAMAGE = (OSError, KeyError, RuntimeError, TypeError, ValueError)
"""What HDF5 raises for a damaged file. `DatasetError` is among them."""

_BLOSC = 32001
_MAX_LINKS = 16
_CHUNK_CACHE_BYTES = 64 << 20
"""h5py's own chunks span several frames, and all that hold a part of one frame must fit."""


@dataclass
class OpenFiles:
    """The files that one read has open. None outlives it, so threads and forks share nothing."""

    root: Path
    allow_outside: bool
    _stack: ExitStack
    _links: int = 0
    linked: bool = False
    """Whether a link has led to another file."""
    _paths: dict[object, str | Path] = field(default_factory=dict)
    """Each file's path by its number in HDF5, since h5py keeps only the ASCII of a file object's name."""

    def open(self, path: str | Path) -> Any:
        source = self._stack.enter_context(open_for_library(path))
        file = self._stack.enter_context(h5py.File(source, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES))
        self._paths[file.id.fileno] = path
        return file

    def get(self, node: Any, path: str) -> Any:
        """What `node.get(path)` gives, but each link on the way is judged before HDF5 can follow it."""
        node = node.file if path.startswith("/") else node
        for name in (part for part in path.split("/") if part not in ("", ".")):
            if not isinstance(node, h5py.Group) or not node.id.links.exists(name.encode()):
                return None
            if node.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD:
                node = self._vetted(node, name)
                continue
            link = node.get(name, getlink=True)
            with self._following(node):
                is_soft = isinstance(link, h5py.SoftLink)
                node = self.get(node if is_soft else self.open(self._beside(node, link.filename)), link.path)
        return node

    def arrays(self, group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Every dataset under a group, and none for anything else."""
        if not isinstance(group, h5py.Group):
            return
        if prefix.count("/") > _MAX_LINKS:
            raise ValueError("its groups hold each other")
        for name in group:
            node = self.get(group, name)
            if isinstance(node, h5py.Group):
                yield from self.arrays(node, f"{prefix}{name}/")
            elif isinstance(node, h5py.Dataset):
                yield prefix + name, node

    def _vetted(self, group: Any, name: str) -> Any:
        node = group[name]
        if not isinstance(node, h5py.Dataset) or not (node.external or node.is_virtual):
            return node
        if is_remote(self.root):  # HDF5 would look for the parts on this machine.
            raise ValueError(f"{node.name} is virtual or external, which only a local file may be")
        for file, _, _ in node.external or ():
            self._beside(group, file)
        parts = node.virtual_sources() if node.is_virtual else ()
        for part in parts:
            with self._following(group):
                file = group.file if part.file_name == "." else self.open(self._beside(group, part.file_name))
                if self.get(file, part.dset_name) is None:  # HDF5 would fill it in without a word.
                    raise ValueError(f"{part.file_name} lacks {part.dset_name}")
        # By default, external storage is looked for in the working directory.
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        folder = os.fsencode(Path(group.file.filename).parent)
        access.set_efile_prefix(folder)
        access.set_virtual_prefix(folder)
        node.id.close()
        return h5py.Dataset(h5py.h5d.open(group.id, name.encode(), access), readonly=True)

    def _beside(self, node: Any, name: str) -> Path:
        holder = as_path(self._paths[node.id.fileno])
        relative = Path(os.path.relpath(str(holder.parent), str(self.root))) / name
        path = self.root / inside(str(relative), holder, allow_outside=self.allow_outside)
        if not path.is_file():
            raise ValueError(f"it needs {path}, which is missing")
        self.linked = True
        return path

    @contextmanager
    def _following(self, node: Any) -> Iterator[None]:
        if self._links >= _MAX_LINKS:
            raise ValueError(f"the links of {node.name} go round in a circle")
        self._links += 1
        try:
            yield
        finally:
            self._links -= 1


@contextmanager
def opened(path: str, what: str, root: Path, *, allow_outside: bool) -> Iterator[tuple[OpenFiles, Any]]:
    """Open a file for one read. Whatever HDF5 raises becomes a `DatasetError` about `what`."""
    try:
        with ExitStack() as stack:
            open_files = OpenFiles(root, allow_outside, stack)
            yield open_files, open_files.open(path)
    except DatasetError:
        raise
    except FileNotFoundError:
        raise DatasetError(f"{path} is missing; {RESTORE}") from None
    except BlockingIOError:
        raise DatasetError(f"{path} is locked; close the program that is writing it") from None
    except DAMAGE as error:
        refuse_lfs_pointer(path)
        raise DatasetError(explained(error, what)) from None


def explained(error: Exception, what: str) -> str:
    return str(error) if isinstance(error, DatasetError) else f"{what} cannot be read ({error}); {RESTORE}"


def rows_of(array: Any, rows: NDArray[np.int64]) -> NDArray[Any]:
    """Rows in any order, in the machine's byte order."""
    layout = array.id.get_create_plist()
    filters = [layout.get_filter(number)[0] for number in range(layout.get_nfilters())]
    if filters == [_BLOSC] and array.dtype.kind != "O":
        return read_rows(array.shape, array.chunks, array.dtype, rows, lambda *at: _blosc_chunk(array, *at))
    if unknown := [code for code in filters if not h5py.h5z.filter_avail(code)]:
        try:
            import hdf5plugin  # noqa: F401 - importing it registers the filters
        except ImportError:
            raise DatasetError(
                f"{array.file.filename}: {array.name} needs the HDF5 filter {unknown[0]}; install hdf5plugin"
            ) from None
    if array.dtype.kind == "O":
        require_sound_heaps(array, rows, filters)
    wanted, order = np.unique(rows, return_inverse=True)
    # h5py is far quicker with a few slices than with a list of rows.
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
    parts = [array[run[0] : run[-1] + 1] if run.size else array[:0] for run in runs]
    values: NDArray[Any] = parts[0] if len(parts) == 1 else np.concatenate(parts)
    values = values if np.array_equal(wanted, rows) else values[order]
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def unwritten_row(array: Any, rows: NDArray[np.int64], values: NDArray[Any]) -> int | None:
    """One of these rows whose chunk was never written, though others were. HDF5 reads it as filler."""
    if not values.size or values.dtype.kind not in "iuf" or not array.chunks:
        return None
    flat, fill = values.reshape(len(values), -1), array.fillvalue
    suspects = np.flatnonzero(flat[:, -1] == fill)
    blank = rows[suspects[(flat[suspects] == fill).all(axis=1)]]
    if blank.size and array.id.get_num_chunks():
        for row in np.unique(blank - blank % array.chunks[0]).tolist():
            if array.id.get_chunk_info_by_coord((row, *[0] * (array.ndim - 1))).byte_offset is None:
                return int(row)
    return None


def _blosc_chunk(array: Any, place: tuple[int, ...], rows: NDArray[np.int64]) -> NDArray[Any]:
    corner = tuple(n * side for n, side in zip(place, array.chunks, strict=True))
    if array.id.get_chunk_info_by_coord(corner).byte_offset is None:
        return np.full((len(rows), *array.chunks[1:]), array.fillvalue, array.dtype)
    skipped, data = array.id.read_direct_chunk(corner)
    if skipped:  # The filter steps aside where it would not make a chunk smaller.
        return np.frombuffer(data, array.dtype).reshape(array.chunks)[rows]
    return blosc_rows(fastdecode.BloscReader(data), array.chunks, array.dtype, rows)


@dataclass(frozen=True)
class ContiguousArray:
    """An array that lies in its file in one piece, as h5py stores it by default, read without HDF5.

    Opening a file and walking to an array costs several times as much as reading a frame.
    """

    path: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def rows(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        raw = values.reshape(-1).view(np.uint8).data
        breaks = (np.flatnonzero(rows[1:] - rows[:-1] != 1) + 1).tolist() if len(rows) > 1 else []
        edges = [0, *breaks, len(rows)] if raw else []
        try:
            with open_binary(self.path) as file:
                for first, stop in pairwise(edges):
                    file.seek(self.offset + int(rows[first]) * row_bytes)
                    if file.readinto(raw[first * row_bytes : stop * row_bytes]) != (stop - first) * row_bytes:
                        raise DatasetError(f"{self.path} is cut off; {RESTORE}")
        except OSError as error:
            raise DatasetError(f"{self.path} cannot be read ({error.strerror or error}); {RESTORE}") from None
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
