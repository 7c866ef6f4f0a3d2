"""What the page asks of a dataset. Requests name things by number, so none of them can name a file."""

import io
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..stats.surveying import rate_of

_Value = TypeVar("_Value")

BATCH_FRAMES = 16
_PAGE_EPISODES = 50
_PAGE_S = 0.5
"""After this long a page of the list is sent as it stands, and the browser asks for the rest."""
_LONGEST_SIDE = 640
_MOST_DIMENSIONS = 64
_MOST_OPEN_PLOTS = 6
_NEAR_TO_FAR = np.array([[253, 231, 170], [247, 136, 80], [183, 55, 121], [81, 18, 124], [20, 14, 54]])


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, DatasetError | OSError) else f"{type(error).__name__}: {error}"


class Content:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._reading = threading.Lock()  # Readers keep caches and open files.

    def overview(self) -> dict[str, Any]:
        dataset = self._dataset
        return {
            "path": str(dataset.path),
            "format": f"{dataset.format} {dataset.version or ''}".strip(),
            "robot": dataset.robot,
            "episodes": len(dataset),
            "frames": int(dataset.lengths.sum()),
            "notes": dataset.notes,
            "pageEpisodes": _PAGE_EPISODES,
            "batchFrames": BATCH_FRAMES,
        }

    def listing(self, start: int, search: str) -> dict[str, Any]:
        """Episodes from `start` on whose instruction or name holds `search`, and where to go on."""
        rows: list[dict[str, Any]] = []
        deadline, index, search = time.monotonic() + _PAGE_S, start, search.casefold()
        while index < len(self._dataset) and len(rows) < _PAGE_EPISODES:
            with self._reading:
                row = self._row(index)
            if search in f"{row['task']}\n{row['name'] or ''}".casefold():
                rows.append(row)
            index += 1
            if time.monotonic() > deadline:
                break
        return {"episodes": rows, "next": index}

    def episode(self, index: int) -> dict[str, Any]:
        """All that can be read of an episode. The rest is explained in `errors`, or with its stream."""
        dataset, errors = self._dataset, list[str]()
        with self._reading:
            episode = dataset[index]
            columns = episode.columns
            main = [name for name in (*dataset.state_columns, *dataset.action_columns) if name in columns]
            opened = list(dict.fromkeys(main))[-_MOST_OPEN_PLOTS:] or columns[:1]
            return {
                "index": index,
                "name": episode.name,
                "length": len(episode),
                "fps": _tried(lambda: rate_of(episode), None, errors),
                "splits": [name for name, members in dataset.splits.items() if index in members],
                "instructions": _tried(episode.tasks_by_step, [(0, "")], errors),
                "keyframes": _tried(lambda: list(map(int, episode.keyframes or [])), list[int](), errors),
                "streams": [_describe(episode, *stream) for stream in _streams(episode)],
                "columns": [{"name": name, "labels": dataset.labels.get(name, ())} for name in columns],
                "opened": [columns.index(name) for name in opened],
                "errors": list(dict.fromkeys(errors)),
            }

    def column(self, index: int, number: int) -> bytes:
        """Little-endian float64: the column's width, how many dimensions follow, then each in full."""
        with self._reading:
            episode = self._dataset[index]
            values = episode.column(episode.columns[number])
        rows = values.reshape(len(values), int(np.prod(values.shape[1:])))
        shown = rows[:, :_MOST_DIMENSIONS].T
        return np.concatenate([[rows.shape[1], len(shown)], shown.ravel()], dtype="<f8").tobytes()

    def pictures(self, index: int, number: int, batch: int) -> bytes:
        """A batch of one stream's frames: each a little-endian uint32 length, then a JPEG."""
        with self._reading:
            episode = self._dataset[index]
            camera, is_depth = _streams(episode)[number]
            steps = range(len(episode))[batch * BATCH_FRAMES :][:BATCH_FRAMES]
            if not steps:
                raise IndexError(f"{episode} has no batch {batch}")
            if is_depth:
                frames = _coloured(episode.depth(camera, steps), *_depth_range(episode, camera))
            else:
                height, width = episode.frame_size(camera)
                scale = min(1, _LONGEST_SIDE / max(height, width))
                size = max(round(height * scale), 1), max(round(width * scale), 1)
                frames = episode.frames(camera, steps, size)
        return b"".join(len(jpeg).to_bytes(4, "little") + jpeg for jpeg in map(_jpeg, frames))

    def _row(self, index: int) -> dict[str, Any]:
        row = {"index": index, "length": int(self._dataset.lengths[index]), "name": None, "task": ""}
        try:
            episode = self._dataset[index]
            return row | {"name": episode.name, "task": episode.task}
        except Exception as error:
            return row | {"error": explain(error)}


def _tried(read: Callable[[], _Value], otherwise: _Value, errors: list[str]) -> _Value:
    try:
        return read()
    except Exception as error:
        errors.append(explain(error))
        return otherwise


def _streams(episode: Episode) -> list[tuple[str, bool]]:
    """Each camera, and whether its depth is meant."""
    return [*((name, False) for name in episode.cameras), *((name, True) for name in episode.depth_cameras)]


def _describe(episode: Episode, camera: str, is_depth: bool) -> dict[str, Any]:
    try:
        if not is_depth:
            height, width = episode.frame_size(camera)
            return {"name": camera, "width": width, "height": height, "detail": f"{width}\u00d7{height}"}
        _, height, width = episode.depth(camera, [0]).shape
        near, far = _depth_range(episode, camera)
        detail = f"{near:.3g} m (light) to {far:.3g} m (dark)"
        return {"name": f"{camera} depth", "width": width, "height": height, "detail": detail}
    except Exception as error:
        return {"name": f"{camera} depth" if is_depth else camera, "error": explain(error)}


def _depth_range(episode: Episode, camera: str) -> tuple[float, float]:
    """The nearest and farthest depth: one scale for the whole episode, so that colours compare."""
    metres = episode.depth(camera, [0, -1])
    metres = metres[np.isfinite(metres) & (metres > 0)]
    near, far = np.quantile(metres, (0.01, 0.99)).tolist() if metres.size else (0, 1)
    return near, max(far, near + 1e-3)


def _coloured(metres: NDArray[np.float32], near: float, far: float) -> NDArray[np.uint8]:
    """Depth as colours, black where nothing was measured."""
    stops = np.linspace(0, 255, len(_NEAR_TO_FAR))
    palette = np.stack([np.interp(range(256), stops, channel) for channel in _NEAR_TO_FAR.T], 1)
    levels = np.nan_to_num((metres - near) / (far - near)).clip(0, 1) * 255
    frames: NDArray[np.uint8] = palette.astype(np.uint8)[levels.astype(np.uint8)]
    frames[~(np.isfinite(metres) & (metres > 0))] = 0
    return frames


def _jpeg(frame: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=92, subsampling=0)
    return buffer.getvalue()
