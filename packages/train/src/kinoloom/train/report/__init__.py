"""Writes what a run has to show: `eval.json`, `samples/` and a `report.html` that needs no other file."""

import base64
import io
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kinoloom.data_io import write_video
from kinoloom.data_io.files import write_text

from ..config import Config
from ..recipes.base import Comparison, Evaluation
from ..run_folder import RunFolder
from .charts import chart

_SHOWN_HEIGHT = 192
"""Smaller pictures are enlarged before encoding, so that 4:2:0 colour does not smear them."""

_STRIP_FRAMES = 9

_OWN_METRICS = {"step", "step_s", "loss", "held_out_loss", "lr", "grad_norm", "dropped", "skipped"} | {
    "data_wait",
    "tokens_per_s",
    "flops_per_s",
    "peak_memory_gb",
}
"""The trainer's. Any others are the recipe's, and get a chart each."""


def write_results(
    config: Config, evaluation: Evaluation, step: int, parameters: int, skipped: Counter[str]
) -> None:
    folder = config.run.dir
    figures = {name: f.value if math.isfinite(f.value) else None for name, f in evaluation.figures.items()}
    causes = {"skipped": dict(skipped.most_common())} if skipped else {}
    write_text(folder / "eval.json", json.dumps({"step": step, **figures, **causes}, indent=2) + "\n")

    paths = [
        folder / "samples" / f"held-out-{number:02d}.mp4" for number in range(len(evaluation.comparisons))
    ]
    samples = [_write_sample(path, each) for path, each in zip(paths, evaluation.comparisons, strict=True)]
    for stale in set(folder.glob("samples/held-out-*.mp4")) - set(paths):
        stale.unlink()

    rows = RunFolder(folder).metrics()
    measures = {name: None for row in rows for name in row if name not in _OWN_METRICS}
    charts = [
        chart("Loss", rows, {"loss": "training", "held_out_loss": "held out"}, log=True),
        *(chart(name.replace("_", " ").capitalize(), rows, {name: ""}) for name in measures),
        chart("Learning rate", rows, {"lr": ""}),
        chart("Gradient norm", rows, {"grad_norm": ""}, log=True),
        chart("Share of a step spent waiting for data", rows, {"data_wait": ""}),
        chart("Tokens per second", rows, {"tokens_per_s": ""}),
        chart("Model FLOP/s", rows, {"flops_per_s": ""}),
        chart("Peak memory of a rank, in GB", rows, {"peak_memory_gb": ""}),
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True
    )
    page = templates.get_template("page.html").render(
        config=config,
        step=step,
        parameters=parameters,
        minutes=sum(row.get("step_s", 0) for row in rows) / 60,
        figures=evaluation.figures,
        charts=[each for each in charts if each],
        samples=samples,
        caption=evaluation.caption,
        skipped=skipped.most_common(),
    )
    write_text(folder / "report.html", page)


def _write_sample(path: Path, comparison: Comparison) -> dict[str, Any]:
    """The video has the sample on the left and the truth on the right, so the two cannot drift apart."""
    films = [film for film in (comparison.sampled, comparison.true) if film is not None]
    length, height = films[0].shape[:2]
    zoom = math.ceil(_SHOWN_HEIGHT / height)
    pair = np.concatenate(films, axis=2).repeat(zoom, axis=1).repeat(zoom, axis=2)
    write_video(path, pair, comparison.fps)
    picks = np.linspace(0, length - 1, min(length, _STRIP_FRAMES)).round().astype(int)
    shrink = max(height // _SHOWN_HEIGHT, 1)
    return {
        "title": comparison.title,
        "note": comparison.note,
        "video": _data_url("video/mp4", path.read_bytes()),
        "strips": {
            label: _png(np.concatenate(film[picks], axis=1), shrink)
            for label, film in zip(comparison.labels, films, strict=False)
        },
    }


def _png(pixels: NDArray[np.uint8], shrink: int) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).reduce(shrink).save(buffer, "PNG")
    return _data_url("image/png", buffer.getvalue())


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
