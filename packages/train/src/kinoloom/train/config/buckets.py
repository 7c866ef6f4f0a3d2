"""What becomes of inherited `data.buckets` where a later config or `--set` changes the shape of clips."""

from dataclasses import replace
from typing import Any

from .faults import Setting


def inherited(earlier: dict[str, Setting], later: dict[str, Setting]) -> dict[str, Setting]:
    """The `earlier` settings. Buckets that were chosen around their `data.frames` and `data.size` follow
    other frames, and go with another size: `--set data.size` would otherwise have no effect."""
    keys = "data.buckets", "data.frames", "data.size"
    buckets, frames, size = (earlier[key].value if key in earlier else None for key in keys)
    if keys[0] in later or not isinstance(buckets, list) or not isinstance(size, list):
        return earlier
    if [frames, *size] not in buckets:
        return earlier
    now: list[Any] = [later[key].value if key in later else earlier[key].value for key in keys[1:]]
    if now[1] != size:
        return {key: each for key, each in earlier.items() if key != keys[0]}
    moved = [[now[0], *it[1:]] if isinstance(it, list) and it[:1] == [frames] else it for it in buckets]
    return earlier | {keys[0]: replace(earlier[keys[0]], value=moved)}
