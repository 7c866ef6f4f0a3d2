"""A run's `report.html`, which is kept current while it trains."""

from __future__ import annotations

import io
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from kinoloom.data_io.sampling import evenly
from kinoloom.runtime.files import remove, write_text

from ..checkpoint.run_folder import RunFolder
from ..config import Config
from .charts import chart, titles_of
from .evaluations import add_record, changes_of, read_records, record_of
from .page import render
from .videos import (
    SHOWN_HEIGHT,
    data_url,
    read_videos,
    side_by_side,
    step_folder,
    steps_with_videos,
    write_videos,
)

if TYPE_CHECKING:
    from ..recipes.base import Comparison, Evaluation

_STRIP_FRAMES = 9
_SHOWN_STEPS = 5
"""The page holds the videos of at most this many steps, from the first to the newest. `samples/` has all."""

_REFRESH_S, _REFRESH_SHARE = 15.0, 0.01
"""The page is written this often, unless that would take more than this share of the time."""


class Report:
    """The page, the videos and the evaluations of a run. Only one rank may write them."""

    def __init__(
        self,
        config: Config,
        trained_with: Config,
        history: Sequence[str],
        parameters: int,
        skipped: Counter[str],
    ) -> None:
        """The command has `config`. The newest steps had `trained_with`, after the changes of `history`."""
        self._config, self._trained_with, self._history = config, trained_with, history
        self._parameters, self._skipped = parameters, skipped
        self._folder, self._step, self._due = config.run.dir, 0, 0.0
        self._out = config.run.dir

    @contextmanager
    def live(self, step: int) -> Iterator[None]:
        """The context of the steps after `step`, during which the page reloads itself."""
        for later in steps_with_videos(self._folder):
            if later > step:
                remove(step_folder(self._folder, later))
        self.refresh(step)
        try:
            yield
        finally:
            if self._step < self._config.train.steps:
                with suppress(OSError):
                    self._write("stopped")

    def refresh(self, step: int) -> None:
        """Write the page if it is due. One that cannot be written does not stop the run."""
        self._step = step
        if (began := time.monotonic()) >= self._due:
            with suppress(OSError):
                self._write("training")
            self._due = began + max(_REFRESH_S, (time.monotonic() - began) / _REFRESH_SHARE)

    def add_videos(self, step: int, comparisons: Sequence[Comparison]) -> None:
        if comparisons:
            write_videos(step_folder(self._folder, step), comparisons)
            self._due = 0.0
            self.refresh(step)

    def finish(self, step: int, evaluation: Evaluation, out: Path) -> None:
        """Record an evaluation in the folder `out`, and write its videos and the page with all of it."""
        self._out = out
        out.mkdir(parents=True, exist_ok=True)
        record = record_of(
            step, evaluation, self._config, self._trained_with, dict(self._skipped.most_common())
        )
        add_record(out, record)
        videos = write_videos(out / "samples", evaluation.comparisons)
        self._step = step
        samples = list(zip(videos, map(_strips, evaluation.comparisons), strict=True))
        self._write(
            "evaluated",
            figures={name: evaluation.figures[name] for name in self._of_all(evaluation.figures)},
            tables={"members": self._by_member(record["figures"])} | record["tables"],
            counts={name: record["counts"][name] for name in self._of_all(record["counts"])},
            changes=changes_of(record),
            samples=samples,
            caption=evaluation.caption,
        )

    def _of_all(self, names: Iterable[str]) -> list[str]:
        """The names that are not those of one member of the mixture, which end in /MEMBER."""
        return [name for name in names if name.partition("/")[2] not in self._config.data.mix]

    def _by_member(self, figures: Mapping[str, object]) -> list[dict[str, object]]:
        of_all = self._of_all(figures)
        pairs = [name.split("/", 1) for name in figures if name not in of_all]
        return [
            {"member": member} | {name: figures.get(f"{name}/{member}") for name, _ in pairs}
            for member in dict.fromkeys(member for _, member in pairs)
        ]

    def _write(self, state: str, **results: object) -> None:
        rows = RunFolder(self._folder).metrics()
        records = read_records(self._out)
        charts = [
            chart(title, {"training": (rows, "loss"), "held out": (rows, "held_out_loss")}, log=log)
            if name == "loss"
            else chart(title, {"": (rows, name)}, log=log)
            for name, (title, log) in titles_of(rows).items()
            if name != "held_out_loss"
        ]
        steps = evenly(steps_with_videos(self._folder), _SHOWN_STEPS)
        page = render(
            "run.html",
            config=self._config,
            trained_with=self._trained_with,
            history=self._history,
            evaluations=[(each, changes_of(each)) for each in records],
            figure_names=self._of_all({name: None for each in records for name in each["figures"]}),
            state=state,
            refresh_s=round(_REFRESH_S) if state == "training" else None,
            step=self._step,
            parameters=self._parameters,
            minutes=sum(row.get("step_s", 0) for row in rows if row["step"] <= self._step) / 60,
            charts=[each for each in charts if each],
            steps=[f"step {step:,}" for step in steps],
            clips=side_by_side([read_videos(step_folder(self._folder, step)) for step in steps]),
            skipped=self._skipped.most_common(),
            **results,
        )
        write_text(self._out / "report.html", page)


def _strips(comparison: Comparison) -> dict[str, str]:
    """For each of its videos, a picture of some frames in a row."""
    strips = {}
    for label, video in zip(comparison.labels, (comparison.sampled, comparison.true), strict=True):
        if video is not None:
            buffer, picks = io.BytesIO(), evenly(range(len(video)), _STRIP_FRAMES)
            strip = Image.fromarray(np.concatenate(video[picks], axis=1))
            strip.reduce(max(video.shape[1] // SHOWN_HEIGHT, 1)).save(buffer, "PNG")
            strips[label] = data_url("image/png", buffer.getvalue())
    return strips
