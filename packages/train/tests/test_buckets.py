"""Runs on portraits, landscapes and pictures at once, and what a run asks of its captions."""

import json
import shutil
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from kinoloom.data_io import Clips, Mixture, open_dataset
from kinoloom.data_io.sampling import BucketMixture
from kinoloom.models import WanTransformer
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.data.clips import ClipData

ROOT = Path(__file__).parents[3]
BRIDGE = ROOT.parent / "shared" / "samples" / "rlds-bridge"
SHAPES = (
    *("data.buckets=[[5, 16, 32], [5, 32, 16], [3, 16, 32], [1, 16, 16]]", "data.bucket_block=4"),
    *("train.batch_size=4", "train.steps=12", "eval.clips=12", "sampling.steps=1", "data.held_out=0.4"),
)


def write(path, frames, height, width, caption):
    """A picture or a video of noise, with its caption beside it."""
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".txt").write_text(caption)
    pictures = np.random.default_rng(list(path.name.encode())).integers(256, size=(frames, height, width, 3))
    if frames == 1:
        return Image.fromarray(pictures[0].astype(np.uint8)).save(path)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", 10, width=width, height=height, options={"preset": "ultrafast"}
        )
        for picture in pictures.astype(np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """A manifest of wide, tall and short videos, a long one, and pictures. Each has two wordings."""
    root, rows = tmp_path_factory.mktemp("footage"), []
    kinds = {
        "wide.mp4": (6, 18, 32),
        "tall.mp4": (6, 32, 18),
        "short.mp4": (3, 18, 32),
        "still.png": (1, 24, 24),
    }
    for number in range(5):
        for kind, shape in kinds.items():
            write(root / (name := f"{number}{kind}"), *shape, "")
            rows.append({"video": name, "caption": [f"a {name}", f"the {name}"], "long": f"all of {name}"})
            rows[-1]["split"] = "train" if number > 1 else "val"
    write(root / "long.mp4", 40, 18, 32, "")
    rows.append({"video": "long.mp4", "caption": "long", "long": "all of long.mp4", "split": "train"})
    (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


@pytest.fixture
def run_on(project, tmp_path):
    """Makes a project on a dataset."""

    def make(dataset, name="run"):
        (tmp_path / name).mkdir()
        return type(project)(tmp_path / name, dataset)

    return make


def test_every_shape_trains_alike_on_two_ranks_from_the_cache_and_after_a_resume(
    footage, run_on, tmp_path, forker, refused
):
    one, two, cached = (run_on(footage, name) for name in ("one", "two", "cached"))
    settings = *SHAPES, "data.max_share=1.5", "flow.goal=true", "codec.persistence=true", "train.steps=18"
    assert main(one.words(*settings)) == 0
    tokens = {round(row["tokens_per_s"] * row["step_s"] / 4) for row in one.metrics()}
    assert tokens == {4 * 8, 3 * 8, 4}
    forker.run(2, two.words(*settings))
    two.assert_curves_of(one)
    assert two.figures()["psnr"] == pytest.approx(one.figures()["psnr"], abs=0.01)
    assert main(cached.words(*settings, "cache.latents=true")) == 0
    cached.assert_curves_of(one)

    unbroken = one.curve(), one.figures()["psnr"]
    shutil.rmtree(one.run / "checkpoints/step-00000018")
    assert "divides data.bucket_block" in refused(one.words(*settings, "train.batch_size=3"))
    assert main(one.words(*settings)) == 0
    assert (one.curve(), one.figures()["psnr"]) == unbroken

    Image.new("RGB", (90, 160)).save(image := tmp_path / "tall.png")
    words = ["--image", image, "--goal", image, "--instruction", "go", "--out", tmp_path / "made.mp4"]
    assert main(["sample", "--run-dir", str(one.run), *map(str, words)]) == 0
    assert open_dataset(tmp_path / "made.mp4")[0].frame_size("video") == (32, 16)


def test_with_one_bucket_the_losses_are_those_of_plain_clips(dataset, run_on, monkeypatch):
    bucketed, plain = run_on(dataset, "bucketed"), run_on(dataset, "plain")
    settings = "train.steps=5", "data.held_out=0", "eval.videos_every=0"
    assert main(bucketed.words(*settings, "data.buckets=[[5, 16, 16]]", "data.bucket_block=3")) == 0

    stream = Mixture({"": Clips(open_dataset(dataset), 5, size=(16, 16), max_share=None)})
    for name in ("at", "parts", "index_at"):
        monkeypatch.setattr(BucketMixture, name, getattr(stream, name))
    assert main(plain.words(*settings)) == 0
    assert len(plain.curve()) == 5 and bucketed.curve() == plain.curve()


@pytest.mark.parametrize("way", ["replace", "concat"])
def test_the_model_is_given_nothing_of_a_picture(footage, run_on, monkeypatch, way):
    seen, forward = [], WanTransformer.forward

    def spied(model, latents, timesteps, text, **more):
        if latents.shape[2] == 1:
            seen.append((latents[:, 5:].abs().sum() + more["image"].abs().sum(), timesteps.min()))
        return forward(model, latents, timesteps, text, **more)

    monkeypatch.setattr(WanTransformer, "forward", spied)
    settings = [f"model.first_frame={way}", "model.clip=true", "train.steps=6", "eval.videos_every=0"]
    settings += ["flow.noisy_history=none", "sampling.history_guidance=none", "data.max_share=1"]
    assert main(run_on(footage).words(*SHAPES, *settings, "sampling.clips=2")) == 0
    assert len(seen) > 2 and all(given == 0 and level > 0 for given, level in seen)


def data_of(project, *settings):
    return ClipData(load_config(project.config, settings), slice(None))


def test_a_run_keeps_its_block_with_another_batch_size(footage, run_on):
    project, shapes = run_on(footage), SHAPES[0]
    first, later = (
        data_of(project, shapes, "train.batch_size=6"),
        data_of(project, shapes, "train.batch_size=2"),
    )
    assert (first.training.block, later.training.block) == (18, 16)
    later.check_against(first.assets(), resuming=True)
    assert [later.training.index_at(n) for n in range(99)] == [first.training.index_at(n) for n in range(99)]


def test_a_run_of_version_1_keeps_its_episodes_and_its_rule(run_on, tmp_path):
    for number, frames in enumerate([5, 5, 5, 2, 44]):
        write(tmp_path / "set" / f"{number}.mp4", frames, 16, 48, "go")
    write(tmp_path / "set" / "0a.png", 1, 16, 48, "stay")
    project = run_on(tmp_path / "set")
    now = data_of(project, "data.held_out=0", "data.size=[16, 48]", "data.max_stretch=3")
    assert [each.clips for each in now.uses()] == [1, 1, 1, 0, 10, 1]
    assert [each.clips for each in data_of(project, "data.held_out=0", "version=1").uses()] == [
        1,
        1,
        1,
        1,
        40,
    ]
    assert load_config(ROOT / "configs/wan_1.3b.toml", ["version=1"]).data.buckets is None


def test_the_caption_column_is_chosen_and_a_member_without_any_is_refused(footage, run_on, tmp_path, refused):
    project = run_on(footage)
    clip = data_of(project, "data.caption=long").training.at(0)
    assert clip.task == f"all of {open_dataset(footage)[clip.episode].name}"
    assert "has no column 'lnog'" in refused(project.words("data.caption=lnog"))
    for number in range(2):
        write(tmp_path / "bare" / f"{number}.mp4", 6, 16, 16, "")
    assert "no manifest" in refused(project.words(f"data.path={tmp_path / 'bare'}", "data.caption=long"))
    mix = "data.path=none", f"data.mix.a.path={footage}", f"data.mix.b.path={tmp_path / 'bare'}"
    assert (
        '50% of the samples would have none; give it some, or to train on it so, set data.mix.b.caption = ""'
        in (refused(project.words(*mix)))
    )
    drawn = data_of(project, *mix, 'data.mix.b.caption=""').training.batch(range(8))
    assert Counter(bool(each.task) for each in drawn) == {True: 4, False: 4}


@pytest.mark.parametrize("name", ["wan_1.3b", "wan_1.3b_lora", "wan_14b", "wan_lvp"])
def test_with_the_shipped_buckets_no_usual_aspect_loses_a_fifth(name):
    path = ROOT / "configs" / f"{name}.toml"
    buckets = np.array(load_config(path).data.buckets)
    for aspect in np.geomspace(1 / 2.76, 2.76, 200):
        ratios = buckets[:, 2] / buckets[:, 1] / aspect
        assert np.minimum(ratios, 1 / ratios).max() >= 0.8
    assert (buckets[:, 1] * buckets[:, 2]).max() == 480 * 832
    assert load_config(path, ["data.frames=81"]).data.buckets == tuple((81, h, w) for _, h, w in buckets)
    assert load_config(path, ["data.size=[720, 1280]"]).data.shapes == ((49, 720, 1280),)


def test_a_plan_is_that_of_the_largest_bucket_and_a_wrong_bucket_is_named(project, capsys, refused):
    def plan(*settings):
        capsys.readouterr()
        assert main(["plan", "--json", *project.words(*settings)]) == 0
        return json.loads(capsys.readouterr().out)

    assert plan("data.buckets=[[5, 16, 16], [9, 64, 32], [1, 64, 64]]") == plan(
        "data.frames=9", "data.size=[64, 32]"
    )
    for bucket in ("[4, 16, 16]", "[5, 16, 20]"):
        assert f"{bucket} of data.buckets" in refused(project.words(f"data.buckets=[[5, 16, 16], {bucket}]"))


def test_init_gives_each_aspect_a_bucket(footage, tmp_path):
    assert main(["init", str(footage), "--out", str(tmp_path / "a.toml")]) == 0
    sizes = {each[1:] for each in load_config(tmp_path / "a.toml").data.buckets}
    assert sizes == {(48, 80), (80, 48), (64, 64)}


@pytest.mark.skipif(not BRIDGE.exists(), reason="needs the real samples")
def test_init_says_that_pictures_are_too_small_and_applies_no_half_of_an_entry(tmp_path, capsys):
    assert main(["init", str(BRIDGE), "--from", "wan_1.3b_lora", "--out", str(tmp_path / "a.toml")]) == 0
    data = load_config(tmp_path / "a.toml").data
    assert "too small" in capsys.readouterr().err
    assert (data.shapes, data.name, data.fps) == (((9, 64, 64),), None, 5)
