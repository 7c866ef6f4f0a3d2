import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kinoloom.runtime.errors import suggest

from ..errors import DatasetError
from ..meaning import SETTINGS


@dataclass(frozen=True)
class Entry:
    """What is known of a named dataset. Cameras and columns are the ends of the names that its files have."""

    name: str
    format: str
    title: str = ""
    tfds: tuple[str, ...] = ()
    """The names that the dataset's RLDS releases give themselves."""
    release_of: str | None = None
    """The entry that is the same recordings in another layout, and whose name therefore fits these too."""
    cameras: tuple[str, ...] = ()
    """The cameras, with the main one first."""
    action: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    fps: float | None = None
    """The rate of recording, where all episodes share one."""

    action_meaning: str = ""
    """What the numbers of an action are, in words."""
    bgr: tuple[str, ...] = ()
    """The cameras whose pictures have red and blue swapped."""
    has_rgb_copies: bool = False
    """Whether copies with the `bgr` cameras corrected, as JPEG of 256 by 256, go by the same name."""
    mirrored: bool = False
    """Whether left and right are swapped in all its pictures."""
    raw_depth: bool = False
    """Whether its depth is in a sensor's own unit, which nobody has published."""
    filler: tuple[int, ...] | None = None
    """The steps whose actions are filler, with -1 for the last. None leaves it to the files."""
    references: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Where "channels", "action", "fps", "filler" and any further fact were read, or "unknown"."""

    source: str | None = None
    """The URL that `episodes download` fetches, or "generated"."""
    skip: tuple[str, ...] = ()
    """Patterns of files at the source that no reader uses."""
    homepage: str | None = None
    terms: str | None = None
    """The licence. None leaves it to the homepage."""
    obtain: str | None = None
    """What a person must do to get the files, and how to lay them out."""

    min_frames: int = 0
    max_frames: int | None = None
    """Episodes with more frames than this, or fewer than `min_frames`, are left out of training a planner."""
    task_fps: float | None = None
    """Frames per second of task time. A figure above `fps` plays a slow robot faster."""
    long: Literal["speedup", "random_cut"] = "speedup"
    """What becomes of an episode that is longer than a clip."""
    crop: Literal["random", "centre"] = "centre"

    def __post_init__(self) -> None:
        for name in ("tfds", "cameras", "action", "state", "skip", "bgr"):
            names = getattr(self, name)
            fits = isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)
            self._require(name, fits, "a list of names")
            object.__setattr__(self, name, tuple(names))
        for name in ("fps", "task_fps", "max_frames"):
            value = getattr(self, name)
            self._require(name, value is None or (isinstance(value, int | float) and value > 0), "above 0")
        if self.filler is not None:
            self._require("filler", SETTINGS["filler"].fits(self.filler), SETTINGS["filler"].wanted)
            object.__setattr__(self, "filler", tuple(self.filler))
        self._require("references", isinstance(self.references, Mapping), "a table")
        self._require("min_frames", isinstance(self.min_frames, int) and self.min_frames >= 0, "0 or more")
        self._require("long", self.long in ("speedup", "random_cut"), '"speedup" or "random_cut"')
        self._require("crop", self.crop in ("random", "centre"), '"random" or "centre"')

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise DatasetError(
                f"the catalogue entry {self.name} has {name} = {getattr(self, name)!r}; it must be {wanted}"
            )


def from_fields(name: str, fields: Mapping[str, Any]) -> Entry:
    known = [each.name for each in dataclasses.fields(Entry)]
    for key in fields:
        if key not in known:
            raise DatasetError(f"the catalogue entry {name} has no field {key!r}; {suggest(key, known)}")
    if "format" not in fields:
        raise DatasetError(f'the catalogue entry {name} names no format; add one, such as "rlds"')
    return Entry(**{**fields, "name": name})
