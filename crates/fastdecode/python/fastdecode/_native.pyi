from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

_Source: TypeAlias = str | PathLike[str] | bytes | bytearray | memoryview
_Indices: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
_Crop: TypeAlias = tuple[int, int, int, int]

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
    def fps(self) -> float: ...
    @property
    def timestamps(self) -> NDArray[np.float64]: ...
    def frames(
        self, indices: _Indices, size: tuple[int, int] | None = None, *, crop: _Crop | None = None
    ) -> NDArray[np.uint8]: ...
    def frames_at(
        self,
        seconds: Sequence[float] | NDArray[np.floating[Any]],
        size: tuple[int, int] | None = None,
        *,
        crop: _Crop | None = None,
    ) -> NDArray[np.uint8]: ...

def decode_clips(
    sources: Sequence[_Source | VideoReader],
    indices: Sequence[_Indices] | NDArray[np.integer[Any]],
    size: tuple[int, int] | None = None,
    *,
    crops: Sequence[_Crop | None] | None = None,
    threads: int | None = None,
) -> list[NDArray[np.uint8]]: ...
