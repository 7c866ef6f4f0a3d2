"""`examples/lab` is installed as a user would install it, and adds a format, a name and recipes."""

import ast
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from kinoloom.data_io import DatasetError, catalogue, open_dataset, tabletop
from kinoloom.data_io.cli import main as episodes
from kinoloom.train import load_config, load_policy
from kinoloom.train.cli import main as train

EXAMPLE = Path(__file__).parents[1] / "examples/lab"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    tabletop.generate(path := tmp_path_factory.mktemp("table") / "table", 6, size=16)
    return path


@pytest.fixture
def recorded(lab, table, tmp_path):
    importlib.import_module("lab.record").record(str(table), tmp_path / "recorded")
    return tmp_path / "recorded"


@pytest.fixture
def declare(tmp_path, monkeypatch):
    """Installs a package of one module, with one entry point."""

    def install(group, target, source):
        (info := tmp_path / "site/other-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: other\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[kinoloom.{group}]\nanother = {target}\n")
        (info.parent / "other.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)

    yield install
    sys.modules.pop("other", None)


def test_the_example_imports_only_public_names():
    nodes = [node for file in EXAMPLE.glob("src/*/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    ours = [each for each in nodes if isinstance(each, ast.ImportFrom) and each.module.startswith("kinoloom")]
    assert ours
    for node in ours:
        assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


def test_the_episodes_commands_take_the_format(recorded, table, tmp_path, capsys):
    named = [str(recorded), "--name", "lab_arm"]
    assert episodes(["inspect", *named, "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"format": "lab", "episodes": 6}.items()
    assert episodes(["stats", *named, "--out", str(tmp_path / "stats.json")]) == 0
    actions = np.concatenate([episode.actions for episode in open_dataset(table)])
    mean = json.loads((tmp_path / "stats.json").read_text())["norm_stats"]["targets"]["mean"]
    assert mean == pytest.approx(actions.mean(0, np.float64))

    assert episodes(["convert", *named, str(tmp_path / "out"), "--to", "lerobot", "--workers", "2"]) == 0
    converted = open_dataset(tmp_path / "out")
    assert converted.fps == 10 and converted[5].task == open_dataset(table)[5].task
    assert np.array_equal(np.concatenate([episode.actions for episode in converted]), actions)

    assert episodes(["check", *named, "--workers", "1"]) == 0
    os.truncate(recorded / "run4/front.npy", 500)
    assert episodes(["check", *named, "--workers", "2"]) == 1
    assert "run4/front.npy cannot be read" in capsys.readouterr().out


def test_the_format_opens_at_a_url(recorded):
    store = fsspec.filesystem("memory")
    store.put(str(recorded), "/lab/recorded", recursive=True)
    far, near = open_dataset("memory://lab/recorded")[2], open_dataset(recorded)[2]
    assert np.array_equal(far.frames("front", [3, -1]), near.frames("front", [3, -1]))
    store.rm("/lab", recursive=True)


def test_the_recipe_resumes_on_two_ranks_with_workers(recorded, tmp_path, capsys):
    def words(run, steps, *more):
        settings = [f"data.path={recorded}", f"run.dir={tmp_path / run}", f"train.steps={steps}", *more]
        return ["--config", str(EXAMPLE / "cloning.toml"), *(f"--set={each}" for each in settings)]

    def losses(run):
        rows = (tmp_path / run / "metrics.jsonl").read_text().splitlines()
        return [json.loads(row)["loss"] for row in rows]

    assert train([*words("whole", 30), "--nproc=1"]) == train([*words("parts", 10), "--nproc=1"]) == 0
    command = [sys.executable, "-m", "kinoloom.train", *words("parts", 30, "data.workers=1"), "--nproc=2"]
    ranks = subprocess.run(command, capture_output=True, text=True)
    assert ranks.returncode == 0 and "2 ranks" in ranks.stderr and "after step 10" in ranks.stderr, ranks
    assert losses("parts") == pytest.approx(losses("whole"), abs=1e-4)
    assert np.mean(losses("whole")[-5:]) < losses("whole")[0] / 2
    assert "mean absolute error of held-out actions" in (tmp_path / "parts/report.html").read_text()

    assert train(words("whole", 40, "network.width=8")) == train(words("new", 1, "network.wdth=8")) == 2
    assert "did you mean network.width" in capsys.readouterr().err
    asked = ["--run-dir", str(tmp_path / "whole"), "--instruction", "wave", "--out", str(tmp_path / "a.mp4")]
    assert train(["sample", *asked]) == 2 and "makes no videos" in capsys.readouterr().err


@pytest.fixture
def chunking(lab, table, tmp_path):
    """A finished run of the example's policy."""
    settings = [f"data.path={table}", f"run.dir={tmp_path / 'run'}", "train.steps=40", "rollout.episodes=3"]
    assert (
        train(["--config", str(EXAMPLE / "chunking.toml"), "--nproc=1", *(f"--set={s}" for s in settings)])
        == 0
    )
    return tmp_path / "run"


def observations(episode):
    frames = episode.frames(episode.cameras[0], range(len(episode)))
    return [
        {"image": f, "state": s, "prompt": episode.task} for f, s in zip(frames, episode.state, strict=True)
    ]


def test_a_short_policy_gets_rollouts_export_and_serving(chunking, table, tmp_path, monkeypatch):
    assert len((EXAMPLE / "src/lab/policy.py").read_text().splitlines()) <= 80
    figures = json.loads((chunking / "eval.json").read_text())
    assert figures["success_rate_low"] <= figures["success_rate"] < figures["success_rate_high"]
    assert figures["action_error"] > 0 and list(chunking.glob("samples/*.mp4"))
    assert train(["export", "--run-dir", str(chunking), "--out", str(tmp_path / "out")]) == 0

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = [sys.executable, "-m", "kinoloom.train", "serve", str(tmp_path / "out"), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(
                int(found[1]) for line in server.stderr if (found := re.search(r"ws://\S+:(\d+)", line))
            )
            # Two robots at once: each connection has its own history.
            robots = [(WebsocketClientPolicy("127.0.0.1", port), load_policy(chunking)) for _ in range(2)]
            episodes = [observations(open_dataset(table)[number])[:3] for number in range(2)]
            for step in zip(*episodes, strict=True):
                for (client, policy), seen in zip(robots, step, strict=True):
                    np.testing.assert_allclose(client.infer(seen)["actions"], policy.act(seen), atol=1e-5)
        finally:
            server.terminate()


def test_a_policy_acts_on_the_sample_that_it_trains_on(chunking, table, monkeypatch):
    given, recipe_class = [], importlib.import_module("lab.policy").Chunking
    predict = recipe_class.predict
    monkeypatch.setattr(recipe_class, "predict", lambda *args: given.append(args[2]) or predict(*args))
    recipe, policy = load_config(chunking / "config.toml").build(), load_policy(chunking)
    recipe.open_data(slice(0, 0))
    recipe.load_assets(recipe.prepare(), torch.device("cpu"))
    stream, steps = recipe.samples(), set()
    for position in range(60):
        window, sample = recipe.data.training.at(position, 0), stream[position]
        *past, present = observations(open_dataset(table)[window.episode])[: window.step + 1]
        policy.reset()
        for seen in past:
            policy.observe(seen)
        policy.act(present, previous_actions=window.actions[:3], delay=2)
        batch = given.pop()
        assert "actions" not in batch and batch["task"] == [sample["task"]] and batch["delay"] == 2
        for key in ("frames", "frame_mask", "state", "embodiment", "action_dims"):
            assert np.array_equal(batch[key][0], sample[key]), key
        assert batch["previous_mask"].tolist() == [[True, True, True, False]]
        assert np.array_equal(batch["previous_actions"][0, :3], sample["actions"][:3])
        steps.add(min(window.step, 2))
    assert steps == {0, 1, 2}
    with pytest.raises(ValueError, match="previous_actions must be"):
        policy.act(present, previous_actions=window.actions[:1], delay=2)


@pytest.mark.parametrize("source", ["import absent_module", "read = detect = lambda path: 1 / 0", ""])
def test_a_broken_format_is_named_and_stops_no_other(declare, source, recorded, table, tmp_path):
    declare("formats", "other", source)
    assert open_dataset(table).notes == ()
    dataset = open_dataset(recorded)
    assert dataset.format == "lab" and "repair or uninstall other" in dataset.notes[0]
    with pytest.raises(DatasetError, match=r"is not a dataset.*another = other in kinoloom.formats fails"):
        open_dataset(tmp_path / "site")


def test_a_format_gets_an_hdf5_file_whose_layout_is_not_ours(declare, recorded, tmp_path):
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["anything"] = np.zeros(3)
    with pytest.raises(DatasetError):
        open_dataset(tmp_path / "own.h5")
    shutil.copy(recorded / "lab.json", tmp_path)
    reader = "detect = lambda path: path.suffix == '.h5'\nread = lambda path: lab.format.read(path.parent)"
    declare("formats", "other", f"import lab.format\n{reader}")
    assert open_dataset(tmp_path / "own.h5").format == "lab"


@pytest.mark.parametrize("source", ["import absent_module", "NAME = 3"])
def test_a_broken_name_stops_no_other(declare, source, lab):
    declare("datasets", "other:NAME", source)
    assert catalogue.lookup("lab_arm").fps == 10 and episodes(["download", "--list"]) == 0
    with pytest.raises(DatasetError, match="repair or uninstall other"):
        catalogue.lookup("another")


@pytest.mark.parametrize("source", ["import absent_module", "NAME = 3"])
def test_a_broken_recipe_is_one_message(declare, source, tmp_path, capsys):
    declare("recipes", "other:NAME", source)
    (tmp_path / "run.toml").write_text('recipe = "another"')
    assert train(["--config", str(tmp_path / "run.toml")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "another = other:NAME" in line and "repair or uninstall other" in line
