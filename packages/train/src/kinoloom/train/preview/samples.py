"""The files of the samples that a preview shows: their exact frames, and videos beside the round trip."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kinoloom.data_io import Clip, Window

from ..data.run_data import RoundTrip
from ..recipes.base import Comparison
from ..report.charts import Chart, chart
from ..report.videos import write_comparison
from .accounts import Account

Frames = NDArray[np.uint8]

_COLUMNS = 9
_EXACT_PIXELS = 1 << 26
"""How many pixels are kept without loss, which takes about as many bytes."""
_LONGEST_STILL = 3
"""So few frames are shown side by side alone."""
_MOST_LINES, _GREY = 12, 128


@dataclass(frozen=True)
class ShownSample:
    record: dict[str, Any]
    """Its entry in the index."""
    account: Account
    details: list[str]
    charts: list[Chart]


class SampleWriter:
    def __init__(self, folder: Path, fps: float, codec: RoundTrip | None, *, whole: bool) -> None:
        self._folder, self._fps, self._codec = folder, fps, codec
        self._room = math.inf if whole else _EXACT_PIXELS
        self._lacks_exact = self._lacks_round_trip = False

    def write(self, position: int, sample: Clip | Window, account: Account) -> ShownSample:
        record = {"position": position, **account.row, "task": sample.task}
        if isinstance(sample, Clip):
            views, padded, charts = {"": sample.frames}, {"frames": sample.padded}, []
            first, last = sample.steps[[0, -1]].tolist()
            record["steps"] = sample.steps.tolist()
            details = [f"its steps {first:,} to {last:,}" if len(sample.steps) > 1 else "a picture"]
        else:
            views, charts = sample.frames, _charts(sample)
            padded = {name: int(each.sum()) for name, each in sample.padded.items()}
            numbers = {"state": sample.state, "actions": sample.actions}
            record |= {"step": sample.step} | {k: v.tolist() for k, v in numbers.items() if v is not None}
            details = [f"about its step {sample.step:,}"]
        details += [f"{name} past an end or a gap: {count}" for name, count in padded.items() if count]
        details += [words for _, words in account.remarks.values() if words]
        details += [f"in place of {sample.skipped}"] if sample.skipped else []
        record["views"] = [
            {"camera": camera} | self._write_view(f"{position:03d}-{number}", frames)
            for number, (camera, frames) in enumerate(views.items())
        ]
        return ShownSample(record, account, details, charts)

    def notes(self) -> Iterator[str]:
        if self._lacks_exact:
            yield "To keep the folder small, later samples have a video alone. --whole keeps their frames."
        if self._lacks_round_trip:
            yield (
                "A pretrained VAE is slow without a GPU, so only the first frames went through it, and the "
                "rest is grey or left out. --whole puts all of them through."
            )

    def _write_view(self, stem: str, frames: Frames) -> dict[str, Any]:
        view: dict[str, Any] = {"shape": frames.shape[:3]}
        self._room -= frames.size // 3
        if self._room >= 0:
            view["frames"] = f"{stem}.png"
            Image.fromarray(_sheet(frames)).save(self._folder / view["frames"], compress_level=3)
        self._lacks_exact |= self._room < 0
        decoded, beside = self._codec(frames) if self._codec else frames[:0], None
        self._lacks_round_trip |= self._codec is not None and len(decoded) < len(frames)
        if len(decoded):
            error = np.square(decoded.astype(np.float32) - frames[: len(decoded)]).mean(dtype=np.float64)
            view["round_trip"] = {"frames": len(decoded), "rms_error": math.sqrt(error)}
            beside = np.concatenate([decoded, np.full_like(frames[len(decoded) :], _GREY)])
        if beside is not None or len(frames) > _LONGEST_STILL or "frames" not in view:
            view["video"] = f"{stem}.mp4"
            write_comparison(self._folder / view["video"], Comparison("", "", frames, beside, self._fps))
        return view


def _sheet(frames: Frames) -> Frames:
    """The frames in rows from the top left, with black after the last."""
    columns = min(len(frames), _COLUMNS)
    filled = np.concatenate([frames, np.zeros((-len(frames) % columns, *frames.shape[1:]), np.uint8)])
    grid = filled.reshape(-1, columns, *frames.shape[1:]).swapaxes(1, 2)
    return grid.reshape(-1, columns * frames.shape[2], 3)


def _charts(window: Window) -> list[Chart]:
    if window.actions is None or len(window.actions) < 2:
        return []
    rows: list[dict[str, Any]] = [
        {"step": step} | {str(n): value for n, value in enumerate(row)}
        for step, row in enumerate(window.actions[:, :_MOST_LINES].tolist())
    ]
    size = window.actions.shape[1]
    title = "Actions" if size <= _MOST_LINES else f"The first {_MOST_LINES} of an action's {size} numbers"
    drawn = chart(title, {key: (rows, key) for key in rows[0] if key != "step"})
    return [drawn] if drawn else []
