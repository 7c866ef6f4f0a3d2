"""Stand-ins for what torch names in its pickles, and the two forms of file that `torch.save` writes."""

import struct
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import NUMPY, StoredArray, as_source
from .sources import ByteSource, ByteSpan, FileBytes
from .unpickler import Allowed, Unpickler, UnsafePickle

STREAM_MAGIC = 0x1950A86A20F9469CFC6C
STREAM_VERSION = 1001

_STORAGES = {
    f"torch.{name}Storage": Allowed(meaning=np.dtype(code))
    for name, code in {
        "Float": "<f4",
        "Double": "<f8",
        "Half": "<f2",
        "Long": "<i8",
        "Int": "<i4",
        "Short": "<i2",
        "Char": "i1",
        "Byte": "u1",
        "Bool": "?",
    }.items()
}


@dataclass(eq=False, repr=False)
class _Storage:
    """A pickle names a storage, and its bytes are found afterwards."""

    dtype: np.dtype[Any]
    size: int
    data: ByteSource | None = None

    def read(self, start: int, count: int) -> bytes | memoryview:
        assert self.data is not None
        return self.data.read(start, count)


class _Storages(dict[str, _Storage]):
    def named(self, identity: object) -> _Storage:
        match identity:
            case (str(), Allowed(meaning=np.dtype() as dtype), str(key), _, int(count), *view) if count >= 0:
                if all(part is None for part in view):
                    return self.setdefault(key, _Storage(dtype, count * dtype.itemsize))
        raise UnsafePickle("refers to something that is no storage of a tensor")


def load_saved(file: FileBytes) -> Any:
    if file.read(0, 2) != b"PK":
        return _load_stream(file, _SAVED)
    try:
        with file.open() as opened, zipfile.ZipFile(opened) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError):
        raise EOFError from None

    def member(name: str) -> ByteSpan:
        if (info := members.get(name)) is None:
            raise ValueError(f"its archive has no {name[:100]}")
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its archive is compressed, which torch.save never does")
        # Only the local header knows the padding that torch puts before the data.
        skipped = sum(struct.unpack("<26xHH", ByteSpan(file, info.header_offset, 30).read(0, 30)))
        return ByteSpan(file, info.header_offset + 30 + skipped, info.file_size)

    if "byteorder" in members and member("byteorder").read(0, 3) == b"big":
        raise ValueError("it was saved on a big-endian machine")
    storages = _Storages()
    value = Unpickler(member("data.pkl"), _SAVED, persistent=storages.named).load()
    for key, storage in storages.items():
        storage.data = ByteSpan(member(f"data/{key}"), 0, storage.size)
    return value


def _load_stream(source: ByteSource, names: dict[str, Allowed], within: Unpickler | None = None) -> Any:
    """Five pickles, and then each storage's length and bytes."""
    storages = _Storages()
    unpickler = Unpickler(source, names, persistent=storages.named, within=within)
    if type(magic := unpickler.load()) is not int or magic != STREAM_MAGIC:
        raise ValueError("torch.save did not write it")
    _, system, value, keys = (unpickler.load() for _ in range(4))
    if type(system) is not dict or system.get("little_endian") is not True:
        raise ValueError("it was saved on a big-endian machine")
    if type(keys) is not list or any(type(key) is not str for key in keys) or set(keys) != set(storages):
        raise ValueError("its storages are not those that it lists")
    start = unpickler.position
    for key in keys:
        storage = storages[key]
        storage.data = ByteSpan(source, start + 8, storage.size)
        start += 8 + storage.size
    return value


def _tensor(
    unpickler: Unpickler, storage: object, offset: Any, shape: Any, strides: Any, *rest: object
) -> Any:
    if type(storage) is not _Storage:
        raise ValueError("a tensor has no storage")
    return StoredArray(storage, storage.dtype, shape, strides, offset)


def _nested_storage(unpickler: Unpickler, data: object) -> Any:
    """Torch's own function unpickles these bytes with no restriction. Here they may name only a storage."""
    return _load_stream(as_source(data), _STORAGES, unpickler)


TORCH = {
    "torch._utils._rebuild_tensor_v2": Allowed(_tensor),
    "torch.storage._load_from_bytes": Allowed(_nested_storage),
    "collections.OrderedDict": Allowed(lambda unpickler: {}),
}
_SAVED = NUMPY | TORCH | _STORAGES
