"""Panda-70M: the clips that the publisher's downloader cuts, or whole videos beside its CSV files."""

import ast
import re
from pathlib import Path
from typing import Any

from ....episode import Dataset
from ....storage.reading import inside
from .. import cells
from ..listing import ListingBuilder, cached_listing, split_in
from ..spans import SpanDataset
from ..tables import CSV_SUFFIXES, columns_in
from ..walking import VIDEO_SUFFIXES, children, find_videos, folder_of, stem

LOOKS_LIKE = "Panda-70M's CSV files or shards"

_COLUMNS = {"videoID": ["videoID"], "url": ["url"], "timestamp": ["timestamp"], "caption": ["caption"]}
_SHARD, _CLIP = r"\d{5}", r"\d+_\d{5}\.mp4"
_CUT = re.compile(f"(.*/)?{_SHARD}/{_CLIP}", re.IGNORECASE)


def detect(path: Path) -> bool:
    return bool(_tables(path)) or any(children(shard, _CLIP) for shard in children(path, _SHARD)[:8])


def read(path: Path) -> Dataset:
    videos = find_videos(folder_of(path))
    if path.is_dir() and (clips := list(filter(_CUT.fullmatch, videos))):
        builder = ListingBuilder()
        for clip in clips:
            builder.add(clip, recording=clip.rpartition("_")[0], split=split_in(clip.rpartition("/")[0]))
        if others := sorted(set(videos).difference(clips)):
            builder.notes.append(
                f"videos left out, as no cut clips: {len(others)}, starting with {others[0]}"
            )
        return SpanDataset("panda", path, builder.listing())

    # Each training file holds the smaller ones, so of each split only the largest is read.
    tables = {split_in(t.stem): t for t in sorted(_tables(path), key=lambda table: table.stat().st_size)}
    found = {stem(v): v for v in sorted(videos, key=lambda video: video.lower().endswith(VIDEO_SUFFIXES))}

    def fill(builder: ListingBuilder) -> None:
        for split, table in sorted(tables.items()):
            absent = 0
            for row in builder.read(table, _COLUMNS):
                name = row.need("videoID", cells.text)
                if found and name not in found:  # Many have left YouTube, so no copy is whole.
                    absent += 1
                    continue
                video = found.get(name) or inside(f"{name}.mp4", row)
                spans, captions = row.need("timestamp", _spans), row.need("caption", _captions)
                if len(spans) != len(captions):
                    raise row.error(f"it has {len(spans)} timestamps for {len(captions)} captions")
                for number, ((start, end), caption) in enumerate(zip(spans, captions, strict=True)):
                    clip = f"{name}_segment_{number}"
                    builder.add(
                        video, caption, start=start, end=end, timed=True, name=clip, split=split, item=number
                    )
            if absent:
                builder.notes.append(f"videos of {table.name} that are not here, and are left out: {absent}")

    return SpanDataset("panda", path, cached_listing("panda", path, tables.values(), videos, fill))


def _tables(path: Path) -> list[Path]:
    if path.is_dir():
        files = children(path, r".*\.[ct]sv")
    else:
        files = [path] if path.suffix.lower() in CSV_SUFFIXES else []
    return [file for file in files if columns_in(file, _COLUMNS) == set(_COLUMNS)]


def _literal(cell: Any) -> list[Any]:
    try:
        value = ast.literal_eval(cells.text(cell))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        value = None
    if not isinstance(value, list | tuple):
        raise ValueError("is not a list")
    return list(value)


def _captions(cell: Any) -> list[str]:
    return [cells.caption(caption) for caption in _literal(cell)]


def _spans(cell: Any) -> list[tuple[float, float]]:
    spans = []
    for pair in _literal(cell):
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        start, end = map(cells.seconds, pair) if is_pair else (None, None)
        if start is None or end is None or end < start:
            raise ValueError("is not a list of [start, end] pairs")
        spans.append((start, end))
    return spans
