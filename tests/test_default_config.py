"""The shipped config, on the generated tabletop and on real datasets."""

import json
from pathlib import Path

import pytest

from kinoloom.train.cli import main

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT.parent / "shared" / "samples"


def train(folder, *settings):
    settings = (f"run.dir={folder / 'run'}", f"cache.dir={folder / 'cache'}", *settings)
    words = [word for each in settings for word in ("--set", each)]
    assert main(["--config", str(ROOT / "wan_i2v.toml"), "--nproc", "1", *words]) == 0
    return json.loads((folder / "run/eval.json").read_text())


def test_a_shrunken_default_run_learns_to_follow_instructions(tmp_path):
    episodes = "data.tabletop.size=32", "data.tabletop.episodes=600", "data.held_out=0.1"
    clips = "data.size=[32,32]", "data.frames=5", "data.fps=2.5", "codec.stride=[4,4,4]", "codec.channels=32"
    model = "model.dim=64", "model.ffn_dim=128", "model.num_heads=2", "model.num_layers=2"
    steps = "train.steps=1200", "train.batch_size=8", "train.precision=float32", "eval.videos=0"
    figures = train(tmp_path, *episodes, *clips, *model, *steps)
    assert figures["clips"] >= 50
    assert figures["instruction_accuracy"] >= 0.8 and figures["shuffled_accuracy"] <= 0.55
    assert figures["psnr"] >= figures["psnr_repeat_first"] + 4


@pytest.mark.slow
def test_the_default_run_learns_to_follow_instructions(tmp_path):
    figures = train(tmp_path)
    assert figures["clips"] >= 100
    assert figures["instruction_accuracy"] >= 0.98
    assert figures["shuffled_accuracy"] == pytest.approx(1 / 3, abs=0.12)
    assert figures["psnr"] >= 25 and figures["ssim"] >= 0.82


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the real samples are not here")
@pytest.mark.parametrize("name", ["lerobot-v20-gr1-sim", "lerobot-v21-g1-real", "lerobot-v30-so101-sim"])
def test_it_trains_on_real_datasets(tmp_path, name):
    short = "train.steps=32", "train.batch_size=2", "optim.warmup_steps=16", "codec.clips=8", "eval.clips=5"
    figures = train(tmp_path, f"data.path={SAMPLES / name}", *short)
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert figures["held_out_loss"] < first["held_out_loss"]
    assert (tmp_path / "run/report.html").read_text().count("<video") == 5 * 5 + 5
