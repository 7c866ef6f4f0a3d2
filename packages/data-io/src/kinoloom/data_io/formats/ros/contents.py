"""What one bag holds. It is found in one pass over the files, and kept in the user's cache."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ...errors import DatasetError
from ...storage.indexes import Arrays, cached_index
from . import mcap_files, pictures, sqlite_files
from .cameras import CameraTopic, Footage
from .cdr import Layout, Types
from .finding import Bag, read_metadata
from .numbers import NumberTopic, Series
from .topics import Receive, Topic, unpacked

VERSION = 1
"""Of all that is cached of bags."""

_TEXT = "std_msgs/msg/String"
_MOST_TEXTS, _MOST_TEXT_BYTES = 1000, 1 << 14
_NO_READINGS = re.compile(
    r"(rcl_interfaces|rosbag2_interfaces|(rosgraph|tf2|diagnostic|statistics|lifecycle|action|visualization"
    r"|pal_statistics|controller_manager|theora_image_transport)(_msgs)?)/.*|.*/(srv|action)/.*"
    r"|.*/(CameraInfo|PointCloud2?|LaserScan|OccupancyGrid|Extrinsics)"
)


@dataclass
class Contents:
    fault: str = ""
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    start_ns: int = 0
    custom: dict[str, str] = field(default_factory=dict)
    columns: dict[str, Series] = field(default_factory=dict)
    cameras: dict[str, Footage] = field(default_factory=dict)
    texts: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    """Of each topic of strings: every change, and when it arrived."""
    unread: dict[str, str] = field(default_factory=dict)
    """Why each other topic is passed over."""
    may_pass: bool = False
    """Whether the fault lies outside the files, as a missing permission does."""


def storage_of(file: Path) -> ModuleType:
    return mcap_files if file.suffix.lower() == ".mcap" else sqlite_files


def contents_of(bag: Bag, definitions: Mapping[str, str]) -> Contents:
    def build() -> Arrays:
        try:
            return as_arrays(_Scan(definitions).read(bag))
        except DatasetError as error:
            return as_arrays(Contents(str(error)))
        except OSError as error:
            cause = f"{error.filename or bag.path} cannot be read ({error.strerror or error})"
            return as_arrays(Contents(f"{cause}; check that it is there, and its permissions", may_pass=True))

    keys = [json.dumps(definitions), *bag.fingerprints()]
    kept = cached_index(f"ros-{VERSION}", bag.path, keys, build, lambda it: not from_arrays(it)["may_pass"])
    found = Contents(**(table := from_arrays(kept)))
    found.columns = {name: Series(**each) for name, each in table["columns"].items()}
    found.cameras = {name: Footage(**each) for name, each in table["cameras"].items()}
    return found


def as_arrays(value: object) -> Arrays:
    """Dataclasses as JSON, in which each array is a reference to one beside it."""
    arrays: Arrays = {}

    def plain(part: Any) -> Any:
        if not isinstance(part, np.ndarray):
            return vars(part)
        arrays[key := str(len(arrays))] = part
        return {"\0": key}

    text = json.dumps(value, default=plain)
    return arrays | {"json": np.frombuffer(text.encode(), np.uint8)}


def from_arrays(arrays: Arrays) -> Any:
    return json.loads(arrays["json"].tobytes(), object_hook=lambda it: arrays.get(str(it.get("\0")), it))


class _TextTopic:
    def __init__(self, types: Types) -> None:
        self._types = types
        self.changes: list[tuple[int, str]] = []

    def add(self, time_ns: int, message: memoryview, place: tuple[int, int, int]) -> None:
        if len(message) > _MOST_TEXT_BYTES or len(self.changes) > _MOST_TEXTS:
            raise ValueError("it has too much text for an instruction")
        text = str(Layout(message, self._types).fields.get("data", "")).strip()
        if text and not (self.changes and self.changes[-1][1] == text):
            self.changes.append((time_ns, text))


class _Scan:
    def __init__(self, definitions: Mapping[str, str]) -> None:
        self._definitions, self._found = definitions, Contents()
        self._readers: dict[str, tuple[str, NumberTopic | CameraTopic | _TextTopic]] = {}
        self._failures: Counter[str] = Counter()
        self._causes: dict[str, str] = {}
        self._heard: set[str] = set()
        self._start_ns = np.iinfo(np.int64).max

    def read(self, bag: Bag) -> Contents:
        found = self._found
        files, found.custom = read_metadata(bag, found.notes)
        for number, file in enumerate(files):
            found.notes += storage_of(file).scan(file, partial(self._subscribe, number))
        found.files, found.start_ns = [file.name for file in files], self._start_ns
        for name, (kind, reader) in self._readers.items():
            if isinstance(reader, NumberTopic) and (columns := reader.columns(found.notes)):
                found.columns |= columns
            elif isinstance(reader, CameraTopic) and (footage := reader.footage()):
                found.cameras[name] = footage
            elif isinstance(reader, _TextTopic) and reader.changes:
                found.texts[name] = sorted(reader.changes)
            else:
                lack = "keyframe" if isinstance(reader, CameraTopic) else f"readings in {kind}"
                found.unread[name] = self._causes.get(
                    name, f"no {lack if name in self._heard else 'messages'}"
                )
                continue
            if count := self._failures[name]:
                found.notes.append(f"{count} messages of {name} are passed over: {self._causes[name]}")
        return found

    def _subscribe(self, file: int, topic: Topic) -> Receive:
        from .definitions import full_name

        name, kind = topic.name, full_name(topic.type)
        if name not in self._readers and name not in self._found.unread:
            try:
                self._readers[name] = kind, self._reader(topic._replace(type=kind))
            except ValueError as error:
                self._found.unread[name] = str(error)
        usual, reader = self._readers.get(name, (kind, None))

        def receive(time_ns: int, message: memoryview, chunk: int, offset: int) -> None:
            if time_ns < self._start_ns:
                self._start_ns = time_ns
            if reader is None:
                return
            self._heard.add(name)
            try:
                if kind != usual:
                    raise ValueError(f"a message is of the type {kind}, and others are {usual}")
                reader.add(time_ns, unpacked(message), (file, chunk, offset))
            except ValueError as error:
                self._failures[name] += 1
                self._causes.setdefault(name, str(error))

        return receive

    def _reader(self, topic: Topic) -> NumberTopic | CameraTopic | _TextTopic:
        from .definitions import types_for

        if topic.serialization != "cdr":
            raise ValueError(f"messages in {topic.serialization!r:.40}, not in ROS 2's CDR")
        if _NO_READINGS.fullmatch(topic.type):
            raise ValueError("types that are not read")
        if not (types := types_for(topic.type, topic.definition, self._definitions)):
            raise ValueError(f"no readings in {topic.type}")
        if pictures.TYPES.fullmatch(topic.type):
            return CameraTopic(types)
        return _TextTopic(types) if topic.type == _TEXT else NumberTopic(topic.name, types)
