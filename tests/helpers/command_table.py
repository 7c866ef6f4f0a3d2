"""Every command: how it is called, what it reads and writes, and how to know its right result."""

import json
import tomllib
from collections.abc import Callable
from dataclasses import dataclass

import safetensors.numpy

import fastdecode
from kinoloom import norm_stats
from kinoloom.data_io import check_dataset, open_dataset
from kinoloom.train import load_config

MARKUP = '</script><img src=x onerror=alert(1)>\x1b[2J取って & "put"'
"""The stock dataset's instruction."""

STOCK = "--config {stock}/config.toml --set data.path={input}"
CACHE = "--set cache.dir={cache}"


@dataclass(frozen=True)
class Row:
    command: str
    arguments: str
    reads: str | None
    """The kind of input, by its name in the stock."""
    writes: str | None
    """The suffix of the file, "" for a folder, or None if it writes no more than a cache."""
    right: Callable[..., object]
    """Given the output's path and the `Outcome`."""
    prints: bool = False
    resumes: bool = False
    """A failure may leave whole pieces for the next try."""
    in_place: bool = False
    """Its output goes into its input."""
    reads_any_file: bool = False


def _episodes(count):
    return lambda out, _: len(open_dataset(out)) == count and not check_dataset(open_dataset(out)).faults


def _says(text):
    return lambda _, outcome: text in outcome.printed + outcome.said


def _reported(out, outcome):
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "&lt;/script&gt;&lt;img src=x" in page and "取って &amp;" in page
    return json.loads((out / "eval.json").read_text())["step"] == 2 and "held_out_loss" in outcome.printed


def _filled_in(out, _):
    return len(open_dataset(load_config(out).data.path)) == 4 and tomllib.loads(out.read_text("utf-8"))


def _tensors(pattern, count):
    return lambda out, _: len([safetensors.numpy.load_file(each) for each in out.glob(pattern)]) >= count


ROWS = [
    Row("episodes inspect", "{input}", "dataset", None, _says(r">\x1b[2J取って"), prints=True),
    Row("episodes check", "{input}", "dataset", None, _says("no faults in 4 episodes"), prints=True),
    Row("episodes view", "{input} --port 0", "dataset", None, _says("http://127.0.0.1:"), prints=True),
    Row(
        "episodes stats",
        "{input} --all-columns --out {output}",
        "dataset",
        ".json",
        lambda out, _: len(norm_stats.load(out)) >= 3,
        prints=True,
    ),
    Row(
        "episodes score",
        "{input} --out {output}",
        "dataset",
        ".csv",
        lambda out, _: len(out.read_text("utf-8").splitlines()) == 1 + 4,
    ),
    Row(
        "episodes curate",
        "{input} --out {output}",
        "dataset",
        ".toml",
        lambda out, _: open_dataset(out).cameras,
    ),
    Row("episodes convert", "{input} {output}", "dataset", "", _episodes(4), resumes=True),
    Row(
        "episodes download",
        "file://{input} {output}",
        "dataset",
        "",
        _episodes(4),
        resumes=True,
        reads_any_file=True,
    ),
    Row("episodes pack", "{input} {output} --image-size stored", "demos", "", _episodes(1), resumes=True),
    Row("episodes generate", "{output} --episodes 2 --size 16", None, "", _episodes(2)),
    Row("train", f"{STOCK} --set run.dir={{output}}", "dataset", "", _reported, prints=True, resumes=True),
    Row("train init", "{input} --out {output}", "dataset", ".toml", _filled_in),
    Row(
        "train preview",
        f"{STOCK} {CACHE} --samples 2 --out {{output}}",
        "dataset",
        "",
        lambda out, _: "取って &amp;" in (out / "index.html").read_text("utf-8"),
    ),
    Row("train plan", "--config {input}", "config.toml", None, _says("arameters"), prints=True),
    Row(
        "train cache",
        f"{STOCK} --set cache.latents=true --set cache.latents_dir={{output}}",
        "dataset",
        "",
        _tensors("*/*/*/*.safetensors", 4),
        resumes=True,
    ),
    Row("train export", "--run-dir {input} --out {output}", "run", "", _tensors("*.safetensors", 2)),
    Row(
        "train eval",
        f"--run-dir {{input}} {CACHE}",
        "run",
        "",
        _reported,
        prints=True,
        resumes=True,
        in_place=True,
    ),
    Row(
        "train sample",
        "--run-dir {input} --image {stock}/image.png --instruction 取って --out {output}",
        "run",
        ".mp4",
        lambda out, _: len(fastdecode.VideoReader(out)) == 5,
    ),
    Row(
        "train compare",
        "{input} --out {output}",
        "run",
        ".html",
        lambda out, _: "<video" in out.read_text("utf-8"),
    ),
    Row("train serve", "{input} --port 0", "policy", None, _says("ws://127.0.0.1:")),
]


class Call:
    """A row's command in a scene, on a copy of its input. Both paths can be changed."""

    def __init__(self, row, scene, name=None):
        self.row, self._scene = row, scene
        self.input = scene.take(row.reads, name) if row.reads else None
        self.output = self.input if row.in_place else scene.outputs / f"{name or 'result'}{row.writes or ''}"
        if row.in_place:
            (self.input / "report.html").unlink()

    @property
    def words(self):
        scene = self._scene
        paths = {"input": self.input, "output": self.output, "stock": scene.stock, "cache": scene.cache}
        return [word.format(**paths) for word in f"{self.row.command} {self.row.arguments}".split()]

    def run(self, **conditions):
        return self._scene.run(self.words, **conditions)

    def succeeded(self, outcome):
        assert outcome.status == 0, outcome.said
        assert self.row.right(self._scene.home / self.output, outcome), outcome

    def succeeds(self, **conditions):
        self.succeeded(self.run(**conditions))
