"""Ego4D's hands-and-objects benchmark: clips of minutes, and one large JSON file of the actions in them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kinoloom.runtime.text import open_text

from ....episode import Dataset
from ....errors import DatasetError
from ....storage.lfs import refuse_lfs_pointer
from ....storage.reading import RESTORE, inside
from ...common.files import laid_out_as
from ..cells import caption
from ..listing import ListingBuilder, cached_listing
from ..probing import probe_spans
from ..spans import SpanDataset
from ..walking import children, videos_by_stem

LOOKS_LIKE = "Ego4D's annotations/fho_main.json"

_ACTION_S = 49 / 16
"""How much of an action is kept, where it allows: the length of a clip of Wan's."""
_TAGS = re.compile(r"^[\s#-]*#[\s-]*(c[\s-]*c|c|o)\b[\s:-]*|#\s*unsure\b|#", re.IGNORECASE)


def detect(path: Path) -> bool:
    return _annotations(path) is not None


def read(path: Path) -> Dataset:
    file = _annotations(path)
    assert file is not None
    clips = (file.parent if file.parent == path else file.parent.parent).relative_to(path) / "clips"
    found = videos_by_stem(path, skip=("full_scale", "video_540ss"))

    def fill(builder: ListingBuilder) -> None:
        unfit = 0
        with laid_out_as("Ego4D publishes it", file):
            for video in _videos(file):
                wanted = round(_ACTION_S * (fps := float(video["video_metadata"]["fps"])))
                for interval in video["annotated_intervals"]:
                    clip = interval.get("clip_uid")
                    for action in interval.get("narrated_actions") or ():
                        if not clip or not (span := _span(action, wanted)):
                            unfit += 1
                            continue
                        builder.add(
                            found.get(clip) or inside(f"{clips}/{clip}.mp4", file),
                            caption(" ".join(_TAGS.sub("", action["narration_text"]).split())),
                            start=span[0],
                            end=span[1],
                            fps=fps,
                            name=str(action.get("uid") or ""),
                            recording=str(video["video_uid"]),
                        )
        if unfit:
            builder.notes.append(f"actions left out as invalid, partial, or without critical frames: {unfit}")

    listing = cached_listing("ego4d", path, [file], found.values(), fill)
    listing = listing.downloaded(set(found.values()))
    return SpanDataset("ego4d", path, listing, probe_spans(path, listing, slack=math.inf))


def _annotations(root: Path) -> Path | None:
    for folder in ("", "annotations", "v2/annotations", "v2_1/annotations", "v1/annotations"):
        for file in children(root / folder, r"fho_main\.json"):
            return file
    return None


def _videos(file: Path) -> Iterator[dict[str, Any]]:
    """The annotations of each video in turn, since the whole file is gigabytes of bounding boxes."""
    import ijson

    with open_text(file, DatasetError) as text:
        stream = SimpleNamespace(read=lambda size: text.read(size).encode())
        try:
            yield from ijson.items(stream, "videos.item", use_float=True)
        except ijson.JSONError as error:
            refuse_lfs_pointer(file)
            raise DatasetError(
                f"{file} is not valid JSON ({str(error).splitlines()[0]}); {RESTORE}"
            ) from None


def _span(action: dict[str, Any], wanted: int) -> tuple[int, int] | None:
    """An action's frames, or None if it is unfit.

    They run from before the change of state until just after its point of no return, and are stretched
    towards `wanted` frames.
    """
    frames = action.get("clip_critical_frames") or {}
    marks: list[Any] = [frames.get(f"{name}_frame") for name in ("pre", "pnr", "post")]
    faulty = any(action.get(flag) for flag in ("is_rejected", "is_invalid_annotation", "is_partial"))
    if faulty or not action.get("is_valid_action") or None in marks:
        return None
    before, change, after = map(int, marks)
    if (settled := change + (after - change) // 10) - before >= wanted:
        start, end = before, settled
    elif after - change < wanted:
        start, end = max(after - wanted, before - 15), after
    else:
        start, end = before, before + wanted
    return (max(start, 0), end) if end > max(start, 0) else None
