"""Writes the pickle that numpy and torch would, without torch, in names that their old versions know too."""

import pickle
import secrets
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdecode import blosc_write

from ..errors import DatasetError
from ..formats.common.unpickling.sources import BloscFile
from ..formats.common.unpickling.tensors import STREAM_MAGIC, STREAM_VERSION
from ..formats.rlbench.packages.package import Arm
from ..formats.rlbench.packages.stamps import stamp

MAX_OBSERVATION_BYTES = 2_147_483_631 - (16 << 20)
"""What one Blosc 1 frame holds, less room for the other slots."""

_BLOSC_SETTINGS = (2, 1, 4)
"""The version, the codec (LZ4) and the type size in a frame's header. python-blosc's own are 2, 0 and 8."""
_OPENING = pickle.PROTO + b"\x04" + pickle.EMPTY_LIST + pickle.MARK
"""Python's own pickler would open a frame before the list."""

_STREAM_START = b"".join(
    pickle.dumps(value, 2)
    for value in (
        STREAM_MAGIC,
        STREAM_VERSION,
        {
            "protocol_version": STREAM_VERSION,
            "little_endian": True,
            "type_sizes": {"short": 2, "int": 4, "long": 4},
        },
    )
)


def write_package(path: Path, arms: Sequence[Arm], source: str) -> None:
    """Write a package under another name, and then rename it. `source` is a digest of what it is made from.

    That name does not end in .dat, since trainers take every such file, hidden or not, for a package.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.resolve()  # A link stays one.
    partial = path.with_name(f".{path.stem}.{secrets.token_hex(4)}.partial")
    parts = list(_pickle(arms))
    try:
        with partial.open("wb") as file:
            # With the shuffle at a float32's width, LZ4 gives smaller packages than python-blosc's defaults.
            blosc_write(file, [*parts, stamp(source, parts)], typesize=4, codec="lz4", level=5)
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        error.filename, error.filename2 = str(path), None
        raise
    finally:
        partial.unlink(missing_ok=True)


def is_ours(path: Path) -> bool:
    """Whether `write_package` wrote a file, even if it is cut off. An empty file is nobody else's."""
    with path.open("rb") as file:
        header = file.read(4)
    if len(header) < 4 or (header[0], header[2] >> 5, header[3]) != _BLOSC_SETTINGS:
        return not header
    try:
        return bytes(BloscFile(path).read(0, len(_OPENING))) == _OPENING
    except DatasetError:
        return True


def remove_partials(path: Path) -> None:
    """Remove what a killed `write_package` left behind."""
    for partial in path.parent.glob(f".{path.stem}.*.partial"):
        partial.unlink(missing_ok=True)


def _pickle(arms: Sequence[Arm]) -> Iterator[Any]:
    slots = [list(_slots(arm)) for arm in arms]
    if len(arms) == 1 and not arms[0].trajectories:
        slots[0].pop()  # 3D Diffuser Actor can do without this slot, but fails on an empty one.
    yield _OPENING
    for of_all_arms in zip(*slots, strict=True):
        for parts in of_all_arms:
            yield from parts
    yield pickle.APPENDS + pickle.STOP


def _slots(arm: Arm) -> Iterator[list[Any]]:
    assert arm.attention is not None
    attention = [dict(zip(arm.cameras, map(tuple, row), strict=True)) for row in arm.attention.tolist()]
    yield [_plain(list(range(len(arm.targets))))]
    yield _array(arm.observations)
    yield [_tensors(arm.targets[:, None])]
    yield [_plain(attention)]
    yield [_tensors(arm.currents[:, None])]
    yield [_tensors(arm.trajectories)]


def _plain(value: object) -> bytes:
    """The instructions that build a value. Each such piece refers only to what it has memoized itself."""
    return pickle.dumps(value, 3)[2:-1]


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _name(module, name) + _tuple(*arguments) + pickle.REDUCE


def _array(values: NDArray[np.float32]) -> list[Any]:
    """The instructions that build an array, in parts, so that the data are not copied."""
    data = np.ascontiguousarray(values, "<f4")
    empty = _call(
        "numpy.core.multiarray", "_reconstruct", _name("numpy", "ndarray"), _plain((0,)), _plain(b"b")
    )
    state = pickle.MARK + b"".join(map(_plain, (1, data.shape, data.dtype, False)))
    return [
        empty,
        state,
        pickle.BINBYTES,
        struct.pack("<I", data.nbytes),
        data.data.cast("B"),
        pickle.TUPLE,
        pickle.BUILD,
    ]


def _tensors(matrices: Sequence[NDArray[np.float32]] | NDArray[np.float32]) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(_tensor, matrices)) + pickle.APPENDS


def _tensor(matrix: NDArray[np.float32]) -> bytes:
    identity = _tuple(
        _plain("storage"), _name("torch", "FloatStorage"), *map(_plain, ("0", "cpu", matrix.size, None))
    )
    stream = (
        _STREAM_START
        + (pickle.PROTO + b"\x02" + identity + pickle.BINPERSID + pickle.STOP)
        + pickle.dumps(["0"], 2)
        + struct.pack("<q", matrix.size)
        + matrix.astype("<f4").tobytes()
    )
    return _call(
        "torch._utils",
        "_rebuild_tensor_v2",
        _call("torch.storage", "_load_from_bytes", _plain(stream)),
        *map(_plain, (0, matrix.shape, (matrix.shape[1], 1), False)),
        _call("collections", "OrderedDict"),
    )
