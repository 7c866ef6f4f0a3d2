"""Turns the messages of a topic into columns, with a row for each message."""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .cdr import Fields, Layout, Numbers, Types

MOST_NUMBERS = 1024
"""The most numbers or joints in one column."""

_MOST_MESSAGE_BYTES = 1 << 18
_NAMES = ("name", "names", "joint_names")
_NO_READINGS = ("builtin_interfaces/", "std_msgs/msg/Header", "std_msgs/msg/MultiArrayLayout")
_GEOMETRY = {
    f"geometry_msgs/msg/{name}"
    for name in ("Pose", "Pose2D", "Transform", "Twist", "Accel", "Wrench", "Point", "Vector3", "Quaternion")
}
_MAIN = {
    "sensor_msgs/msg/JointState": ".position",
    "trajectory_msgs/msg/JointTrajectory": ".points.positions",
}
"""The field whose column has the bare name of the topic, as does the only field of a type."""


@dataclass
class Series:
    """One column of one bag, before it is brought to steps."""

    topic: str
    type: str
    labels: list[str]
    by_name: bool
    """Whether `labels` are joints, of which each message may have others. One that it lacks is NaN."""
    is_plan: bool
    """Whether most messages are trajectories of several points, of which the last is kept."""
    times_ns: NDArray[np.int64]
    values: NDArray[Any]


class _Part(NamedTuple):
    path: str
    pieces: list[Numbers]
    labels: tuple[str, ...] = ()
    by_name: bool = False


@dataclass
class _Alike:
    """Messages of one layout, whose numbers are taken out all at once."""

    parts: list[_Part]
    is_plan: bool
    size: int
    rows: list[int] = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)

    def values(self, part: _Part) -> NDArray[Any]:
        arrays = [
            np.ndarray((len(self.rows), n), dtype, self.data, offset, (self.size, int(dtype[-1])))
            for dtype, offset, n in part.pieces
        ]
        return np.concatenate(arrays, 1, dtype=arrays[0].dtype.newbyteorder("="))


class NumberTopic:
    def __init__(self, name: str, types: Types) -> None:
        self.name, self._types, self._type = name, types, next(iter(types))
        self._times_ns: list[int] = []
        self._signatures: dict[int, struct.Struct] = {}
        self._groups: dict[tuple[int, str, tuple[bytes, ...]], _Alike] = {}

    def add(self, time_ns: int, message: memoryview, place: tuple[int, int, int]) -> None:
        if (size := len(message)) > _MOST_MESSAGE_BYTES:
            raise ValueError("a message is too large for columns")
        last = self._signatures.get(size)
        if not (group := last and self._groups.get((size, last.format, last.unpack_from(message)))):
            layout = Layout(message, self._types)
            last = self._signatures[size] = struct.Struct(layout.signature())
            is_plan = isinstance(points := layout.fields.get("points"), list) and len(points) > 1
            fresh = _Alike(list(_parts(layout.fields, "", ())), is_plan, size)
            group = self._groups.setdefault((size, last.format, last.unpack_from(message)), fresh)
        group.rows.append(len(self._times_ns))
        self._times_ns.append(time_ns)
        if group.parts:
            group.data += message

    def columns(self, notes: list[str]) -> dict[str, Series]:
        found: dict[str, list[tuple[_Alike, _Part]]] = defaultdict(list)
        for group in self._groups.values():
            for part in group.parts:
                found[part.path].append((group, part))
        own = [name for name, kind, _ in self._types[self._type] if not kind.startswith(_NO_READINGS)]
        main = _MAIN.get(self._type, f".{own[0]}" if len(own) == 1 else "")
        names = {path: self.name + path * (path != main) for path in sorted(found, key=main.__ne__)}
        return {name: it for path, name in names.items() if (it := self._series(name, found[path], notes))}

    def _series(self, name: str, found: list[tuple[_Alike, _Part]], notes: list[str]) -> Series | None:
        """The rows of one field. Where no names tell them apart, only those of the usual width."""
        counts: Counter[int] = Counter()
        for group, part in found:
            counts[_width(part)] += len(group.rows)
        usual = counts.most_common(1)[0][0]
        found = [(group, part) for group, part in found if _width(part) == usual]
        if odd := counts.total() - counts[usual]:
            notes.append(f"{odd} messages of {name} are passed over, as they have another count of numbers")
        labels = list(dict.fromkeys(label for _, part in found for label in part.labels))
        if max(usual, len(labels)) > MOST_NUMBERS:
            notes.append(f"{name} is passed over, as it has more than {MOST_NUMBERS} numbers")
            return None
        blocks = [group.values(part) if usual else _spread(group, part, labels) for group, part in found]
        rows, values = np.concatenate([group.rows for group, _ in found]), np.concatenate(blocks)
        if not usual:  # Drivers fill what they do not measure with NaN.
            given = ~np.isnan(values).all(0)
            labels, values = (
                [label for label, has in zip(labels, given, strict=True) if has],
                values[:, given],
            )
        times_ns = np.array(self._times_ns, np.int64)[rows]
        order = np.lexsort((rows, times_ns))
        is_plan = 2 * sum(len(group.rows) for group, _ in found if group.is_plan) > len(rows)
        series = Series(self.name, self._type, labels, not usual, is_plan, times_ns[order], values[order])
        return series if values.size else None


def _width(part: _Part) -> int:
    return 0 if part.by_name else sum(piece.length for piece in part.pieces)


def _spread(group: _Alike, part: _Part, labels: list[str]) -> NDArray[np.float64]:
    block = np.full((len(group.rows), len(labels)), np.nan)
    block[:, [labels.index(label) for label in part.labels]] = group.values(part)
    return block


def _parts(fields: Fields, path: str, joints: tuple[str, ...]) -> Iterator[_Part]:
    if fields.type in _GEOMETRY and (leaves := dict(_leaves(fields, ""))):
        yield _Part(path, list(leaves.values()), tuple(leaves))
        return
    for names in map(fields.get, _NAMES):
        if isinstance(names, list) and all(isinstance(each, str) for each in names):
            joints = tuple(names) if len(set(names)) == len(names) else ()
    for name, value in fields.items():
        if name == "points" and joints and isinstance(value, list) and value:
            value = value[-1]
        if isinstance(value, Fields) and not value.type.startswith(_NO_READINGS):
            yield from _parts(value, f"{path}.{name}", joints)
        elif isinstance(value, Numbers) and value.length and not name.endswith("covariance"):
            by_name = value.length == len(joints) and value.dtype[1] == "f"
            yield _Part(f"{path}.{name}", [value], joints if by_name else (), by_name)


def _leaves(fields: Fields, prefix: str) -> Iterator[tuple[str, Numbers]]:
    for name, value in fields.items():
        if isinstance(value, Fields):
            yield from _leaves(value, f"{prefix}{name}.")
        elif isinstance(value, Numbers) and value.length == 1:
            yield prefix + name, value
