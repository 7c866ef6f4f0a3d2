"""Flipped bits, zeros, cuts and missing files, in runs and in exports."""

import json
import logging
import random
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from pipelines import random_pipeline
from safetensors.torch import load_file

from kinoloom.data_io import open_dataset
from kinoloom.models.pretrained import TensorFiles, WeightsError, write_lora
from kinoloom.train import TrainError, load_config, load_policy
from kinoloom.train.checkpoint.run_folder import RunFolder
from kinoloom.train.checkpoint.tensors import read_weights
from kinoloom.train.cli import main

COMMON = """
run.dir = "run"
cache = { dir = "cache", frames_gb = 0.01 }
data = { path = %s, size = [16, 16], held_out = 0.25, frames = 3 }
train = { steps = 4, batch_size = 2 }
optim = { kind = "sgd", lr = 0.1, momentum = 0 }
checkpoint = { every = 2, keep = 3, asynchronous = false }
eval = { clips = 1, videos = 0, videos_every = 0 }
"""
RECIPES = {
    "wan_t2v": """
model = { dim = 12, ffn_dim = 8, num_heads = 1, num_layers = 1 }
codec = { channels = 2, stride = [2, 4, 4], clips = 4 }
sampling = { steps = 1, clips = 0 }
""",
    "visuomotor": """
encoder = { width = 8, dilations = [1], stride = 4, keypoints = 2 }
head = { width = 8, depth = 1 }
actions.chunk = 1
rollout.episodes = 0
""",
}


@pytest.fixture(autouse=True)
def unlogged():
    """pytest would keep the two records that PyTorch logs for each tensor."""
    logging.disable(logging.INFO)
    yield
    logging.disable(logging.NOTSET)


def damage(path, kind, rng):
    content = bytearray(path.read_bytes())
    at = rng.randrange(len(content) or 1)
    if kind == "missing" or not content:
        return path.unlink()
    if kind == "bit":
        content[at] ^= 1 << rng.randrange(8)
    elif kind == "zeros":
        at = next(place for place in range(at, -1, -1) if content[place])
        span = slice(at, at + rng.choice([1, 16, 65536]))
        content[span] = bytes(len(content[span]))
    else:
        del content[at:]
    path.write_bytes(content)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights(run):
    return {name: each.tolist() for name, each in read_weights(RunFolder(run).latest(), ema=False)}


class Bench:
    """A finished run and its export, which `restore` puts back, and all that can be done with them."""

    def __init__(self, folder, recipe, dataset):
        self.work, self._kept = folder / "work", folder / "kept"
        self.run, self.export, self._out = self.work / "run", self.work / "export", self.work / "out"
        self.work.mkdir(parents=True)
        text = f'recipe = "{recipe}"' + COMMON % json.dumps(str(dataset)) + RECIPES[recipe]
        self._is_policy, self._config = recipe == "visuomotor", self.work / "tiny.toml"
        self._config.write_text(text.replace(", frames = 3", "") if self._is_policy else text)
        self._cache = f"--set=cache.dir={folder / 'cache'}"
        assert main(["--config", str(self._config), self._cache]) == 0
        assert main(["export", "--run-dir", str(self.run), "--out", str(self.export)]) == 0
        shutil.copytree(self.work, self._kept)
        episode = open_dataset(dataset)[0]
        image = episode.frames(episode.cameras[0], [0])[0]
        self._seen = {"image": image, "state": episode.state[0], "instruction": episode.task}
        self.uses = ["resume", "resume from its config", "eval", "export"]
        self.uses += ["load the run", "load the export"] if self._is_policy else ["sample"]
        self.expected = {}
        for use in self.uses:
            self.restore()
            self.expected[use] = self.result(use)

    def restore(self):
        shutil.rmtree(self.work)
        shutil.copytree(self._kept, self.work)

    def result(self, use):
        """What a use gives, or None if it is refused."""
        if use.startswith("load"):
            try:
                return (
                    load_policy(self.run if use == "load the run" else self.export).act(self._seen).tolist()
                )
            except TrainError:
                return None
        run, video = ["--run-dir", self.run], self._out / "a.mp4"
        words, read = {
            "resume": (["--config", self._config, self._cache, "--set=train.steps=5"], self._resumed),
            "resume from its config": (
                ["--config", self.run / "config.toml", "--set=train.steps=5"],
                self._resumed,
            ),
            "eval": (["eval", *run], (self.run / "eval.json").read_text),
            "export": (["export", *run, "--out", self._out], lambda: contents(self._out)),
            "sample": (["sample", *run, "--instruction=go", "--out", video], video.read_bytes),
        }[use]
        if status := main([str(word) for word in words]):
            assert status == 2 and not self._out.exists()
        return None if status else read()

    def _resumed(self):
        return weights(self.run), (self.run / "eval.json").read_text(), load_config(self.run / "config.toml")


@pytest.mark.parametrize(("recipe", "count"), [("wan_t2v", 50), ("visuomotor", 150)])
def test_random_damage_gives_the_right_result_or_a_refusal(tmp_path, dataset, capsys, recipe, count):
    bench, rng, outcomes = Bench(tmp_path, recipe, dataset), random.Random(0), Counter()
    assert None not in bench.expected.values()
    for _ in range(count):
        bench.restore()
        use, kind = rng.choice(bench.uses), rng.choice(["bit", "zeros", "cut", "missing"])
        folder = bench.export if use == "load the export" else bench.run
        name = rng.choice(sorted(contents(folder)))
        damage(folder / name, kind, rng)
        stored = [contents(each) for each in bench.run.glob("checkpoints/*")]
        capsys.readouterr()

        result, case = bench.result(use), (use, kind, name)
        if result is None:
            needed = ("config.toml",) if "resume" in use else ("config.toml", "checkpoints/step-00000004")
            said = capsys.readouterr().err
            assert folder == bench.export or name.startswith(needed) or "format version" in said, case
            assert use.startswith("load") or str(folder) in said.splitlines()[-1], (case, said)
        else:
            assert result == bench.expected[use], case
        left = [contents(each) for each in bench.run.glob("checkpoints/*")]
        assert all(each in left for each in stored), case
        outcomes[result is None] += 1
    assert min(outcomes[True], outcomes[False]) > count / 10


def tensor_file(run, step, rank=0):
    (path,) = run.glob(f"checkpoints/step-{step:08d}/tensors/__{rank}_*.distcp")
    return path


def flip_a_weight(path):
    """The bit lies in the numbers of the first tensor, where PyTorch notices nothing."""
    content = bytearray(path.read_bytes())
    header = content.index(b"archive/data/0") - 30
    names = sum(int.from_bytes(content[header + at : header + at + 2], "little") for at in (26, 28))
    content[header + 30 + names] ^= 1
    path.write_bytes(content)


def test_a_resume_falls_back_and_keeps_the_damaged_checkpoint_aside(toys, refused, capsys):
    whole, toy = toys("whole"), toys("toy")
    assert main(whole.words()) == main(toy.words("train.steps=8", "checkpoint.keep=2")) == 0
    flip_a_weight(tensor_file(toy.run, 8))
    damaged = contents(toy.run / "checkpoints/step-00000008")
    message = refused(["eval", *toy.words()])
    assert "step-00000008 is damaged (tensors/" in message and message.endswith("--step another of: 4")
    assert main(["eval", *toy.words(), "--step=4"]) == 0

    assert main(toy.words("checkpoint.every=0", "checkpoint.keep=2")) == 0
    assert "so the run goes back to step 4" in capsys.readouterr().err
    assert toy.saved() == [4, 12] and toy.curve() == whole.curve() and toy.figures() == whole.figures()
    assert contents(toy.run / "checkpoints/damaged-1-step-00000008") == damaged


def test_a_run_with_no_sound_checkpoint_is_not_begun_anew(toys, refused):
    toy = toys("a")
    assert main(toy.words("train.steps=4")) == 0
    flip_a_weight(tensor_file(toy.run, 4))
    before = contents(toy.run)
    assert "the run has no sound one" in refused(toy.words())
    assert "is damaged" in refused(toys("b").words(f"train.from={toy.run}"))
    assert contents(toy.run) == before


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_set_aside(toys, refused, monkeypatch):
    def forbidden(path, *given, original=Path.open, **named):
        if path == locked:
            raise PermissionError(13, "Permission denied", str(path))
        return original(path, *given, **named)

    toy = toys("a")
    assert main(toy.words("train.steps=8")) == 0
    locked = tensor_file(toy.run, 8)
    monkeypatch.setattr(Path, "open", forbidden)
    assert "ermission" in refused(toy.words()) and toy.saved() == [4, 8]


def test_the_shard_of_each_rank_has_its_checksum(toys, forker):
    toy = toys("a")
    forker.run(2, toy.words("train.steps=8"))
    expected = toy.curve()
    flip_a_weight(tensor_file(toy.run, 8, rank=1))
    assert "resuming after step 4" in forker.run(2, toy.words("train.steps=8")) and toy.curve() == expected


def test_a_checkpoint_of_the_first_release_is_checked_by_its_archives(tmp_path, refused):
    with tarfile.open(Path(__file__).with_name("run-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    flip_a_weight(tensor_file(tmp_path / "run", 3))
    assert "is damaged (tensors/" in refused(
        ["export", "--run-dir", tmp_path / "run", "--out", tmp_path / "a"]
    )


def test_a_runs_config_is_refused_once_it_has_changed_unless_that_was_meant(toys, refused):
    toy = toys("a")
    assert main(toy.words("train.steps=4")) == 0
    stored = toy.run / "config.toml"
    stored.write_bytes(stored.read_bytes().replace(b"\n", b"\r\n"))
    assert load_config(stored).train.steps == 4
    stored.write_text(stored.read_text().replace("steps = 4\n", "steps = 5\n"))
    assert "if you changed it, delete its first line" in refused(["--config", stored])
    assert load_config(shutil.copy(stored, toy.config)).train.steps == 5
    stored.write_text(stored.read_text().partition("\n")[2])
    assert main(["--config", str(stored)]) == 0 and toy.saved() == [4, 5]


def test_an_exported_pipeline_is_checked_before_a_run_starts_from_it(project, tmp_path, refused):
    random_pipeline("t2v").save_pretrained(tmp_path / "base")
    project.config.write_text(
        'recipe = "wan_t2v"' + COMMON % json.dumps(str(load_config(project.config).data.path))
    )
    out, rng = tmp_path / "export", random.Random(0)
    settings = "data.frames=5", "train.steps=1", "sampling={steps=1, clips=0}"
    assert main(project.words(f"pretrained.path={tmp_path / 'base'}", *settings)) == 0
    assert main(["export", "--run-dir", str(project.run), "--out", str(out)]) == 0
    again = (*settings, f"run.dir={tmp_path / 'again'}")
    for name, content in contents(out).items():
        if not name.endswith(".sha256") and name != "README.md":
            damage(out / name, rng.choice(["bit", "zeros", "cut", "missing"]), rng)
            assert str(out) in refused(project.words(*again, f"pretrained.path={out}")), name
            (out / name).write_bytes(content)
    (shard,) = out.glob("transformer/*.safetensors")
    alone = (*again, f"pretrained.path={tmp_path / 'base'}", f"pretrained.transformer={shard.parent}")
    shard.write_bytes((sound := shard.read_bytes())[:-1] + bytes([sound[-1] ^ 1]))
    assert f"{shard} is missing or has changed" in refused(project.words(*alone))
    shard.write_bytes(sound)
    (out / "README.md").write_text("The card is its owner's to edit.")
    assert main(project.words(*again, f"pretrained.path={out}")) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lora_file_holds_its_own_checksum(tmp_path, dtype):
    path, name = tmp_path / "a.safetensors", "diffusion_model.blocks.0.ffn.0.lora_A.weight"
    written = set()
    for _ in range(10):
        write_lora(path, {"blocks.0.ffn.0.lora_A": torch.ones(2, 3)}, 1.0, dtype)
        written.add(path.read_bytes())
    assert len(written) == 1
    assert np.array_equal(TensorFiles(path)[name].float(), np.ones((2, 3)))
    path.write_bytes(path.read_bytes()[:-1] + b"\x3e")
    assert load_file(path)[name][1, 2] == 0.25
    with pytest.raises(WeightsError, match="its tensors have changed"):
        TensorFiles(path)
