"""The datasets of a run: opened, parted, known again on resume, and held to their share of bad episodes."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.data_io import Dataset, DatasetError, catalogue, open_dataset, split_dataset, tabletop
from kinoloom.data_io.files import locked, remove, require_writable
from kinoloom.data_io.storage import is_remote

from .assets import Assets
from .config import Config
from .config.data import Member
from .errors import TrainError, UsageError
from .statistics import statistics_file


@dataclass(frozen=True)
class Source:
    dataset: Dataset
    settings: Member
    training: list[int]
    held_out: list[int]


class Sources:
    """`named` holds the members of `data.mix`, or a lone dataset under ""."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.named: dict[str, Source] = {}
        members = config.data.members()
        datasets, faults = {}, []
        for key, member in members.items():
            try:
                datasets[key] = _open(key, member, config)
            except DatasetError as error:
                faults.append(f"data.mix.{key}: {error}" if key else str(error))
        if faults:
            raise DatasetError("\n".join(faults))
        self._part(datasets, by_files=config.data.split == "files")

    def _part(self, datasets: dict[str, Dataset], *, by_files: bool) -> None:
        data = self._config.data
        for key, member in data.members().items():
            sides = split_dataset(datasets[key], data.held_out, by_files=by_files)
            self.named[key] = Source(datasets[key], member, *sides)

    def assets(self, required: Mapping[str, Mapping[str, Any]] | None = None) -> Assets:
        """`required` holds options of `compute_statistics` by member, for a recipe that needs statistics."""
        data, assets = self._config.data, {"data.json": json.dumps(self._record()).encode()}
        for key, source in self.named.items():
            if (data.statistics or required) and (
                source.dataset.action_columns or source.dataset.state_columns
            ):
                assets[statistics_asset(key)] = statistics_file(
                    source.dataset,
                    self._config.cache.dir,
                    (required or {}).get(key, {}),
                    skip_bad=data.skip_bad > 0,
                )
        return assets

    def check_against(self, assets: Assets, *, resuming: bool) -> bool:
        """Return whether the episodes had to be parted anew."""
        then, now = json.loads(assets["data.json"]), self._record()
        if resuming and then["digest"] != now["digest"]:
            paths = ", ".join(str(source.dataset.path) for source in self.named.values())
            raise UsageError(
                f"{paths} does not hold the episodes that the run in {self._config.run.dir} "
                "began with; restore data.path, or choose another run.dir for a new run"
            )
        if then["digest"] != now["digest"]:
            return False
        if now["held_out"] > then["held_out"]:
            raise UsageError(
                f"data.held_out = {now['held_out']} would evaluate on episodes that the run was trained on; "
                f"use at most {then['held_out']}"
            )
        # The run's own way of parting stands. A record that names none was parted by share.
        if (split := then.get("split", "share")) != now["split"]:
            self._part({key: each.dataset for key, each in self.named.items()}, by_files=split == "files")
        return bool(split != now["split"])

    def check_skipped(self, causes: Iterable[str]) -> None:
        share = self._config.data.skip_bad
        for source in self.named.values():
            named = re.compile(rf"episode (\d+)( \(.*?\))? of {re.escape(str(source.dataset.path))}: ")
            bad = {match[1]: cause for cause in causes if (match := named.match(cause))}
            if len(bad) > share * len(source.training):
                raise TrainError(
                    f"{len(bad)} of the {len(source.training)} training episodes of {source.dataset.path} "
                    f"cannot be read, more than data.skip_bad = {share} allows; list them with `episodes "
                    f"check`, and repair them or raise the share. The last: {list(bad.values())[-1]}"
                )

    def _record(self) -> dict[str, Any]:
        digests = [_digest(self.named[key].dataset) for key in sorted(self.named)]
        data = self._config.data
        return {"digest": "+".join(digests), "held_out": data.held_out, "split": data.split}


def statistics_asset(key: str) -> str:
    return f"norm_stats.{key}.json" if key else "norm_stats.json"


def _digest(dataset: Dataset) -> str:
    """Knows a dataset again after a move, by its lengths and a few episodes' contents."""
    digest = hashlib.blake2b(dataset.lengths.tobytes(), digest_size=16)
    for episode in dataset[:: max(len(dataset) // 8, 1)]:
        with suppress(DatasetError):  # Clips of video can be had without the numbers.
            digest.update(f"{episode.fps}:{episode.task}".encode(errors="replace"))
            digest.update(b"" if (actions := episode.actions) is None else actions.tobytes())
    return digest.hexdigest()


def _open(key: str, member: Member, config: Config) -> Dataset:
    data, path = config.data, member.path
    generated = catalogue.lookup(member.name).source == "generated" if member.name else not key
    if path is None and generated:
        path = _generated(config)
    elif path is None:
        path = data.root / key if key and data.root else None
        if path is None or not (is_remote(path) or path.exists()):  # Opening a URL tells what is amiss.
            setting = f"data.root or data.mix.{key}.path" if key else "data.path"
            fetch = f"; `episodes download {member.name}` gets it" if member.name else ""
            fault = f"{path} does not exist" if path else "the dataset has no path"
            raise DatasetError(f"{fault}; set {setting}{fetch}")
    return open_dataset(path, name=member.name, allow_outside=data.allow_outside)


def _generated(config: Config) -> Path:
    settings = config.data.tabletop
    kind = "tabletop" if settings.task == "reach" else f"tabletop-{settings.task}"
    path = (
        config.cache.dir / f"{kind}-v{tabletop.VERSION}-{settings.episodes}x{settings.size}-{settings.seed}"
    )
    if not path.exists():
        try:
            require_writable(path)
        except OSError as error:
            raise UsageError(
                f"{config.cache.dir} cannot keep the episodes ({error.strerror}); set another cache.dir"
            ) from None
        with locked(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                for leftover in path.parent.glob(f".{path.name}.partial-*"):
                    remove(leftover)
                tabletop.generate(path, **settings.model_dump(), show_progress=True)
    return path
