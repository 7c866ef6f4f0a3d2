"""From the `data` and `cache` settings to training and held-out clips."""

import hashlib
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kinoloom.data_io import Clips, Dataset, DatasetError, FrameCache, open_dataset, split_episodes, tabletop
from kinoloom.data_io.files import locked, remove
from kinoloom.data_io.frame_cache import MIN_BYTES

from .config import Config
from .errors import UsageError
from .statistics import statistics_file

_UNKNOWN_FPS = 10.0
"""The rate that videos are played at when a dataset does not say its own."""


def open_configured(config: Config) -> Dataset:
    return open_dataset(config.data.path or _generated(config))


def _generated(config: Config) -> Path:
    settings = config.data.tabletop
    path = (
        config.cache.dir / f"tabletop-v{tabletop.VERSION}-{settings.episodes}x{settings.size}-{settings.seed}"
    )
    if not path.exists():
        with locked(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                for leftover in path.parent.glob(f".{path.name}.partial-*"):
                    remove(leftover)
                tabletop.generate(
                    path, settings.episodes, size=settings.size, seed=settings.seed, show_progress=True
                )
    return path


class ClipData:
    """The clips of a run. No episode gives both training and held-out clips."""

    def __init__(self, config: Config, part: slice) -> None:
        self._config, data = config, config.data
        self.dataset = open_configured(config)
        self.fps = data.fps or self.dataset.fps or _UNKNOWN_FPS
        cache = None
        if config.cache.frames_gb:
            cache = FrameCache(
                config.cache.dir / "frames", max(round(config.cache.frames_gb * 1e9), MIN_BYTES)
            )
        clips = partial(
            Clips, self.dataset, data.frames, size=data.size, fps=data.fps, camera=data.camera, cache=cache
        )
        training, held_out = split_episodes(len(self.dataset), data.held_out)
        self.training = clips(episodes=training)
        self._held_out = clips(episodes=held_out) if held_out else None
        self._chosen = self._held_out.spread(config.eval.clips) if self._held_out else []
        for episode in self.dataset[part]:
            if len(episode):
                episode.frame_size(self.training.camera)

    def _record(self) -> dict[str, Any]:
        """The digest knows a dataset again after a move, by its lengths and a few episodes' contents."""
        digest = hashlib.blake2b(self.dataset.lengths.tobytes(), digest_size=16)
        for episode in self.dataset[:: max(len(self.dataset) // 8, 1)]:
            digest.update(f"{episode.fps}:{episode.task}".encode(errors="replace"))
            with suppress(DatasetError):  # Clips of video can be had without the numbers.
                digest.update(b"" if (actions := episode.actions) is None else actions.tobytes())
        return {"digest": digest.hexdigest(), "held_out": self._config.data.held_out}

    def check_against(self, assets: dict[str, bytes], *, resuming: bool) -> None:
        then, now = json.loads(assets["data.json"]), self._record()
        if resuming and then["digest"] != now["digest"]:
            raise UsageError(
                f"{self.dataset.path} does not hold the episodes that the run in {self._config.run.dir} "
                "began with; restore data.path, or choose another run.dir for a new run"
            )
        if then["digest"] == now["digest"] and now["held_out"] > then["held_out"]:
            raise UsageError(
                f"data.held_out = {now['held_out']} would evaluate on episodes that the run was trained on; "
                f"use at most {then['held_out']}"
            )

    def assets(self) -> dict[str, bytes]:
        assets = {"data.json": json.dumps(self._record()).encode()}
        if self._config.data.statistics and (self.dataset.action_columns or self.dataset.state_columns):
            assets["norm_stats.json"] = statistics_file(self.dataset, self._config.cache.dir)
        return assets

    @property
    def held_out_count(self) -> int:
        return len(self._chosen)

    def held_out_sample(self, number: int) -> dict[str, Any]:
        assert self._held_out is not None
        clip = self._held_out[self._chosen[number]]
        return {"number": number, "frames": clip.frames, "task": clip.task}
