"""The Wan recipes on their stand-in encoders: ways of giving frames, long videos, the cache and scores."""

import json
import math
import shutil
from pathlib import Path
from typing import get_args

import av
import numpy as np
import pytest
import torch
from PIL import Image

import fastdecode
from kinoloom.data_io import Clips, DatasetError, LeRobotWriter, open_dataset, split_dataset
from kinoloom.data_io.sampling.cameras import View
from kinoloom.models import Sampler, WanTransformer
from kinoloom.models.pretrained import TransformerWeights
from kinoloom.models.wan.config import PRESETS
from kinoloom.train import TrainError, load_config
from kinoloom.train.cli import main
from kinoloom.train.recipes.wan import scoring, videos
from kinoloom.train.recipes.wan.encoders import Encoders
from kinoloom.train.recipes.wan.sections import Preset
from kinoloom.train.recipes.wan.spec import planned_spec

ROOT = Path(__file__).parents[3]
SHORT = ("train.steps=2", "eval.clips=2", "data.statistics=false")
NO_HISTORY = ("flow.noisy_history=none", "sampling.history_guidance=none")


def spy(monkeypatch, owner, name):
    """The arguments and the result of each call."""
    calls, original = [], getattr(owner, name)

    def recorded(*given, **named):
        calls.append((given, named, original(*given, **named)))
        return calls[-1][2]

    monkeypatch.setattr(owner, name, recorded)
    return calls


def sample_words(project, *options, image="black"):
    folder = project.config.parent
    for colour in ("black", "white"):
        Image.new("RGB", (20, 16), colour).save(folder / f"{colour}.png")
    words = [
        "sample",
        "--overwrite",
        "--run-dir",
        project.run,
        "--out",
        folder / "a.mp4",
        "--instruction",
        "go left",
        *options,
    ]
    return [str(word) for word in words + (["--image", folder / f"{image}.png"] if image else [])]


def sampled(project, *options, **more):
    assert main(sample_words(project, *options, **more)) == 0
    with av.open(str(project.config.parent / "a.mp4")) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize("way", ["replace", "concat", "replace_padded"])
def test_what_the_model_is_given_of_a_start_and_a_goal(project, monkeypatch, way):
    calls = spy(monkeypatch, WanTransformer, "forward")
    assert main(project.words(*SHORT, *NO_HISTORY, f"model.first_frame={way}", "flow.goal=true")) == 0
    trained = calls[0][0]
    frames = sampled(project, "--goal", project.config.parent / "white.png")
    assert frames.shape == (5, 16, 16, 3)
    for _, latents, timesteps, _ in (trained, calls[-1][0]):
        noisy, mask, shown = latents[:, :5], latents[:, 5:7], latents[:, 7:]
        if way == "concat":
            assert (timesteps == timesteps[:, :1]).all() and (timesteps > 0).all() and shown.any()
            assert (mask == torch.tensor([[1, 0, 0], [1, 0, 1]])[..., None, None]).all()
        else:
            assert (timesteps > 0).tolist() == [[False, True, True, False]] * len(latents)
            assert shown.shape[1] == (0 if way == "replace" else 5) and not mask.any() and not shown.any()
    if way != "concat":
        start, goal = calls[-1][0][1][0, :5, [0, -1]].unbind(1)
        assert noisy.shape[2] == 4 and (start - goal).abs().max() > 1


def test_text_to_video_is_given_nothing(project, monkeypatch, refused):
    assert "flow.noisy_history has no effect" in refused(project.words("recipe=wan_t2v"))
    calls = spy(monkeypatch, WanTransformer, "forward")
    assert main(project.words(*SHORT, *NO_HISTORY, "recipe=wan_t2v")) == 0
    assert {"psnr", "ssim"} < set(project.figures()) and "psnr_repeat_first" not in project.figures()
    assert sampled(project, image=None).shape == (5, 16, 16, 3)
    assert all((given[2] > 0).all() for given, _, _ in calls)
    assert "no --image" in refused(sample_words(project))


@pytest.mark.parametrize("overlap", [1, 3])
def test_a_long_video_has_an_instruction_for_each_window_and_no_frame_twice(
    finished, project, monkeypatch, overlap
):
    shutil.copytree(finished.run, project.run)
    windows, starts = spy(monkeypatch, videos, "to_frames"), spy(monkeypatch, Encoders, "latents")
    made, samplings = spy(monkeypatch, videos.Videos, "windows"), spy(monkeypatch, Sampler, "sample")
    more = ["--instruction", "go right", "--instruction", "go left", "--set", f"sampling.overlap={overlap}"]
    assert len(sampled(project, *more)) == 5 + 2 * (5 - overlap)

    first, second, third = (result[0] for _, _, result in windows)
    assert np.array_equal(made[0][2], np.concatenate([first, second[overlap:], third[overlap:]]))
    for earlier, (given, _, _) in zip((first, second), starts[1:], strict=True):
        assert np.array_equal(given[1][0], earlier[-overlap:])
    noises, texts = ([given[place] for given, _, _ in samplings] for place in (2, 4))
    assert torch.equal(texts[0], texts[2]) and not torch.equal(texts[0], texts[1])
    assert not torch.equal(noises[0], noises[2])


def test_a_first_frame_is_fitted_as_the_clips_of_training_are(finished, project, tmp_path, monkeypatch):
    picture = np.random.default_rng(0).integers(256, size=(37, 91, 3), dtype=np.uint8)
    Image.fromarray(picture).save(tmp_path / "scene.png")
    trained_on = fastdecode.decode_images(
        [(tmp_path / "scene.png").read_bytes()], (16, 16), crop=(0, 27, 37, 37)
    )
    project.run, encoded = finished.run, spy(monkeypatch, Encoders, "conditions")
    sampled(project, image="scene")
    assert np.array_equal(encoded[0][0][1][0], trained_on)


def test_sampling_holds_the_blocks_in_the_precision_of_their_products(finished, project, monkeypatch):
    shutil.copytree(finished.run, project.run)
    made = spy(monkeypatch, videos.Videos, "windows")
    for precision in ("float32", "bfloat16"):
        sampled(project, "--set", f"train.precision={precision}")
        model = made[-1][0][1]
        assert model.blocks[0].ffn[0].weight.dtype == getattr(torch, precision)
        assert model.head.head.weight.dtype == torch.float32
    assert np.abs(made[0][2].astype(int) - made[1][2]).mean() < 2


def test_sample_and_export_name_what_is_wrong(finished, project, refused, tmp_path):
    shutil.copytree(finished.run, project.run)
    assert "give one with --image" in refused(sample_words(project, image=None))
    assert "give no --goal" in refused(sample_words(project, "--goal", tmp_path / "white.png"))
    assert "use one of: 1, 3" in refused(sample_words(project, "--set", "sampling.overlap=2"))
    export = ["export", "--run-dir", project.run, "--out"]
    assert "exists" in refused([*export, project.run])
    assert "end its name with .safetensors" in refused([*export, tmp_path / "a", "--to", "lora"])
    assert "no lora.rank" in refused([*export, tmp_path / "a.safetensors", "--to", "lora"])

    assert main([str(word) for word in [*export, tmp_path / "model", "--dtype", "bfloat16"]]) == 0
    weights = TransformerWeights(tmp_path / "model")
    assert weights.config.dim == 24 and weights["head.head.weight"].dtype == torch.bfloat16
    assert weights["head.head.weight"].any() and (tmp_path / "model/codec.safetensors").exists()


def test_the_toy_has_the_size_of_the_video_planners_and_trains(project, dataset):
    project.config.write_text(
        f'recipe = "wan_toy"\nrun.dir = "run"\ncache.dir = "cache"\ndata.path = {json.dumps(str(dataset))}'
    )
    model = WanTransformer(planned_spec(load_config(project.config)).transformer)
    assert sum(each.numel() for each in model.parameters()) == 2_922_560
    small = [
        "data.size=[16, 16]",
        "codec.clips=8",
        "train.batch_size=2",
        "sampling.steps=2",
        "model.num_layers=1",
    ]
    assert main(project.words(*SHORT, *small, "optim.lr=1e-3")) == 0
    assert load_config(project.run / "config.toml").model.num_layers == 1
    assert project.curve("held_out_loss")[2] < project.curve("held_out_loss")[1]


def test_training_from_the_cache_repeats_the_losses_and_decodes_nothing(finished, project, monkeypatch):
    encoded = spy(monkeypatch, Encoders, "clips")
    assert main(["cache", *project.words("train.steps=3", "data.workers=2")]) == 0
    assert sum(len(given[1]) for given, _, _ in encoded) == 3 * 7 + 5
    entries = sorted(project.config.parent.glob("cache/latents/v2/clips/*/*"))
    entries[0].unlink()
    assert main(["cache", *project.words("train.steps=3")]) == 0
    assert sum(len(given[1]) for given, _, _ in encoded) == 3 * 7 + 5 + 1

    assert main(["cache", *project.words()]) == 0
    encoded.clear()
    embedded, streamed = spy(monkeypatch, Encoders, "embed"), spy(monkeypatch, Clips, "at")
    assert main(project.words("cache.latents=true")) == 0
    assert not encoded and not embedded and not streamed
    assert project.curve() == pytest.approx(finished.curve(), abs=1e-4)
    assert project.figures() == pytest.approx(finished.figures(), abs=0.01)


def test_ranks_share_the_caching(project, forker, monkeypatch):
    assert "the cache is complete" in forker.run(3, ["cache", *project.words("train.steps=3")])
    encoded, embedded = spy(monkeypatch, Encoders, "clips"), spy(monkeypatch, Encoders, "embed")
    assert main(project.words("train.steps=3", "cache.latents=true")) == 0
    assert not encoded and not embedded


def test_a_resume_with_a_smaller_batch_caches_what_it_will_draw(project):
    cached = "cache.latents=true", "sampling.clips=0"
    assert main(project.words(*cached, "train.steps=2")) == 0
    assert main(project.words(*cached, "train.steps=5", "train.batch_size=2")) == 0


def test_a_schedule_in_epochs_counts_the_cached_clips(project, dataset):
    warmup = "optim.warmup_steps=0", "optim.warmup_epochs=1"
    assert main(project.words(*SHORT, "cache.latents=true", "sampling.clips=0", *warmup)) == 0
    training, _ = split_dataset(episodes := open_dataset(dataset), 0.25)
    steps = math.ceil(len(training) * (len(episodes[0]) - 4) / 7)
    assert project.curve("lr")[1] == pytest.approx(1e-2 / steps)


def test_a_mixture_trains_alike_from_the_cache(project, dataset):
    mix = [f"data.mix.{key}.path={dataset}" for key in "ab"] + ["data.mix.b.weight=3", "data.path=none"]
    mix += ["data.mix.b.source_fps=20", "data.fps=10", "train.steps=3", "sampling.clips=0"]
    assert main(project.words(*mix)) == 0
    expected = project.curve()
    shutil.rmtree(project.run)
    assert main(["cache", *project.words(*mix)]) == main(project.words(*mix, "cache.latents=true")) == 0
    assert project.curve() == pytest.approx(expected, abs=1e-4)


def test_random_cuts_are_not_cached_unless_that_is_asked_for(project, capsys):
    assert main(["cache", *project.words(*SHORT, "data.long=random_cut")]) == 0
    said = capsys.readouterr().err
    assert "holds the middle of each clip" in said and "set cache.latents = true" in said


def test_the_cache_replaces_bad_clips_and_counts_them(project, dataset, monkeypatch):
    read, (training, _) = Clips._read, split_dataset(open_dataset(dataset), 0.25)

    def broken(clips, episode, *given):
        if episode.index == training[0]:
            raise DatasetError("its video is cut short")
        return read(clips, episode, *given)

    monkeypatch.setattr(Clips, "_read", broken)
    assert main(project.words("train.steps=4", "data.skip_bad=0.5", "cache.latents=true")) == 0
    assert sum(project.curve("skipped").values()) > 0


def test_the_cache_follows_the_data_and_the_settings(project, tmp_path, monkeypatch, refused):
    def write(seed, task):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        with LeRobotWriter(tmp_path / "data", 10) as writer:
            for pixels in np.random.default_rng(seed).integers(0, 256, (4, 7, 32, 32, 3), np.uint8):
                writer.add_episode(task, {}, {"top": pixels, "side": 255 - pixels})

    def losses(*settings):
        shutil.rmtree(project.run, ignore_errors=True)
        assert (
            main(
                project.words(
                    f"data.path={tmp_path / 'data'}", *SHORT, *NO_HISTORY, "sampling.clips=0", *settings
                )
            )
            == 0
        )
        return project.curve() | {0: project.figures()["held_out_loss"]}

    def agrees(*settings):
        return losses("cache.latents=true", *settings) == pytest.approx(losses(*settings), abs=1e-5)

    write(0, "up")
    for setting in (
        "data.size=[16, 32]",
        "data.camera=side",
        "flow.goal=true",
        "model.first_frame=concat",
        "text.width=8",
    ):
        assert agrees(setting), setting
    # With one codec for both datasets, only the clips' own keys can tell them apart.
    (codec,) = project.run.glob("checkpoints/*/assets/codec.safetensors")
    fitted = codec.read_bytes()
    monkeypatch.setattr("kinoloom.train.recipes.wan.backbone.fitted_codec", lambda *given: fitted)
    assert agrees()
    write(1, "down")
    assert agrees()
    monkeypatch.setattr(View, "fingerprint", lambda view, episode: None)
    assert agrees()

    for path in tmp_path.glob("cache/latents/v2/text/*/*"):
        path.write_bytes(path.read_bytes()[:20])
    shutil.rmtree(project.run)
    assert "was damaged" in refused(
        project.words(f"data.path={tmp_path / 'data'}", "cache.latents=true"), status=1
    )


def test_ssim_is_that_of_scikit_image():
    """The value is from 0.26, with `gaussian_weights=True` and `use_sample_covariance=False`."""
    n, y, x, c = np.ogrid[:3, :24, :32, :3]
    true = ((y // 4 * 37 + x // 4 * 91 + c * 53 + n * 17) % 256).astype(np.uint8)
    frames = (0.8 * true + (7 * x * x + 13 * y * y + 5 * x * y + 29 * c + n) % 50).astype(np.uint8)
    assert scoring.ssim(frames, true) == pytest.approx(0.9373705038325554, abs=1e-9)


def test_every_preset_can_be_named():
    assert set(get_args(Preset)) == set(PRESETS)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/wan_*.toml")), ids=lambda path: path.stem)
def test_shipped_configs_are_planned_without_their_weights_and_read_back(path, tmp_path):
    config = load_config(path)
    sizes = planned_spec(config).transformer
    assert config.model.preset is None or sizes == PRESETS[config.model.preset]
    (tmp_path / "resolved.toml").write_text(config.to_toml())
    assert load_config(tmp_path / "resolved.toml") == config


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.rank=4", "lora.rank needs a pretrained model"),
        ("pretrained.hub=a/b", "model.dim has no effect, as the pretrained model gives it"),
        ("pretrained.encoders_only=true", "needs pretrained.path"),
        ("model.preset=wan3", "wan2.1-t2v-1.3b"),
        ("flow.noise_range=[0.9, 0.1]", "must rise"),
    ],
)
def test_settings_that_cannot_work(project, setting, message):
    with pytest.raises(TrainError, match=message):
        load_config(project.config, [setting])
