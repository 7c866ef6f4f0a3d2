"""Turns the starts and ends of a listing into frames, by opening each video's index once."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

import fastdecode
from kinoloom.runtime.terminal import progress

from ...storage import is_file, open_video
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.indexes import Arrays, cached_index
from .listing import VideoListing
from .walking import folder_of, is_picture

SPAN_DTYPE = np.dtype(
    [
        ("first", np.int64),
        ("length", np.int64),
        ("fps", np.float64),
        ("unread", np.bool_),
        ("files", np.uint64),
    ]
)
"""`files` changes with the fingerprint of the video, and is 0 where that was not taken."""

_FILES_PER_INDEX = 4096
"""How many videos share a cached index. A changed video, or a kill, costs only this many probes."""
_THREADS = 16
_ASSUMED_FPS = 30.0
_LATE_S = 0.5
"""An end this far past the video's was rounded up by whoever wrote it down."""


def probe_spans(
    source: Path, listing: VideoListing, *, slack: float | None = None, kind: str = "spans"
) -> NDArray[Any]:
    """A `SPAN_DTYPE` for each row. One that ends up to `slack` frames past its video is cut to fit.

    Without a `slack`, rows that give their frames and rate are taken at their word. A row whose video cannot
    be opened, or is too short, keeps the length that the annotations give, so that reading it fails.
    """
    folder, rows = str(folder_of(source)), listing.rows
    spans = _declared(rows)
    certain = ~rows["timed"] & np.isfinite(rows["end"] + rows["fps"]) & (slack is None)
    doubtful = np.flatnonzero(~certain)
    doubtful = doubtful[np.argsort(rows["video"][doubtful], kind="stable")]
    videos, bounds = np.unique(rows["video"][doubtful], return_index=True)
    bounds = np.append(bounds, len(doubtful))
    with ExitStack() as stack:
        shown = len(videos) > _FILES_PER_INDEX
        bar = cache(lambda: stack.enter_context(progress("indexing videos", len(videos), show=shown)))

        def probe_all(paths: list[str], rows: NDArray[Any], cuts: NDArray[np.int64], done: int) -> Arrays:
            parts = []
            with ThreadPoolExecutor(_THREADS) as pool:
                for part in pool.map(partial(_probe, slack=slack or 0), paths, np.split(rows, cuts[1:-1])):
                    parts.append(part)
                    bar()(done + len(parts), "")
            return {"spans": np.concatenate(parts)}

        for done in range(0, len(videos), _FILES_PER_INDEX):
            paths = [f"{folder}/{name}" for name in listing.videos.at(videos[done : done + _FILES_PER_INDEX])]
            cuts = bounds[done : done + len(paths) + 1]
            chosen = doubtful[cuts[0] : cuts[-1]]
            asked = hashlib.blake2b(rows[chosen].tobytes()).hexdigest()
            fingerprints = list(map(fingerprint_or_absent, paths))
            spans[chosen] = cached_index(
                f"{kind}-4",
                source / str(done),
                [asked, str(slack), *fingerprints],
                partial(probe_all, paths, rows[chosen], cuts - cuts[0], done),
            )["spans"]
            # What kept a video from opening may have passed, so a failure is never taken on trust.
            for number in np.flatnonzero(spans["unread"][doubtful[cuts[:-1]]]).tolist():
                if not fingerprints[number].endswith(":absent"):
                    own = doubtful[cuts[number] : cuts[number + 1]]
                    spans[own] = _probe(paths[number], rows[own], slack or 0)
            spans["files"][chosen] = xxh3_64_intdigest("".join(fingerprints).encode(errors="surrogatepass"))
    return spans


def _probe(path: str, rows: NDArray[Any], slack: float) -> NDArray[Any]:
    if is_picture(path):
        return np.array([(0, 1, np.nan, not is_file(path), 0)] * len(rows), SPAN_DTYPE)
    try:
        video = open_video(path) if is_file(path) else None  # A pipe would never answer.
    except (OSError, fastdecode.DecodeError):
        video = None
    if video is None or not len(video):
        spans = _declared(rows)
        spans["unread"] = True
        return spans
    ends, timed = np.stack([rows["start"], rows["end"]]), rows["timed"]
    if timed.any():
        shown_s = video.timestamps - video.timestamps[0]
        edges_s = np.append(shown_s, shown_s[-1] + 1 / video.fps)
        nearest = ((edges_s[1:] + edges_s[:-1]) / 2).searchsorted(ends)
        frames_past_end = np.rint(np.maximum(ends - edges_s[-1], 0) * video.fps)
        ends = np.where(timed, nearest + frames_past_end, ends)
    first, stop = ends
    tolerance = np.where(timed, _LATE_S * video.fps, slack)
    is_cut_to_fit = np.isinf(stop) | (stop - len(video) <= tolerance)
    stop = np.where(is_cut_to_fit, np.minimum(stop, len(video)), stop)
    spans = np.zeros(len(rows), SPAN_DTYPE)
    spans["first"] = first
    spans["length"] = np.maximum(stop - first, 1)
    spans["fps"] = np.where(np.isnan(rows["fps"]), video.fps, rows["fps"])
    return spans


def _declared(rows: NDArray[Any]) -> NDArray[Any]:
    """The spans as the annotations give them, without opening a video."""
    rate = np.where(rows["timed"], np.nan_to_num(rows["fps"], nan=_ASSUMED_FPS), 1)
    spans = np.zeros(len(rows), SPAN_DTYPE)
    spans["first"] = np.rint(rows["start"] * rate)
    stop = np.where(np.isinf(rows["end"]), rows["frames"], np.rint(rows["end"] * rate))
    spans["length"] = np.maximum(stop - spans["first"], 1)
    spans["fps"] = rows["fps"]
    return spans
