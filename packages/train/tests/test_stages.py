"""A run that starts from another's weights, and one that keeps some of them fixed."""

import json
import shutil
import tarfile
from copy import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_recipe
from torch import nn

from kinoloom.data_io import open_dataset, tabletop
from kinoloom.train import load_policy
from kinoloom.train.checkpoint.run_folder import RunFolder
from kinoloom.train.checkpoint.tensors import read_weights
from kinoloom.train.cli import main

STILL = ("optim.lr=1e-20", "train.steps=1")

POLICY = """
recipe = "visuomotor"
run.dir = "run"
cache.dir = "cache"
data = { path = %s, size = [16, 16], held_out = 0.25 }
train = { steps = 3, batch_size = 4 }
ema.decay = 0.5
eval = { clips = 4, videos = 0 }
rollout.episodes = 0
"""


def weights(run, *, ema=False):
    return dict(read_weights(RunFolder(run).latest(), ema=ema))


def assets(run):
    return RunFolder(run).latest().assets()


def beside(project, name):
    other = copy(project)
    other.run = project.run.with_name(name)
    return other


@pytest.fixture
def normed(monkeypatch):
    """Gives the toy a batch norm before its head."""

    def build(self, assets, device):
        model = toy_recipe.Net()
        model.blocks.append(nn.BatchNorm1d(toy_recipe.WIDTH))
        return model

    monkeypatch.setattr(toy_recipe.ToyRecipe, "build_model", build)


def test_a_run_starts_from_the_averaged_weights_and_resumes_without_them(toys):
    first, second, unbroken = toys("first"), toys("second"), toys("unbroken")
    assert main(first.words()) == 0
    start = f"train.from={first.run}"
    for source, name in ((first.run, "a"), (first.run / "checkpoints/step-00000012", "b")):
        still = toys(name)
        assert main(still.words(f"train.from={source}", *STILL)) == 0
        torch.testing.assert_close(weights(still.run), weights(first.run, ema=True))
        assert still.figures()["again"] == pytest.approx(first.figures()["again"])
    assert main(unbroken.words(start)) == main(second.words(start, "train.steps=6")) == 0
    shutil.rmtree(first.run)
    assert main(second.words(start)) == 0
    second.assert_curves_of(unbroken)


def test_a_source_that_cannot_serve_is_refused(toys, finished, project, refused, tmp_path):
    first, second = toys("first"), toys("second")
    assert main(first.words("train.steps=1")) == 0
    assert "does not exist" in refused(second.words(f"train.from={tmp_path / 'absent'}"))
    assert "holds no checkpoint" in refused(second.words(f"train.from={tmp_path}"))
    assert "holds no checkpoint" in refused(second.words(f"train.from={first.config}"))
    assert "this run itself" in refused(first.words(f"train.from={first.run}"))
    assert 'recipe was "wan_i2v"' in refused(second.words(f"train.from={finished.run}"))
    assert "other frozen weights" in refused(second.words(f"train.from={first.run}", "toy.base_seed=1"))
    assert "model.dim was 24 and is now 36" in refused(
        project.words(f"train.from={finished.run}", "model.dim=36")
    )
    assert main(second.words("train.steps=1")) == 0
    assert "train.from was unset" in refused(second.words(f"train.from={first.run}"))


def test_the_codec_comes_along_and_the_datas_record_is_new(finished, project, refused, tmp_path):
    words = project.words(f"train.from={finished.run}", "train.steps=1", "sampling.clips=0", "eval.videos=0")
    assert "trained on" in refused([*words, "--set=data.held_out=0.5"])
    assert main([*words, "--set=run.seed=5"]) == 0
    assert assets(project.run) == assets(finished.run)

    assert main([*words, f"--set=run.dir={tmp_path / 'all'}", "--set=data.held_out=0"]) == 0
    record = json.loads(assets(tmp_path / "all")["data.json"])["members"][""]
    assert record["held_out"] == record["unused"] == []

    tabletop.generate(tmp_path / "more", 4, size=32, seed=3)
    words += [f"--set=data.path={tmp_path / 'more'}", f"--set=run.dir={tmp_path / 'other'}"]
    assert main(words) == main([*words, "--set=train.steps=2"]) == 0
    then, now = assets(finished.run), assets(tmp_path / "other")
    assert now["codec.safetensors"] == then["codec.safetensors"] and now["data.json"] != then["data.json"]


def test_a_policys_export_brings_its_normalization_to_other_data(project, dataset, refused, tmp_path):
    project.config.write_text(POLICY % json.dumps(str(dataset)))
    export, more, run = tmp_path / "export", tmp_path / "more", tmp_path / "second"
    assert main(project.words()) == main(["export", "--run-dir", str(project.run), "--out", str(export)]) == 0
    tabletop.generate(more, 4, size=32, seed=3)
    stage = (f"train.from={export}", f"data.path={more}", "train.freeze=['encoder']", *STILL)
    assert "train.from takes" in refused(
        project.words(*stage, f"run.dir={run}", "data.action=['action[0:1]']")
    )
    assert main(project.words(*stage, f"run.dir={run}")) == 0
    episode = open_dataset(more)[0]
    seen = {
        "image": episode.frames(episode.dataset.cameras[0], [0])[0],
        "state": episode.state[0],
        "prompt": "go",
    }
    np.testing.assert_allclose(load_policy(run).act(seen), load_policy(export).act(seen), atol=1e-6)
    assert main(project.words(*stage, f"run.dir={run}", "train.steps=2")) == 0


def test_what_the_source_trained_on_is_not_held_out_once_episodes_are_added(project, tmp_path, capsys):
    def held_out(name, count, seed, *settings):
        tabletop.generate(tmp_path / name, count, size=16, seed=seed)
        run = tmp_path / f"run-{name}"
        assert main(project.words(f"data.path={tmp_path / name}", f"run.dir={run}", *STILL, *settings)) == 0
        return set(json.loads(assets(run)["data.json"])["members"][""]["held_out"])

    project.config.write_text(POLICY % '"unused"')
    first, stage = held_out("few", 4, 0), (f"train.from={tmp_path / 'run-few'}", "data.held_out=0.75")
    later = held_out("more", 8, 0, *stage)
    assert later - first and later <= first | {4, 5, 6, 7} and "other data" not in capsys.readouterr().err
    assert len(held_out("other", 8, 3, *stage)) == 6 and "other data" in capsys.readouterr().err


def test_a_run_of_the_first_release_can_be_started_from(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    old, new = tmp_path / "run", tmp_path / "new"
    settings = (f"train.from={old}", f"run.dir={new}", "version=2", *STILL)
    assert main(["--config", str(old / "config.toml"), *(f"--set={each}" for each in settings)]) == 0
    torch.testing.assert_close(weights(new), weights(old, ema=True))


def test_frozen_parts_stay_fixed_and_are_stored(toys, normed, refused):
    first, second = toys("first"), toys("second")
    assert main(first.words()) == 0
    words = second.words(
        f"train.from={first.run}", "train.freeze=['blocks.1', 'blocks.4']", "optim.weight_decay=1"
    )
    assert main([*words, "--set=train.steps=4"]) == main(words) == 0
    shutil.move(first.run, first.run.with_name("moved"))
    before = weights(first.run.with_name("moved"), ema=True)
    for after in (weights(second.run), weights(second.run, ema=True)):
        fixed = {name for name in before if torch.equal(before[name], after[name])}
        assert fixed == {name for name in before if name.startswith(("blocks.1.", "blocks.4."))}
    figure = second.figures()["again"]
    assert main(["eval", "--run-dir", str(second.run)]) == 0
    assert second.figures()["again"] == figure
    assert "its parts are: blocks, head" in refused(toys("a").words("train.freeze=['block']"))
    assert "nothing to train" in refused(toys("b").words("train.freeze=['blocks', 'head']"))


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_a_second_stage_is_alike_on_two_ranks(finished, project, forker, strategy):
    stage = (f"train.from={finished.run}", "train.freeze=['blocks.0', 'patch_embedding']", "train.steps=3")
    stage += ("sampling.clips=0", "eval.videos=0", "ema.decay=0.5", f"parallel.strategy={strategy}")
    alone = beside(project, "alone")
    assert main(project.words(*stage, f"run.dir={alone.run}")) == 0
    forker.run(2, project.words(*stage))
    project.assert_curves_of(alone)
    before, after = weights(finished.run), weights(project.run, ema=True)
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("blocks.0."))


def test_the_average_covers_running_statistics_as_pytorchs_does(toys, normed):
    toy = toys("a")
    assert main(toy.words("ema.decay=0", "train.steps=11")) == 0  # A checkpoint with no average of them.
    before = weights(toy.run)["blocks.4.running_mean"]
    assert main(toy.words()) == 0
    after, average = (weights(toy.run, ema=ema)["blocks.4.running_mean"] for ema in (False, True))
    expected = [before.clone()]
    torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)(expected, [after], 1)
    torch.testing.assert_close(average, expected[0])
    assert not torch.allclose(average, after)
    figure = toy.figures()["again"]
    assert main(["eval", *toy.words()]) == 0
    assert toy.figures()["again"] == figure
