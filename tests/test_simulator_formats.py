"""Every command on raw RLBench demonstrations, their packages and LIBERO folders."""

import json
from pathlib import Path

import numpy as np
import pytest
from simulators import Simulator, write_libero

from kinoloom import norm_stats
from kinoloom.data_io import open_dataset
from kinoloom.data_io.cli import main as episodes
from kinoloom.data_io.viewing.content import Content
from kinoloom.train.cli import main as train

ROOT = Path(__file__).parents[1]
SIZE = (16, 16)


@pytest.fixture(scope="module", params=["rlbench", "rlbench-packages", "libero"])
def dataset(request, tmp_path_factory):
    """Each has two tasks, whose objects give states of different widths."""
    folder = tmp_path_factory.mktemp("simulator")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        if request.param == "libero":
            path = write_libero(folder / "data/suite", SIZE)
        else:
            path = folder / "data/raw"
            for number in range(3):
                place, options = path / f"task{number % 2}/episode{number}", {"objects": 1 + number % 2}
                Simulator.write(place, 10 + 2 * number, arms=2, size=SIZE, cameras=["front"], **options)
        if request.param == "rlbench-packages":
            assert episodes(["pack", str(path), str(folder / "data/packed"), "--image_size", "stored"]) == 0
            path = folder / "data/packed"
        dataset = open_dataset(path)
        assert dataset.format == request.param
        yield dataset


def test_check(dataset, capsys):
    assert episodes(["check", str(dataset.path)]) == 0, capsys.readouterr().out


def test_stats(dataset, tmp_path):
    assert episodes(["stats", str(dataset.path), "--out", str(tmp_path / "stats.json")]) == 0
    name = dataset.action_columns[0]
    values = np.concatenate([episode.column(name) for episode in dataset]).astype(np.float64)
    assert norm_stats.load(tmp_path / "stats.json")[name].mean == pytest.approx(values.mean(axis=0))


def test_convert(dataset, tmp_path):
    rate = [] if dataset.fps else ["--fps=10"]
    assert episodes(["convert", str(dataset.path), str(tmp_path / "out"), "--workers", "1", *rate]) == 0
    for theirs, ours in zip(open_dataset(tmp_path / "out"), dataset, strict=True):
        assert (theirs.task, len(theirs.cameras)) == (ours.task, len(ours.cameras))
        assert theirs.actions == pytest.approx(ours.actions)
        assert theirs.state == pytest.approx(ours.state)


def test_view(dataset):
    content = Content(dataset)
    shown = content.episode(0)
    keyframes, streams = {
        "rlbench": ([5, 7, 9], ["front", "front depth"]),
        "rlbench-packages": ([1, 2], ["front"]),
        "libero": ([], ["agentview_image", "robot0_eye_in_hand_image"]),
    }[dataset.format]
    assert (shown["errors"], shown["keyframes"]) == ([], keyframes)
    assert [stream["name"] for stream in shown["streams"]] == streams
    assert all(content.pictures(0, number, 0)[4:6] == b"\xff\xd8" for number in range(len(streams)))


def test_train(dataset, tmp_path):
    settings = [f"data.path={dataset.path}", f"run.dir={tmp_path / 'run'}", f"cache.dir={tmp_path / 'cache'}"]
    settings += ["data.size=[16,16]", "data.frames=5", "model.num_layers=1", "codec.clips=8", "eval.clips=1"]
    settings += ["train.steps=3", "train.batch_size=2", "optim.warmup_steps=1", "data.fps=none"]
    words = [word for each in settings for word in ("--set", each)]
    assert train(["--config", str(ROOT / "wan_i2v.toml"), "--nproc", "1", *words]) == 0
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert np.isfinite([row["loss"] for row in rows if "loss" in row]).sum() == 3
