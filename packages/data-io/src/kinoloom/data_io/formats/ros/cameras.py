"""Notes where each picture of a topic lies, and when it arrived."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .cdr import Types
from .pictures import VIDEO_CODECS, Picture


@dataclass
class Footage:
    """One camera of one bag, before it is brought to steps."""

    types: Types
    encoding: str
    times_ns: NDArray[np.int64]
    """When each picture could first be shown, rising."""
    numbers: NDArray[np.int64]
    """Each picture's row of `places`. In a video, it counts the pictures as they are shown."""
    places: NDArray[np.int64]
    """[messages, 3]: the file, and the two numbers by which it finds the message."""
    keyframes: list[int] = field(default_factory=list)
    settings: list[tuple[int, str]] = field(default_factory=list)
    """A video's parameter sets in hex, each with the first keyframe that they hold for."""


class CameraTopic:
    def __init__(self, types: Types) -> None:
        self._types, self._encoding, self._delay = types, "", 0
        self._rows: list[tuple[int, int, int, int]] = []
        self._keyframes: list[int] = []
        self._settings: list[tuple[int, str]] = []
        self._latest, self._is_fresh = b"", False

    def add(self, time_ns: int, message: memoryview, place: tuple[int, int, int]) -> None:
        picture = Picture.of(message, self._types)
        self._encoding = self._encoding or picture.encoding
        if self._encoding not in VIDEO_CODECS or self._add_packet(picture):
            self._rows.append((time_ns, *place))

    def footage(self) -> Footage | None:
        if len(self._rows) <= self._delay:
            return None
        rows = np.array(self._rows, np.int64)
        if self._keyframes:
            times_ns = np.maximum.accumulate(rows[:, 0])[self._delay :]
            numbers = np.arange(len(times_ns))
        else:
            numbers = np.argsort(rows[:, 0], kind="stable")
            times_ns = rows[numbers, 0]
        places = rows[:, 1:]
        return Footage(
            self._types, self._encoding, times_ns, numbers, places, self._keyframes, self._settings
        )

    def _add_packet(self, picture: Picture) -> bool:
        """Whether the packet gives a picture. None does before the first keyframe."""
        from .video import delay_of, packet_contents

        settings, has_picture, is_keyframe = packet_contents(picture.data, self._encoding)
        if settings:  # They may come in messages of their own, and only once.
            self._latest = (self._latest if self._is_fresh else b"") + settings
        self._is_fresh = not has_picture and (self._is_fresh or bool(settings))
        if is_keyframe and self._latest:
            if not self._keyframes:
                self._delay = delay_of(self._latest + picture.data.tobytes(), self._encoding)
            if not self._settings or self._settings[-1][1] != self._latest.hex():
                self._settings.append((len(self._rows), self._latest.hex()))
            self._keyframes.append(len(self._rows))
        return has_picture and bool(self._keyframes)
