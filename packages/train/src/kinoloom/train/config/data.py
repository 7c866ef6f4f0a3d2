"""The settings of a run's data: one dataset or a mixture, and the clips to take of it."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from kinoloom.data_io.meaning import FIRST_RELEASE
from kinoloom.data_io.storage import as_path, is_remote
from kinoloom.runtime.files import user_cache

from .limits import MOST_ITEMS, Count, Names, Processes, Rate, Seed, Steps, StepsOrZero
from .section import Section

_Area = Annotated[float, Field(ge=0.01, le=1)]
_Aspect = Annotated[float, Field(ge=0.1, le=10)]
_Side = Annotated[int, Field(gt=0, le=8192)]
_Frames = Annotated[int, Field(gt=0, le=10_000)]
_Weight = Annotated[float, Field(ge=0, le=10**12)]
_MOST_PIXELS = 10**9
"""Of one clip. Eight seconds of full HD at 30 frames a second are half as many."""


class DatasetSettings(Section):
    """What is unset falls back to the `data` section, then to the catalogue entry that `name` gives."""

    _URL_KEYS = ("path", "root", "scores")
    _EMPTY_KEYS = ("caption",)

    path: Path | None = None
    """The dataset's path or URL. Without one, tabletop episodes or `data.demonstrations` are made in
    `cache.dir`, once."""
    name: str | None = None
    """An entry of the catalogue, which gives the rate, cameras, columns and defaults for the rules below."""
    camera: str | Annotated[tuple[str, ...], Field(max_length=64)] | None = None
    """The camera to use; by default the first. The Wan recipes tile those of a list into one picture."""
    state: Names | None = None
    """The columns that make the state, each with an optional slice: ["state[0:2]"]. By default those that
    the dataset names; [] gives no state."""
    action: Names | None = None
    """The columns that make the actions, written as in `state`."""
    where: Names | None = None
    """Conditions that an episode must meet, on any column of a manifest or of `scores`: ["motion > 0.5"]."""
    scores: Path | None = None
    """A table with a row for each episode, as `episodes score` writes it."""
    caption: str | None = None
    """The column of a manifest that holds the captions. "" says that the dataset has none, which a member of
    a mixture must say if the others have some."""
    long: Literal["every_start", "random_cut", "speedup"] | None = None
    """An episode longer than a clip gives one for "every_start" (the default), one "random_cut", or all of
    itself by "speedup"."""
    start_every: Steps | None = None
    """With "every_start", the steps between the starts of clips; by default 1. A pretrained VAE is slow to
    encode so many near copies, so with one it is a sixth of `data.frames`."""
    short: Literal["slowdown", "pad_last", "discard"] | None = None
    """An episode shorter than a clip fills it by "slowdown" (the default) or "pad_last"; "discard" leaves
    it out."""
    min_frames: StepsOrZero | None = None
    """Episodes with fewer frames than this are left out."""
    max_frames: Steps | None = None
    """Episodes with more frames than this are left out."""
    max_share: float | None = Field(default=None, ge=1, le=10**12)
    """No episode gives more than this many times the samples of its dataset's median one; by default 10."""
    max_stretch: float | None = Field(default=None, ge=1, le=10**12)
    """Episodes that "slowdown" would play more than this many times slower are left out; by default 4."""
    max_crop: float | None = Field(default=None, ge=0, le=1)
    """Episodes that would lose more than this share of their picture are left out; by default 0.5."""
    source_fps: Rate | None = None
    """A frame rate in place of the dataset's own. A higher one plays a slow robot faster."""
    crop: Literal["centre", "random"] | None = None
    """Where training clips are cropped: by default about their "centre", or at "random"."""

    @field_validator(*_URL_KEYS, mode="wrap", check_fields=False)
    @classmethod
    def _path_or_url(cls, value: Any, as_local: Callable[[Any], Any]) -> Any:
        return as_path(value) if is_remote(value) else as_local(value)

    @field_serializer(*_URL_KEYS, mode="wrap", check_fields=False)
    def _url_as_text(self, value: Any, as_local: Callable[[Any], Any]) -> Any:
        return str(value) if is_remote(value) else as_local(value)

    @field_validator("state", "action", "where", mode="before")
    @classmethod
    def _one_or_a_list(cls, columns: Any) -> Any:
        return [columns] if isinstance(columns, str) else columns

    @field_validator("crop", mode="before")
    @classmethod
    def _either_spelling(cls, crop: Any) -> Any:
        return "centre" if str(crop).strip().lower() == "center" else crop

    def stated(self, version: int) -> dict[str, Any]:
        """What `open_dataset` is told, for a config of that version."""
        if self.caption is not None:
            return {"manifest": {"caption": self.caption}}
        return {"release": FIRST_RELEASE} if version == 1 else {}


class Member(DatasetSettings):
    weight: _Weight = 1.0
    """The member's share of the training samples; 0 leaves it out."""
    held_out_weight: _Weight | None = None
    """The member's share of the held-out clips; by default `weight`."""


class Tabletop(Section):
    task: Literal["reach", "place", "play"] = "reach"
    """Reach the named block, put it in the named tray, or move and grasp aimlessly."""
    episodes: Count = 1200
    """How many episodes to generate."""
    size: int = Field(default=64, ge=16, le=1024)
    """The side of the pictures."""
    seed: Seed = 0
    """Chooses the scenes."""
    quality: Literal["lossless", "auto", "compact"] = "lossless"
    """How the pictures are stored, as in `LeRobotWriter`."""


class Demonstrations(Section):
    benchmark: str | None = None
    """Without a `data.path`, record the scripted expert of this benchmark, such as "metaworld-mt10"."""
    episodes: int = Field(default=50, gt=0, le=100_000)
    """How many episodes to record of each task."""
    size: int = Field(default=96, ge=16, le=1024)
    """The side of the pictures."""
    seed: Seed = 0
    """Chooses the scenes."""
    jolts: float = Field(default=0.0, ge=0, le=2)
    """The strength of the noise that now and again pushes the hand off its way, where 1 is a full action."""

    @field_validator("benchmark")
    @classmethod
    def _names_a_folder(cls, benchmark: str | None) -> str | None:
        if benchmark is not None and not re.fullmatch(r"\w[\w.-]{0,99}", benchmark):
            raise ValueError('is no name of a benchmark; use one such as "metaworld-mt10"')
        return benchmark


class Data(DatasetSettings):
    crop_scale: tuple[_Area, _Area] = (0.8, 1.0)
    """The range of a random crop's area, as a share of the picture's."""
    crop_ratio: tuple[_Aspect, _Aspect] = (0.98, 1.02)
    """The range of a random crop's aspect, as a multiple of that of `size`."""
    frames: _Frames = 9
    """Frames in a clip."""
    fps: Rate | None = None
    """The rate of a clip; by default that of the dataset."""
    size: tuple[_Side, _Side] = (64, 64)
    """[height, width]. Pictures are cropped to this shape, then resized."""
    buckets: Annotated[tuple[tuple[_Frames, _Side, _Side], ...], Field(max_length=64)] | None = None
    """Shapes of clips, each [frames, height, width], of which each episode takes the nearest. `frames` and
    `size` are then the shape of sampled videos, and become the first bucket if they are none of them."""
    bucket_block: Count | None = None
    """How many consecutive samples have one shape: a multiple of `train.batch_size`, by default the first
    that is at least 16."""
    held_out: float = Field(default=0.1, ge=0, lt=1)
    """The share of episodes kept for evaluation."""
    split: Literal["files", "share"] = "files"
    """With "files", a dataset that names a validation part has that held out, in place of a "share"."""
    mix: dict[str, Member] = Field(default_factory=dict, max_length=MOST_ITEMS)
    """A member of a mixture, in place of `data.path`. It has the keys `path` to `crop`, and two more."""
    root: Path | None = None
    """A member with no `path` is the folder of its NAME in this one."""
    weighting: Literal["absolute", "relative"] = "absolute"
    """Members' shares follow their weights, or if "relative", their weights times their numbers of clips."""
    skip_bad: float = Field(default=0.0, ge=0, lt=1)
    """The share of a dataset's episodes that may prove unreadable, and be replaced, before the run stops."""
    keep_failed: bool = False
    """Let a policy imitate the episodes that are marked as failures. Other models always learn from them."""
    allow_outside: bool = False
    """Follow paths in a dataset's metadata that lead out of its folder."""
    workers: Processes = 0
    """Loader processes for each rank; with 0 the rank decodes between steps."""
    statistics: bool = True
    """Store the statistics of the state and actions with each checkpoint."""
    tabletop: Tabletop = Tabletop()
    demonstrations: Demonstrations = Demonstrations()

    @field_validator("crop_scale", "crop_ratio")
    @classmethod
    def _rising(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError("the lower bound must come first")
        return bounds

    @model_validator(mode="after")
    def _clips_fit(self) -> Self:
        for frames, *size in self.shapes:
            if frames * math.prod(size) > _MOST_PIXELS:
                clip = f"data.frames = {frames} of data.size = {size}"
                clip = f"data.buckets has {frames} frames of {size}, which" if self.buckets else clip
                raise ValueError(f"{clip} are more than {_MOST_PIXELS:,} pixels in a clip; lower one of them")
        if (self.frames, *self.size) not in self.shapes:
            frames, height, width = next((each for each in self.shapes if each[0] > 1), self.shapes[0])
            object.__setattr__(self, "frames", frames if frames > 1 else self.frames)
            object.__setattr__(self, "size", (height, width))
        return self

    @model_validator(mode="after")
    def _one_or_many(self) -> Self:
        for key in ("path", "name", "camera", "scores") if self.mix else ():
            if getattr(self, key) is not None:
                raise ValueError(f"data.{key} does not go with data.mix; set data.mix.NAME.{key} instead")
        if self.mix and self.demonstrations.benchmark:
            raise ValueError("data.demonstrations.benchmark does not go with data.mix; remove one of them")
        for name in self.mix:
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f"{name!r} cannot name a member of data.mix; use letters, digits, - and _")
        if self.mix and not any(member.weight for member in self.mix.values()):
            raise ValueError("every member of data.mix has weight 0; raise one")
        return self

    @property
    def shapes(self) -> tuple[tuple[int, int, int], ...]:
        """The `buckets`, or else the one (frames, height, width) of all clips."""
        return self.buckets or ((self.frames, *self.size),)

    def members(self) -> dict[str, Member]:
        """The members with a weight, with this section's settings filled in. A lone dataset is named ""."""
        shared = self.model_dump(include=set(DatasetSettings.model_fields), exclude_none=True)
        return {
            key: Member(**shared | member.model_dump(exclude_none=True))
            for key, member in (self.mix or {"": Member()}).items()
            if member.weight
        }


class Cache(Section):
    dir: Path = Field(default_factory=user_cache)
    """Holds what can be made again; by default `kinoloom` in the user's cache folder. Use a local disk."""
    frames_gb: float = Field(default=0, ge=0, le=10**6)
    """Room for decoded frames, on each machine; 0 decodes them every time."""
