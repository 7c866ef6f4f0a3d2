from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any, BinaryIO, Literal, Protocol, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

class _File(Protocol):
    def read(self, size: int, /) -> bytes | None: ...
    def seek(self, offset: int, whence: int = ..., /) -> object: ...
    def tell(self) -> int: ...

_Buffer: TypeAlias = Buffer | NDArray[Any]
_Source: TypeAlias = str | PathLike[str] | bytes | bytearray | memoryview | _File
_Indices: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
_Crop: TypeAlias = tuple[int, int, int, int]
_Sample = TypeVar("_Sample", np.uint8, np.uint16)

class DecodeError(ValueError): ...

@final
class VideoReader:
    def __new__(cls, source: _Source) -> VideoReader: ...
    def __len__(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def stored_size(self) -> tuple[int, int]: ...
    @property
    def fps(self) -> float: ...
    @property
    def timestamps(self) -> NDArray[np.float64]: ...
    def frames(
        self,
        indices: _Indices,
        size: tuple[int, int] | None = None,
        *,
        crop: _Crop | None = None,
        out: NDArray[np.uint8] | None = None,
        rough: bool = False,
    ) -> NDArray[np.uint8]: ...
    def disposable(self, indices: _Indices) -> list[bool]: ...
    def seconds(self, indices: _Indices) -> NDArray[np.float64]: ...
    def is_plain(self, indices: _Indices) -> bool: ...
    def sketch(self, first: int, count: int) -> int: ...
    def digest(self, indices: _Indices) -> str: ...
    def frames_at(
        self,
        seconds: Sequence[float] | NDArray[np.floating[Any]],
        size: tuple[int, int] | None = None,
        *,
        crop: _Crop | None = None,
        out: NDArray[np.uint8] | None = None,
    ) -> NDArray[np.uint8]: ...

def decode_clips(
    sources: Sequence[_Source | VideoReader],
    indices: Sequence[_Indices] | NDArray[np.integer[Any]],
    size: tuple[int, int] | None = None,
    *,
    crops: Sequence[_Crop | None] | None = None,
    threads: int | None = None,
) -> list[NDArray[np.uint8]]: ...
def decode_images(
    buffers: Iterable[_Buffer] | NDArray[Any],
    size: tuple[int, int] | None = None,
    *,
    crop: _Crop | None = None,
    rgb: bool = False,
    threads: int | None = None,
) -> NDArray[Any]: ...
def resize_images(
    images: NDArray[_Sample],
    size: tuple[int, int] | None = None,
    *,
    crop: _Crop | None = None,
    threads: int | None = None,
) -> NDArray[_Sample]: ...

@final
class BloscReader:
    def __new__(
        cls, source: _Buffer | Callable[[int, int], _Buffer], file_bytes: int | None = None
    ) -> BloscReader: ...
    @property
    def size(self) -> int: ...
    def read(self, start: int, count: int) -> memoryview: ...

def blosc_write(
    file: BinaryIO,
    parts: Sequence[Buffer],
    typesize: int = 8,
    *,
    codec: Literal["blosclz", "lz4", "lz4hc", "zlib", "zstd"] = "blosclz",
    level: int = 9,
    shuffle: Literal["byte", "bit", "none"] = "byte",
) -> None: ...
def blosc_decompress(buffer: _Buffer, *, threads: int | None = None) -> memoryview: ...
def blosc_compress(
    buffer: _Buffer,
    typesize: int = 8,
    *,
    codec: Literal["blosclz", "lz4", "lz4hc", "zlib", "zstd"] = "blosclz",
    level: int = 9,
    shuffle: Literal["byte", "bit", "none"] = "byte",
    threads: int | None = None,
) -> bytes: ...
