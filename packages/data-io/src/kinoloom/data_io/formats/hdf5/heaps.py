"""Looks for damage in the heaps that hold rows of variable length, before the HDF5 library does.

The library walks from one object of a heap to the next by its size, and so never gets past zeros.
"""

import os
import struct
import zlib
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

_POINTER = np.dtype([("length", "<u4"), ("heap", "<u8"), ("object", "<u4")])
_HEAP = struct.Struct("<4s4xQ")
_OBJECT = struct.Struct("<H6xQ")
_MOST_BYTES = 64 << 20


def require_sound_heaps(array: Any, rows: NDArray[np.int64], filters: list[int]) -> None:
    """Raise `ValueError` if reading these rows of a local file's array would never end."""
    file = h5py.h5i.get_file_id(array.id)
    if array.ndim != 1 or file.get_access_plist().get_driver() != h5py.h5fd.SEC2:
        return
    descriptor = file.get_vfd_handle()
    for address in {_heap_of(array, row, filters, descriptor) for row in set(rows.tolist())}:
        if 0 < address < 2**62 and _stalls(descriptor, address):
            raise ValueError(f"the heap at byte {address} is overwritten with zeros")


def _heap_of(array: Any, row: int, filters: list[int], descriptor: int) -> int:
    """The address of the heap that holds a row, or 0 if only the library can tell."""
    size, stored = _POINTER.itemsize, b""
    if (offset := array.id.get_offset()) is not None:
        stored = os.pread(descriptor, size, offset + row * size)
    elif array.chunks and filters in ([], [h5py.h5z.FILTER_DEFLATE]):
        place = row % array.chunks[0]
        if array.id.get_chunk_info_by_coord((row - place,)).byte_offset is not None:
            skipped, chunk = array.id.read_direct_chunk((row - place,))
            try:
                chunk = (
                    zlib.decompressobj().decompress(chunk, _MOST_BYTES) if filters and not skipped else chunk
                )
            except zlib.error:
                return 0
            stored = chunk[place * size : (place + 1) * size]
    return int(np.frombuffer(stored, _POINTER)["heap"][0]) if len(stored) == size else 0


def _stalls(descriptor: int, address: int) -> bool:
    signature, size = _HEAP.unpack(os.pread(descriptor, _HEAP.size, address).ljust(_HEAP.size, b"\0"))
    heap = os.pread(descriptor, min(size, _MOST_BYTES), address) if signature == b"GCOL" else b""
    position = _HEAP.size
    while position + _OBJECT.size <= len(heap):
        number, length = _OBJECT.unpack_from(heap, position)
        if not number and not length:
            return True
        # Object 0 is the free space, whose length includes its header. The others are padded to 8 bytes.
        position += _OBJECT.size + (length + 7) // 8 * 8 if number else length
    return False
