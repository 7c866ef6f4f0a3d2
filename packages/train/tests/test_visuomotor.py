import json
import shutil
from copy import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kinoloom.data_io import LeRobotWriter
from kinoloom.train import load_config, load_policy
from kinoloom.train.cli import main

CONFIG = """
recipe = "visuomotor"
run.dir = "run"
cache = { dir = "cache", frames_gb = 0.01 }
data = { path = %s, camera = ["left", "right"], size = [16, 32], held_out = 0.2 }
history = { frames = [-1, 0], state = [-1, 0] }
actions.chunk = 1
encoder = { width = 8, dilations = [1], stride = 4, keypoints = 4 }
head = { width = 32, depth = 1 }
augment = { shift = 0, draws = 2 }
train = { steps = 4, batch_size = 16 }
optim = { kind = "muon", lr = 1e-2, cooldown = 0.5 }
ema.decay = 0.5
"""


def scene(red, green):
    """A red bar in the left camera and a green one in the right, each at a column from 0 to 28."""
    left, right = np.zeros((2, 16, 32, 3), np.uint8)
    left[:, red : red + 4, 0] = right[:, green : green + 4, 1] = 255
    return {"left": left, "right": right}


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """The action is the column of the bar that the instruction names first."""
    path, rng = tmp_path_factory.mktemp("bars") / "data", np.random.default_rng(0)
    with LeRobotWriter(path, 10, quality="lossless") as writer:
        for number in range(10):
            red, green = rng.integers(29, size=(2, 40, 1))
            task, target = ("red before green", red) if number % 2 else ("green before red", green)
            scenes = [scene(*pair) for pair in np.hstack([red, green])]
            columns = {"observation.state": rng.random((40, 2), np.float32), "action": target.astype("f4")}
            writer.add_episode(
                task, columns, {key: np.stack([each[key] for each in scenes]) for key in scenes[0]}
            )
    return path


@pytest.fixture
def project(project, bars):
    project.config.write_text(CONFIG % json.dumps(str(bars)))
    return project


def test_it_learns_to_look_where_the_instruction_says_and_cannot_when_blind(project, tmp_path):
    assert main(project.words("train.steps=600")) == 0
    assert main(["export", "--run-dir", str(project.run), "--out", str(tmp_path / "policy")]) == 0
    policy = load_policy(tmp_path / "policy")
    errors = []
    for red, green in np.random.default_rng(1).integers(29, size=(20, 2)):
        for prompt, column in ("red before green", red), ("green before red", green):
            policy.reset()
            policy.observe({**scene(15, 10), "state": [0.5, 0.5]})
            errors.append(policy.act({**scene(red, green), "state": [0.5, 0.5], "prompt": prompt}) - column)
    assert np.abs(errors).mean() < 2.5  # Ignoring the instruction would cost 4.8.
    seeing = project.figures()["action_error"]
    shutil.rmtree(project.run)
    assert main(project.words("train.steps=50", "encoder.keypoints=0")) == 0
    assert seeing < 2 < 4 < project.figures()["action_error"]


@pytest.mark.parametrize("settings", [(), ("parallel.strategy=ddp", "train.accumulation=2")])
def test_ranks_give_the_same_run(project, forker, settings):
    alone = copy(project)
    alone.run = project.run.with_name("alone")
    assert main(project.words("augment.shift=0.1", f"run.dir={alone.run}")) == 0
    forker.run(2, project.words("augment.shift=0.1", *settings))
    project.assert_curves_of(alone)


def test_sharded_ranks_train_in_bfloat16(project, forker):
    forker.run(2, project.words("train.precision=bfloat16"))
    assert np.isfinite(project.figures()["action_error"])


def publish(kind, folder):
    import transformers

    torch.manual_seed(0)
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
        model = transformers.ResNetForImageClassification(config)
        model(torch.randn(4, 3, 32, 32))  # So that batch norm has statistics of its own.
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
        model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, patch_size=7))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 4]}'
    )
    return model.base_model.eval()


@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
def test_a_pretrained_encoder_gives_its_features_and_its_export_stands_alone(project, tmp_path, kind):
    from kinoloom.models.pretrained import Backbone

    source = tmp_path / "source"
    published, backbone = publish(kind, source), Backbone(Backbone.describe(str(source)))
    weights = backbone.published_weights(str(source))
    backbone.load_state_dict(weights, assign=True)
    pictures = torch.randint(256, (2, 28, 28, 3), dtype=torch.uint8)
    pixels = (pictures / 255 - torch.tensor([0.1, 0.2, 0.3])) / torch.tensor([1, 2, 4])
    expected = published(pixels.permute(0, 3, 1, 2)).last_hidden_state
    expected = expected if kind == "resnet" else expected[:, 1:].mT.unflatten(2, (4, 4))
    torch.testing.assert_close(backbone(pictures), torch.nn.functional.group_norm(expected, 1))

    assert main(project.words(f"encoder.pretrained={source}", "fine_tuning.encoder_lr=1e-4")) == 0
    shutil.rmtree(source)
    assert main(["export", "--run-dir", str(project.run), "--out", str(tmp_path / "policy")]) == 0
    tuned = load_file(tmp_path / "policy/weights.safetensors")
    moved = max((tuned[f"encoder.1.{name}"] - each).abs().max() for name, each in weights.items())
    assert 1e-5 < moved < 1e-3
    observation = {**scene(0, 0), "state": [0, 0], "prompt": "red before green"}
    assert load_policy(tmp_path / "policy").act(observation).shape == (1, 1)


def test_a_pretrained_encoder_trains_on_copies_of_the_model(project, forker, tmp_path):
    publish("dinov2", tmp_path / "source")
    forker.run(2, project.words(f"encoder.pretrained={tmp_path / 'source'}", "parallel.strategy=ddp"))
    assert len(project.curve()) == 4


def test_a_folder_counts_from_the_config_and_only_settings_are_fetched_to_plan(
    project, tmp_path, monkeypatch
):
    folder, asked = project.config.with_name("source"), []
    publish("resnet", folder)
    project.config.write_text(project.config.read_text().replace("width = 8", 'pretrained = "source"'))
    monkeypatch.chdir(folder)
    assert load_config(project.config).encoder.pretrained == str(folder.resolve())
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda *name, **files: asked.append((name, files["allow_patterns"])) or folder,
    )
    assert main(["plan", *project.words("encoder.pretrained=lab/resnet")]) == 0
    assert asked == [(("lab/resnet",), ["config.json", "preprocessor_config.json"])]


def test_a_plan_counts_the_cameras_and_the_frozen_parts(project, capsys):
    def plan(*settings):
        assert main(["plan", "--json", *project.words(*settings)]) == 0
        return json.loads(capsys.readouterr().out)

    whole, frozen = plan(), plan("train.freeze=['encoder']")
    encoder = (4 * 4 * 3 + 1) * 32 + 3 * 3 * 32 * 8 + 2 * 8
    assert whole["trained_parameters"] == frozen["parameters"] == frozen["trained_parameters"] + 2 * encoder
    assert plan("data.camera=left")["flops_per_step"] < whole["flops_per_step"] > frozen["flops_per_step"]
    large = [plan("data.size=[256, 256]", f"train.batch_size={size}") for size in (1000, 2000)]
    small, double = (each["memory_parts_gb"]["activations"] for each in large)
    assert double == pytest.approx(2 * small, rel=0.01) and small > 1000 * 2 * 256 * 256 * 3 / 1e9


def test_a_dataset_without_cameras_trains_on_its_state(project, bars, refused, tmp_path):
    rng, config = np.random.default_rng(0), tmp_path / "filled.toml"
    with LeRobotWriter(tmp_path / "numbers", 10) as writer:
        for state in rng.uniform(-1, 1, (8, 30, 1)).astype("f4"):
            writer.add_episode("go", {"observation.state": state, "action": -3 * state}, {})
    assert main(["init", str(tmp_path / "numbers"), "--from", "visuomotor", "--out", str(config)]) == 0
    settings = [f"run.dir={project.run}", f"cache.dir={tmp_path / 'cache'}", "actions.chunk=1"]
    settings += ["train={steps=200, batch_size=16, precision='float32'}", "head={width=32, depth=1}"]
    settings += ["cache.frames_gb=0.01"]
    assert main(["--config", str(config), *(f"--set={each}" for each in settings)]) == 0
    assert load_policy(project.run).act({"state": [0.5]})[0, 0] == pytest.approx(-1.5, abs=0.4)
    mixed = [f"data.mix.a.path={bars}", f"data.mix.b.path={tmp_path / 'numbers'}", "data.path=none"]
    assert "numbers has no camera" in refused(
        project.words(*mixed, "data.camera=none", f"run.dir={tmp_path}/b")
    )


def test_wrong_settings_are_refused(project, refused, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "no image backbone" in refused(project.words(f"encoder.pretrained={tmp_path}"))
    assert "must rise and end in 0" in refused(project.words("history.frames=[0, -1]"))
    assert "use multiples of 4" in refused(project.words("data.size=[18, 32]"))
