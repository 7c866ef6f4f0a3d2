"""`train preview`, against the batches that the trainer is given."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from forker import until
from PIL import Image
from pipelines import random_pipeline

from kinoloom.data_io import open_dataset, write_video
from kinoloom.models import WanTransformer
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.loop import batches
from kinoloom.train.recipes.wan import encoders, round_trip

MARKUP = '<img src=x onerror="alert(1)"> & {{ 7 * 7 }}'
MIXTURE = """
recipe = "wan_i2v"
run = { dir = "run", seed = 3 }
cache.dir = "cache"
model = { dim = 24, ffn_dim = 30, num_heads = 2, num_layers = 1 }
codec = { channels = 5, stride = [2, 4, 4], clips = 16 }
train = { steps = 3, batch_size = 4 }
eval = { clips = 1, videos = 0 }
sampling.steps = 1
[data]
frames = 9
size = [16, 32]
buckets = [[9, 16, 32], [9, 32, 16]]
bucket_block = 4
held_out = 0
mix.wide = { path = "wide", weight = 3, crop = "random" }
mix.tall = { path = "tall", long = "random_cut" }
"""
VIDEOS = {
    "wide": {
        "a": (10, 32, 64),
        "b": (11, 32, 64),
        "long": (60, 48, 64),
        "slow": (5, 32, 64),
        "2": (2, 32, 64),
    },
    "tall": {"a": (14, 64, 32), "small": (20, 16, 8)},
}
POLICY = """
run.dir = "run"
cache.dir = "cache"
data = { path = %s, size = [16, 32], crop = "random", held_out = 0.25 }
train = { steps = 2, batch_size = 3 }
eval = { clips = 1, videos = 0 }
"""
SMALL_WAN = ("data.frames=5", "model.dim=24", "model.num_heads=2", "model.num_layers=1", "codec.clips=4")


@pytest.fixture
def mixture(project):
    rng, folder = np.random.default_rng(0), project.config.parent
    for member, videos in VIDEOS.items():
        for name, shape in videos.items():
            write_video(folder / member / f"{name}.mp4", rng.integers(0, 256, (*shape, 3), np.uint8), 10)
            (folder / member / f"{name}.txt").write_text(f"{MARKUP} {member} {name}")
    project.config.write_text(MIXTURE)
    return project


def preview(project, *settings, options=()):
    out = project.config.with_name("seen")
    assert main(["preview", *project.words(*settings), "--out", str(out), *options]) == 0
    return out, json.loads((out / "preview-files/samples.json").read_text())["samples"]


def exact_frames(out, view):
    (count, height, width), sheet = (
        view["shape"],
        np.asarray(Image.open(out / "preview-files" / view["frames"])),
    )
    cells = [(y, x) for y in range(0, sheet.shape[0], height) for x in range(0, sheet.shape[1], width)]
    return np.stack([sheet[y : y + height, x : x + width] for y, x in cells[:count]])


def trained_on(project, monkeypatch, *settings):
    """The samples of the batches that `train` loads."""
    loaded, load = [], batches.collated
    monkeypatch.setattr(batches, "collated", lambda *given: loaded.append(load(*given)) or loaded[-1])
    assert main(project.words(*settings)) == 0
    return [{key: each[key][n] for key in each} for each in loaded for n in range(len(each["task"]))]


def test_the_clips_are_the_trainers_first_bit_for_bit(mixture, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(WanTransformer, "__init__", None)
        out, samples = preview(mixture, options=["--samples=12"])
    assert not mixture.run.exists()
    for shown, fed in zip(samples, trained_on(mixture, monkeypatch), strict=True):
        assert np.array_equal(exact_frames(out, *shown["views"]), fed["frames"])
        assert all(shown[key] == fed[key] for key in ("task", "source", "episode"))
    assert len({tuple(each["views"][0]["shape"]) for each in samples}) == 2
    assert preview(mixture, options=["--samples=12"])[1] == samples  # Now with the run's own codec.


@pytest.mark.parametrize(
    "settings", [["recipe=visuomotor"], ["recipe=wan_world", *SMALL_WAN, "sampling.clips=0"]]
)
def test_the_windows_are_the_trainers_first_bit_for_bit(project, dataset, monkeypatch, settings):
    project.config.write_text(POLICY % json.dumps(str(dataset)))
    out, samples = preview(project, *settings, options=["--samples=6"])
    for shown, fed in zip(samples, trained_on(project, monkeypatch, *settings), strict=True):
        assert np.array_equal([exact_frames(out, view) for view in shown["views"]], fed["frames"])
        assert shown["task"] == fed["task"] and len(shown["actions"]) == len(fed["actions"])
    shares, held_out = (
        json.loads(path.read_text()) for path in (out / "shares.json", project.run / "held_out.json")
    )
    lengths, training = open_dataset(dataset).lengths, [each["episode"] for each in shares]
    assert sorted(training + [each["episode"] for each in held_out]) == list(range(8))
    assert [each["share"] for each in shares] == pytest.approx(lengths[training] / lengths[training].sum())
    assert "50% of 32 x 32 is cut off" in (out / "index.html").read_text()


def test_the_shares_are_the_counts_over_a_pass(mixture):
    out, _ = preview(mixture, options=["--samples=0"])
    recipe = load_config(mixture.config).build()
    recipe.open_data(slice(0, None, 1))
    stream = recipe.data.training
    count = 4 * stream.block * len(stream.members["wide"])  # Whole passes over both members.
    places = (stream.locate(stream.index_at(position, 3)) for position in range(count))
    met = Counter((clips.dataset.path.name, clips.episode_of(index)) for clips, index in places)
    shares = json.loads((out / "shares.json").read_text())
    assert [each["share"] for each in shares] == pytest.approx(
        [met[each["source"], each["episode"]] / count for each in shares]
    )
    assert sum(each["share"] for each in shares) == pytest.approx(1) and len(shares) == 7
    assert list(shares[0]) == ["source", "episode", "name", "share"]


def test_a_cached_run_is_previewed_without_its_transformer(project, dataset, tmp_path, monkeypatch):
    random_pipeline("t2v").save_pretrained(tmp_path / "wan")
    shutil.copytree(tmp_path / "wan", tmp_path / "vae", ignore=shutil.ignore_patterns("t[er]*"))
    project.config.write_text(POLICY % json.dumps(str(dataset)))
    settings = ["recipe=wan_t2v", "data.frames=9", "cache.latents=true", "sampling.clips=0", "train.steps=1"]
    monkeypatch.setattr(round_trip, "_VAE_PIXELS_ON_A_CPU", 14 * 16 * 32)
    out, samples = preview(project, *settings, f"pretrained.path={tmp_path / 'vae'}", options=["--samples=3"])
    assert [each["views"][0].get("round_trip", {}).get("frames") for each in samples] == [9, 5, None]
    assert "--whole" in (out / "index.html").read_text()

    latents, encode = {}, encoders.Encoders.clips

    def noting(self, frames):
        encoded = encode(self, frames)
        latents.update(
            (clip.numpy().tobytes(), it) for clip, it in zip(frames, encoded["latents"], strict=True)
        )
        return encoded

    monkeypatch.setattr(encoders.Encoders, "clips", noting)
    fed = trained_on(project, monkeypatch, *settings, f"pretrained.path={tmp_path / 'wan'}")
    for shown, sample in zip(samples, fed, strict=True):
        assert latents[exact_frames(out, *shown["views"]).tobytes()].equal(sample["latents"])


def test_the_page_in_a_browser(mixture, page):
    (mixture.config.parent / "tall/cut.mp4").write_bytes(b"not a video")
    out, samples = preview(mixture, "data.skip_bad=0.5", options=["--samples=8"])
    page.goto((out / "index.html").as_uri())
    until(lambda: page.locator("video").evaluate_all("all => all.every(each => each.readyState >= 2)"))
    shapes = [each["views"][0]["shape"] for each in samples]
    played = page.locator("video").evaluate_all("all => all.map(each => each.videoWidth / each.videoHeight)")
    assert played == [2 * width / height for _, height, width in shapes]
    sheets = page.locator("img").evaluate_all(
        "all => all.map(each => [each.naturalHeight, each.naturalWidth])"
    )
    assert sheets == [[height, frames * width] for frames, height, width in shapes]
    assert page.locator(".fed > figcaption").all_inner_texts() == [each["task"] for each in samples]
    assert MARKUP in samples[0]["task"] and page.locator("#members .value:has(+ .bar)").count() == 2
    assert "75%" in page.inner_text("#members tr:has-text('wide')")
    remarks = page.text_content("#remarks")
    expected = [
        "2 times slower",
        "33% of 48 x 64 is cut off",
        "16 x 8 is enlarged 2 times",
        "25 of its 52 clips",
    ]
    assert all(each in remarks for each in [*expected, "max_stretch", "cut.mp4"]), remarks
    shares = [each for each in json.loads((out / "shares.json").read_text()) if each["source"] == "tall"]
    assert [each["share"] for each in shares] == [0.125, 0, 0.125]


def test_what_cannot_be_previewed_is_refused(mixture, toys, refused, tmp_path):
    words = ["preview", *mixture.words(), "--out"]
    (tmp_path / "index.html").write_text("mine")
    assert "is not from a preview" in refused([*words, tmp_path])
    assert "is a file" in refused([*words, tmp_path / "index.html"])
    assert "lies within" in refused([*words, tmp_path / "wide/seen"])
    assert "give 0 to 200" in refused([*words, tmp_path / "a", "--samples=201"])
    assert "no episodes" in refused(["preview", *toys("toy").words(), "--out", tmp_path / "a"])
    assert (tmp_path / "index.html").read_text() == "mine" and not (tmp_path / "a").exists()
