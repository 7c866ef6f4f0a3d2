"""One page for several runs: the settings that differ, their figures and curves, and the same clips."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kinoloom.runtime.errors import UsageError

from ..checkpoint.metadata import BOOKKEEPING, is_within
from ..checkpoint.run_folder import RunFolder
from ..config import load_config
from .charts import chart, titles_of
from .evaluations import changes_of, read_records
from .page import render
from .videos import Video, read_videos, side_by_side, step_folder, steps_with_videos

MOST_RUNS = 12
"""As many as the page has colours for."""

MARK = '<meta name="generator" content="train compare">'


@dataclass(frozen=True)
class _Run:
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    figures: dict[str, Any]
    videos: list[Video]


def comparison_page(folders: Sequence[Path]) -> str:
    runs = dict(zip(_names(folders), map(_read, folders), strict=True))

    def table(columns: list[dict[str, Any]]) -> dict[str, list[Any]]:
        return {key: [each.get(key) for each in columns] for column in columns for key in column}

    settings = table([run.settings for run in runs.values()])
    titles = titles_of([row for run in runs.values() for row in run.rows])
    charts = [
        chart(title, {name: (run.rows, key) for name, run in runs.items()}, log=log)
        for key, (title, log) in titles.items()
    ]
    return render(
        "compare.html",
        mark=MARK,
        names=list(runs),
        settings={
            key: ["" if value is None else json.dumps(value, ensure_ascii=False) for value in values]
            for key, values in settings.items()
            if key != "run.dir" and any(value != values[0] for value in values)
        },
        figures=table([run.figures for run in runs.values()]),
        charts=[each for each in charts if each],
        clips=side_by_side([run.videos for run in runs.values()]),
    )


def _names(folders: Sequence[Path]) -> list[str]:
    """Each path less what all have in common."""
    paths = [folder.resolve() for folder in folders]
    if len(set(paths)) < len(paths):
        raise UsageError(f"{max(paths, key=paths.count)} is given twice; name each run once")
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _read(folder: Path) -> _Run:
    run = RunFolder(folder)
    settings, rows = load_config(folder / "config.toml").flat(), run.metrics()
    with suppress(UsageError):  # A command may have stored other settings, and then taken no step with them.
        if checkpoint := run.latest():
            settings |= {
                key: v for key, v in checkpoint.config().flat().items() if not is_within(key, BOOKKEEPING)
            }
            settings["changed at a resume"] = "; ".join(checkpoint.history) or None
    figures: dict[str, Any] = {}
    for record in read_records(folder)[-1:]:
        figures = {"step": record["step"], **record["figures"], **record.get("counts", {})}
        settings["evaluated with"] = changes_of(record) or None
    # The newest video of each clip, which for a run that goes on is not that of its last evaluation.
    by_step = [(step, step_folder(folder, step)) for step in steps_with_videos(folder)[-1:]]
    by_step += [(figures["step"], folder / "samples")] if "step" in figures else []
    videos = {
        video.key: replace(video, note=", ".join(filter(None, [f"step {step:,}", video.note])))
        for step, place in sorted(by_step, key=lambda each: each[0])
        for video in read_videos(place)
    }
    return _Run(settings, rows, figures, list(videos.values()))
