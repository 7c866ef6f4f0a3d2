"""Distances in a network's features, each member's figures, and evaluations on other data."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import scipy.linalg
import torch
from networks import MEAN, STD, random_network
from scipy.ndimage import gaussian_filter

from kinoloom.data_io import Clips, open_dataset, tabletop, write_video
from kinoloom.models.pretrained import FeatureNetwork
from kinoloom.train import TrainError, load_config
from kinoloom.train.cli import main
from kinoloom.train.data.clips import ClipData
from kinoloom.train.recipes.wan.distances import Distances, distance_figures

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return random_network(tmp_path_factory.mktemp("networks") / "tiny-dino")


def true_clips(dataset, count, size=(32, 32)):
    clips = Clips(open_dataset(dataset), 3, size=size)
    return [clips[index].frames for index in clips.spread(count)]


def blurred(clip, sigma):
    return gaussian_filter(clip.astype(float), (0, sigma, sigma, 0)).round().astype(np.uint8)


def noisy(clip, deviation):
    noise = np.random.default_rng(clip.sum()).normal(size=clip.shape)
    return (clip + deviation * noise).round().clip(0, 255).astype(np.uint8)


def figures_of(distances, made, true):
    figures = distance_figures([distances.see({"": it}, clip) for it, clip in zip(made, true, strict=True)])
    return {name: figure.value for name, figure in figures.items()}


def assert_steady_rise(name, true):
    distances, label = Distances(str(name), CPU), str(name).rpartition("/")[2]
    for damage, amounts in ((blurred, (0, 0.5, 1, 2, 4)), (noisy, (0, 4, 8, 16, 32))):
        found = [figures_of(distances, [damage(clip, amount) for clip in true], true) for amount in amounts]
        for metric in (f"perceptual_{label}", f"frechet_{label}"):
            values = [each[metric] for each in found]
            print(damage.__name__, metric, np.round(values, 3))
            assert values[0] < 0.01 * values[1] and all(low < high for low, high in pairwise(values))


def test_the_distances_rise_with_blur_and_with_noise(network, dataset):
    assert_steady_rise(network, true_clips(dataset, 6))


@pytest.mark.slow
def test_the_distances_of_the_published_dinov2_rise_too(dataset):
    assert_steady_rise("facebook/dinov2-small", true_clips(dataset, 3))


@pytest.mark.parametrize("count", [3, 12], ids=["fewer frames than features", "more"])
def test_the_distances_are_those_of_their_papers(network, dataset, count):
    import transformers

    model = transformers.Dinov2Model.from_pretrained(network).double()
    true = true_clips(dataset, count)
    made = [noisy(blurred(clip, 1), 10) for clip in true]
    with torch.no_grad():
        ours, theirs = (
            model(
                torch.tensor((np.concatenate(it) / 255 - MEAN) / STD).movedim(-1, 1),
                output_hidden_states=True,
            )
            for it in (made, true)
        )

    def unit(x):
        return x / x.norm(dim=-1, keepdim=True)

    layers = [(unit(ours.hidden_states[n]), unit(theirs.hidden_states[n])) for n in (2, 4, 6, 8)]
    perceptual = sum(float((x - y).square().sum(-1).mean()) for x, y in layers)
    # The trace of the root of the covariances' product is the sum of these singular values.
    x, y = (each.last_hidden_state[:, 0].numpy() for each in (ours, theirs))
    root = scipy.linalg.svdvals((x - x.mean(0)) @ (y - y.mean(0)).T).sum() / (len(x) - 1)
    frechet = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(np.cov(x.T) + np.cov(y.T)) - 2 * root
    expected = {"perceptual_tiny-dino": perceptual, "frechet_tiny-dino": frechet, "frechet_frames": 3 * count}
    assert figures_of(Distances(str(network), CPU), made, true) == pytest.approx(expected, rel=1e-4)


def test_a_convolutional_network_and_a_lone_clip_of_any_shape(tmp_path):
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1], layer_type="basic"
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "resnet")
    settings = {"image_mean": MEAN, "image_std": STD, "size": 32}
    (tmp_path / "resnet" / "preprocessor_config.json").write_text(json.dumps(settings))
    clip = np.random.default_rng(0).integers(0, 256, (20, 10, 50, 3), np.uint8)
    features = FeatureNetwork(str(tmp_path / "resnet"))(torch.from_numpy(clip))
    assert [each.shape for each in features.layers] == [(20, 64, 4), (20, 16, 6)]
    torch.testing.assert_close(features.pooled, features.layers[-1].mean(1))
    figures = figures_of(Distances(str(tmp_path / "resnet"), CPU), [clip], [clip])
    assert figures == pytest.approx({"perceptual_resnet": 0}, abs=1e-5)


def test_each_member_has_the_figures_of_its_own_clips(project, dataset, network, tmp_path, refused):
    (videos := tmp_path / "noise").mkdir()
    for number in range(4):
        frames = np.random.default_rng(number).integers(0, 256, (8, 16, 16, 3), np.uint8)
        write_video(videos / f"{number}.mp4", frames, 10)
        (videos / f"{number}.txt").write_text("noise")
    mix = ["data.path=none", f"data.mix.arm.path={dataset}", f"data.mix.noise.path={videos}"]
    words = project.words(*mix, "data.mix.arm.weight=2", "train.steps=1", "eval.clips=6", "eval.videos=0")
    assert "eval.network" in refused([*words, f"--set=eval.network={videos}"]) and not project.saved()
    assert main([*words, f"--set=eval.network={network}"]) == 0
    figures = project.figures()
    assert (figures["clips/arm"], figures["clips/noise"], figures["frechet_frames/noise"]) == (4, 2, 8)
    for name in ("psnr", "ssim_codec", "held_out_loss", "perceptual_tiny-dino_repeat_first"):
        assert figures[name] == pytest.approx((2 * figures[f"{name}/arm"] + figures[f"{name}/noise"]) / 3)
    assert figures["psnr_repeat_first/arm"] > figures["psnr_repeat_first/noise"] + 5
    assert figures["frechet_tiny-dino/arm"] != figures["frechet_tiny-dino"]
    page = (project.run / "report.html").read_text()
    assert "rests on 24 frames of 6 clips" in page and "Members (2)" in page

    assert main(["eval", f"--run-dir={project.run}", f"--data={videos}", "--set=eval.network=none"]) == 0
    (other,) = project.run.glob("evaluations/noise-*")
    own = [
        it["episode"]
        for it in json.loads((project.run / "held_out.json").read_text())
        if it["source"] == "noise"
    ]
    assert [each["episode"] for each in json.loads((other / "held_out.json").read_text())] == own


def test_another_dataset_is_scored_on_all_that_is_new_and_kept_apart(finished, dataset, tmp_path, refused):
    run = shutil.copytree(finished.run, tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    held_out = [each["episode"] for each in json.loads(before[run / "held_out.json"])]
    trained = sorted(set(range(8)) - set(held_out))
    tabletop.generate(tmp_path / "new", 3, size=32, seed=1)
    sources = [f"path = {json.dumps(str(dataset))}\ndrop = {held_out[:1] + trained[2:]}", 'path = "new"']
    (tmp_path / "both.toml").write_text("".join(f"[[source]]\n{each}\n" for each in sources))
    assert main(["eval", f"--run-dir={run}", f"--set=data.path={tmp_path / 'both.toml'}", "--step=6"]) == 0
    assert all(path.read_bytes() == content for path, content in before.items())
    (other,) = run.glob("evaluations/both-*")
    kept = sorted(held_out[1:] + trained[:2])
    new = [number for number in range(len(kept) + 3) if number >= len(kept) or kept[number] in held_out]
    assert [each["episode"] for each in json.loads((other / "held_out.json").read_text())] == new
    assert json.loads((other / "eval.json").read_text())["step"] == 6 and list(other.glob("samples/*.mp4"))

    (tmp_path / "seen.toml").write_text(f"[[source]]\npath = {json.dumps(str(dataset))}\ndrop = {held_out}\n")
    assert main(["eval", f"--run-dir={run}", f"--data={dataset}"]) == 0
    assert (
        len(list(run.glob("evaluations/*"))) == 2
        and (run / "eval.json").read_bytes() == before[run / "eval.json"]
    )
    assert "trained on all" in refused(["eval", "--run-dir", run, "--data", tmp_path / "seen.toml"])


def test_a_policy_refuses_other_data_that_it_cannot_act_on(project, tmp_path):
    def opened(*settings):
        config = load_config(project.config, ["recipe=wan_policy", "sampling.history_guidance=0", *settings])
        (recipe := config.build()).open_data(slice(0, None))
        return recipe

    assets = opened().data.assets()
    tabletop.generate(new := tmp_path / "new", 2, size=32, seed=1)
    (fitting := opened(f"data.path={new}")).check_data(assets, resuming=False)
    assert fitting.other_data().startswith("new-") and len(fitting.held_out_episodes()) == 2
    for setting, message in (
        ("data.action=action[0:2]", "the dataset has"),
        ("data.source_fps=30", "has 30"),
    ):
        with pytest.raises(TrainError, match=message):
            opened(f"data.path={new}", setting).check_data(assets, resuming=False)


def test_another_dataset_is_read_at_the_rate_of_the_runs_own(project, tmp_path):
    def opened(fps):
        for number in range(3):
            frames = np.random.default_rng([fps, number]).integers(0, 256, (2 * fps, 16, 16, 3), np.uint8)
            write_video(tmp_path / str(fps) / f"{number}.mp4", frames, fps)
        return ClipData(load_config(project.config, [f"data.path={tmp_path / str(fps)}"]), slice(0, None))

    (other := opened(30)).check_against(opened(10).assets(), resuming=False)
    assert np.diff(other.held_out(0).steps).tolist() == [3] * 4
