"""What a dataset's bytes mean: each fact, where it came from, and the setting by which a user states it."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kinoloom.runtime.errors import suggest

from .errors import DatasetError

Origin = Literal["file", "catalogue", "user", "unknown"]

FIRST_RELEASE = "0.2"
"""As the `release`, it has readers list and accept what they did then, for the runs that began with it."""

Stated = Mapping[str, Any]
"""What a user says of one source: the `SETTINGS` in its `[[source]]` table."""


@dataclass(frozen=True)
class Fact:
    value: Any
    origin: Origin


@dataclass(frozen=True)
class Setting:
    fits: Callable[[Any], bool]
    wanted: str
    """What a value must be, for the message that refuses another."""
    example: Any
    usual: Any = None
    """What holds where nobody says."""
    per_camera: bool = False
    """Whether it is one value for all cameras, or a table with a value for some."""
    format: str = ""
    """The only format that takes it, if there is one."""


def is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-9 <= value <= 1e6


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(type(each) is kind for each in value)


def _is_filler(steps: Any) -> bool:
    """Only steps at the ends may be named, since only those are still safe to drop from a trimmed episode."""
    return is_list_of(int)(steps) and max([*steps, -1]) - min([*steps, 0]) < len(set(steps))


def _choice(*values: str, example: str, per_camera: bool = False) -> Setting:
    """One of some words, of which the first is the usual one."""
    wanted = " or ".join(map(json.dumps, values))
    return Setting(values.__contains__, wanted, example, values[0], per_camera)


SETTINGS: dict[str, Setting] = {
    "channels": _choice("rgb", "bgr", example="bgr", per_camera=True),
    "way_up": _choice("upright", "upside_down", "rotated", "mirrored", example="rotated", per_camera=True),
    "depth": Setting(is_positive, "the metres in one stored unit", 0.001, per_camera=True),
    "fps": Setting(is_positive, "a number above 0, and at most a million", 30),
    "state": Setting(is_list_of(str), "a list of columns", ["joints", "gripper"]),
    "action": Setting(is_list_of(str), "a list of columns", ["command"]),
    "filler": Setting(_is_filler, "a list of first steps, from 0, and of last ones, from -1", [0, -1], ()),
    "executed": Setting(is_text, "the name of a column of truth values", "enabled", ""),
    "observation": _choice("before", "after", example="after"),
    "manifest": Setting(
        lambda value: isinstance(value, Mapping) and all(map(is_text, value.values())),
        "a table that names columns of the manifest",
        {"caption": "dense_caption", "start": "t0", "end": "t1"},
    ),
    "hdf5": Setting(
        lambda value: isinstance(value, Mapping),
        "a table that says where episodes lie",
        {"episodes": "take_*"},
        format="hdf5",
    ),
    "wordings": _choice("joined", "apart", example="apart"),
    "pictures": _choice("read", "ignored", example="ignored"),
    "release": _choice("current", FIRST_RELEASE, example=FIRST_RELEASE),
    "failed": Setting(is_list_of(int), "a list of episode numbers", [0, 7]),
    "topics": Setting(is_list_of(str), "a list of topics", ["/top/image", "/joint_states"], format="ros2"),
    "joints": Setting(is_list_of(str), "a list of joints", ["shoulder", "elbow"], format="ros2"),
    "hold": Setting(is_positive, "seconds, above 0 and at most a million", 2, format="ros2"),
    "task": Setting(is_text, "an instruction, or a topic", "fold the cloth", format="ros2"),
    "definitions": Setting(
        lambda value: isinstance(value, Mapping) and all(map(is_text, value.values())),
        "a table of types and the text of their .msg files",
        {"lab/msg/Grip": "float64 width"},
        format="ros2",
    ),
}


def checked(stated: Stated, where: object, settings: Mapping[str, Setting] = SETTINGS) -> dict[str, Any]:
    """`stated`, tidied. A key that is no setting, or a value that does not fit its own, is refused."""
    tidied = {}
    for key, given in stated.items():
        if key not in settings:
            raise DatasetError(f"{where} has no setting {key!r}; {suggest(key, settings)}")
        setting = settings[key]
        if setting.per_camera and isinstance(given, Mapping):
            tidied[key] = {name: _fitted(key, each, setting, where) for name, each in dotted(given).items()}
        else:
            tidied[key] = _fitted(key, given, setting, where)
    return tidied


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table with its inner tables' keys joined by dots, since TOML parts a bare `a.b` into two keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = dotted(value) if isinstance(value, Mapping) else None
        flat |= {f"{key}.{name}": each for name, each in inner.items()} if inner else {key: value}
    return flat


def _fitted(key: str, given: Any, setting: Setting, where: object) -> Any:
    """A value as its setting takes it. A word may be in capitals, and a list of one may lack its brackets."""
    for value in (given, given.strip().lower() if isinstance(given, str) else given, [given]):
        if setting.fits(value):
            return value
    raise DatasetError(
        f"{where}: {key} must be {setting.wanted}, not {given!r:.80}; "
        f"write it as in {key} = {as_toml(setting.example)}"
    )


def unstated(path: object, cause: str, key: str, example: Any = None) -> DatasetError:
    """The error for a fact that nobody gives: the `cause`, and the lines of an edit list that settle it."""
    value = as_toml(SETTINGS[key].example if example is None else example)
    return DatasetError(
        f"{path}: {cause}; open it through an edit list, a .toml file whose [[source]] table has "
        f"path = {as_toml(str(path))} and, for example, {key} = {value}"
    )


class UnknownLayoutError(DatasetError):
    """A reader cannot open a source unaided. `episodes inspect` prints the edit list that it proposes."""

    def __init__(self, path: object, cause: str, table: Stated, remarks: Sequence[str] = ()) -> None:
        """`table` is the `[[source]]` table without its path, and `remarks` become comments above it."""
        super().__init__(path, cause, table, remarks)
        self.table = {"path": str(path), **table}
        self.remarks = [f"{cause[:1].upper()}{cause[1:]}, so this table is a guess. Check it.", *remarks]

    def __str__(self) -> str:
        path, cause, *_ = self.args
        return (
            f"{path}: {cause}; `episodes inspect {shlex.quote(str(path))} --out source.toml` proposes an "
            "edit list, which you can check and then open in its place"
        )

    def edit_list(self) -> str:
        comments = ["# " + "".join(c if c.isprintable() else " " for c in each) for each in self.remarks]
        settings = [f"{key} = {as_toml(value)}" for key, value in self.table.items()]
        return "\n".join([*comments, "[[source]]", *settings])


def as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{toml_key(key)} = {as_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def toml_key(key: object) -> str:
    return str(key) if re.fullmatch(r"[A-Za-z0-9_-]+", str(key)) else as_toml(key)
