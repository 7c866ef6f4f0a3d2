"""The files of a zarr store by key, in a folder or a zip. Neither keeps a file open between reads."""

import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...errors import DatasetError
from ...storage import open_for_library
from ...storage.fingerprints import file_fingerprint
from ...storage.indexes import Arrays, cached_index
from ...storage.lfs import refuse_lfs_pointer
from ...storage.reading import RESTORE
from ..common.folders import visible

ENDS = "meta/episode_ends"
METADATA = (".zarray", "zarr.json")
"""The file with an array's metadata, in zarr v2 and v3."""

_MAX_DEPTH = 16
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class FolderStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, key: str, start: int = 0, size: int = -1) -> bytes:
        """A negative `start` counts from the end."""
        with (self.path / key).open("rb") as file:
            file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
            return file.read(size)

    def seekable_bytes(self, key: str) -> int:
        """The size of a file of which a part costs less to read than the whole, or else -1."""
        return (self.path / key).stat().st_size

    def refuse_lfs_pointer(self, key: str) -> None:
        refuse_lfs_pointer(self.path / key)

    def fingerprint(self, key: str) -> str | None:
        """Text that changes with the file, or None where there is none."""
        try:
            return file_fingerprint(f"{self.path}/{key}")
        except FileNotFoundError:
            return None

    def below(self, key: str) -> Iterable[str]:
        """The folders under `key`, down to those that hold an array or its chunks."""
        return self._below(key) if (self.path / key).is_dir() else ()

    def top_level(self) -> Iterable[str]:
        return visible(self.path)[0]

    def _below(self, key: str) -> Iterator[str]:
        for entry in (self.path / key).iterdir():
            if entry.is_dir() and not entry.name.startswith("."):
                yield (child := f"{key}/{entry.name}")
                is_group = (entry / ".zgroup").exists() or _is_v3_group(entry / "zarr.json")
                if is_group and child.count("/") < _MAX_DEPTH:
                    yield from self._below(child)


class ZipStore:
    """A store in a zip file. Its list of members is cached, since UMI's have one for each frame."""

    def __init__(self, path: Path) -> None:
        self.path = path
        index = cached_index("zarr-zip-1", path, [file_fingerprint(path)], self._list)
        self._names, self._members, self._arrays = index["names"], index["members"], index["arrays"]

    def read(self, key: str, start: int = 0, size: int = -1) -> bytes:
        if (member := self._member(key)) is None:
            raise FileNotFoundError(key)
        offset, stored, unpacked, method, checksum = member
        start = max(start + unpacked, 0) if start < 0 else start
        size = unpacked - start if size < 0 else min(size, max(unpacked - start, 0))
        with self.path.open("rb") as file:
            file.seek(offset)
            header = file.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
            signature, *skipped = _LOCAL_HEADER.unpack(header)
            if signature != b"PK\3\4":
                raise ValueError("its header in the zip is damaged")
            file.seek(sum(skipped), os.SEEK_CUR)
            if method == zipfile.ZIP_STORED and size < unpacked:
                file.seek(start, os.SEEK_CUR)
                return file.read(size)
            data = file.read(stored)
        if method == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, unpacked + 1)
        if zlib.crc32(data) != checksum:
            raise ValueError("it fails the zip's checksum")
        return data[start : start + size]

    def seekable_bytes(self, key: str) -> int:
        _, size, _, method, _ = self._member(key) or [-1] * 5
        return size if method == zipfile.ZIP_STORED else -1

    def refuse_lfs_pointer(self, key: str) -> None:
        """Git sees only the zip as a whole."""

    def fingerprint(self, key: str) -> str | None:
        return f"{file_fingerprint(self.path)}:{key}" if self._member(key) else None

    def below(self, key: str) -> Iterable[str]:
        return [name for name in self._arrays.tolist() if name.startswith(f"{key}/")]

    def top_level(self) -> Iterable[str]:
        return {name.partition("/")[0] for name in self._arrays.tolist() if name}

    def _member(self, key: str) -> list[int] | None:
        name = key.encode()
        at = int(self._names.searchsorted(np.array(name, self._names.dtype)))
        return self._members[at].tolist() if at < len(self._names) and self._names[at] == name else None

    def _list(self) -> Arrays:
        try:
            with open_for_library(self.path) as source, zipfile.ZipFile(source) as archive:
                # A zip store that was written to twice has both versions, and the later one holds.
                members = {
                    m.filename: m for m in archive.infolist() if not m.filename.startswith("__MACOSX/")
                }
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            refuse_lfs_pointer(self.path)
            raise DatasetError(f"{self.path} is cut off or no zip file ({error}); {RESTORE}") from None
        roots = {name.partition(f"{ENDS}/")[0] for name in members if f"{ENDS}/" in name}
        if len(roots) != 1:
            raise DatasetError(
                f"{self.path} holds {len(roots)} replay buffers; unpack it, and give the one you want"
            )
        (root,) = roots
        kept = sorted(
            (name.removeprefix(root).encode(), m) for name, m in members.items() if name.startswith(root)
        )
        if any(
            m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or m.flag_bits & 1
            for _, m in kept
        ):
            raise DatasetError(f"{self.path} is encrypted, or compressed with other than deflate; unpack it")
        places = [name.decode().rpartition("/") for name, _ in kept]
        return {
            "names": np.array([name for name, _ in kept]),
            "members": np.array(
                [(m.header_offset, m.compress_size, m.file_size, m.compress_type, m.CRC) for _, m in kept]
            ),
            "arrays": np.array([folder for folder, _, name in places if name in METADATA], str),
        }


ZarrStore = FolderStore | ZipStore


def _is_v3_group(path: Path) -> bool:
    return path.is_file() and b'"group"' in path.read_bytes()
