"""The statistics that LeRobot expects beside a dataset: per episode, and in `meta/stats.json`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tables import parquet_file, to_array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVELS = np.arange(256) / 255


class Summary:
    def __init__(self) -> None:
        self._columns: list[str] = []
        self._histograms: dict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros((3, 256), np.int64))
        self._frames = 0

    def add(
        self, columns: Mapping[str, NDArray[Any]], videos: Mapping[str, NDArray[np.uint8]]
    ) -> dict[str, Any]:
        """Take in an episode, and return its `stats/<feature>/<statistic>` entries."""
        self._columns = list(columns)
        length = len(columns["index"])
        self._frames += length
        features = {name: _of_rows(values) for name, values in columns.items()}
        for name, frames in videos.items():
            histogram = sum(_histogram(frames[i : i + 16]) for i in range(0, length, 16))
            self._histograms[name] += histogram
            features[name] = _of_pixels(np.asarray(histogram), length)
        return {
            f"stats/{name}/{key}": value for name, stats in features.items() for key, value in stats.items()
        }

    def overall(self, files: Sequence[Path]) -> dict[str, dict[str, Any]]:
        """Quantiles cannot be merged from episodes, so each column is read back, one at a time."""
        features = {}
        for name in self._columns:
            parts = []
            for path in files:
                with parquet_file(path) as file:
                    parts.append(to_array(file.read([name])[name], f"{path}: column {name!r}"))
            features[name] = _of_rows(np.concatenate(parts), _QUANTILES)
        for name, histogram in self._histograms.items():
            features[name] = _of_pixels(histogram, self._frames, _QUANTILES)
        return features


def _histogram(frames: NDArray[np.uint8]) -> NDArray[np.int64]:
    return np.stack([np.bincount(frames[..., channel].ravel(), minlength=256) for channel in range(3)])


def _of_rows(values: NDArray[Any], quantiles: Mapping[str, float] | None = None) -> dict[str, Any]:
    rows = values.astype(np.float64).reshape(len(values), *values.shape[1:] or (1,))
    stats = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    if quantiles:
        stats |= dict(zip(quantiles, np.quantile(rows, list(quantiles.values()), axis=0), strict=True))
    return {key: value.tolist() for key, value in stats.items()} | {"count": [len(rows)]}


def _of_pixels(
    histogram: NDArray[np.int64], frames: int, quantiles: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Per channel, shaped [3, 1, 1], on a scale of 0 to 1."""
    below = histogram.cumsum(1)
    pixels = below[:, -1:]
    mean = (histogram / pixels) @ _LEVELS
    stats = {
        "min": _LEVELS[(below > 0).argmax(1)],
        "max": _LEVELS[(below == pixels).argmax(1)],
        "mean": mean,
        "std": np.sqrt((histogram / pixels * (_LEVELS - mean[:, None]) ** 2).sum(1)),
    }
    stats |= {key: _LEVELS[(below >= q * pixels).argmax(1)] for key, q in (quantiles or {}).items()}
    return {key: value.reshape(3, 1, 1).tolist() for key, value in stats.items()} | {"count": [frames]}
