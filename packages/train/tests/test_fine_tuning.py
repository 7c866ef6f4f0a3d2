"""From small random pipelines that diffusers saved, through `train`, and back into diffusers."""

import json
import re
import shutil
import threading
from functools import cache, partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import diffusers
import numpy as np
import peft
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from pipelines import random_pipeline
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kinoloom.data_io import open_dataset
from kinoloom.models import draw_noise
from kinoloom.models.pretrained import Pretrained, umt5, vae, write_transformer
from kinoloom.train import load_policy
from kinoloom.train.cli import main
from kinoloom.train.loop.train_step import TrainStep
from kinoloom.train.recipes.base import generators_for
from kinoloom.train.recipes.wan import videos
from kinoloom.train.recipes.wan.backbone import WanRecipe

SIDE, FRAMES, STEPS, GUIDANCE = 32, 5, 4, 2.0
INSTRUCTION, NEGATIVE = " Move to the  red &amp; blue block", "blurry"

CONFIG = f"""
recipe = "wan_i2v"
run.dir = "run"
cache.dir = "cache"
data = {{ path = %s, frames = {FRAMES}, size = [{SIDE}, {SIDE}], held_out = 0.25, statistics = false }}
text.dropout = 0.3
train = {{ steps = 3, batch_size = 2 }}
optim.lr = 3e-2
eval.clips = 2
[sampling]
steps = {STEPS}
schedule = "diffusers"
text_guidance = {GUIDANCE}
negative_text = "{NEGATIVE}"
clips = 0
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    @cache
    def folder(kind):
        path = tmp_path_factory.mktemp(kind)
        random_pipeline(kind).save_pretrained(path, max_shard_size="100KB")
        return path

    return folder


def official_clip(tower):
    state = {name.removeprefix("vision_model."): each for name, each in tower.state_dict().items()}
    tensors = {
        "textual.norm.weight": torch.ones(3),
        "visual.cls_embedding": state["embeddings.class_embedding"][None, None],
        "visual.pos_embedding": state["embeddings.position_embedding.weight"][None],
        "visual.patch_embedding.weight": state["embeddings.patch_embedding.weight"],
    }
    names = {
        "norm1": "layer_norm1",
        "norm2": "layer_norm2",
        "attn.proj": "self_attn.out_proj",
        "mlp.0": "mlp.fc1",
        "mlp.2": "mlp.fc2",
    }
    for kind in ("weight", "bias"):
        tensors[f"visual.pre_norm.{kind}"] = state[f"pre_layrnorm.{kind}"]
        tensors[f"visual.post_norm.{kind}"] = state[f"post_layernorm.{kind}"]
        for number in range(tower.config.num_hidden_layers):
            theirs, ours = f"visual.transformer.{number}", f"encoder.layers.{number}"
            tensors |= {
                f"{theirs}.{key}.{kind}": state[f"{ours}.{name}.{kind}"] for key, name in names.items()
            }
            fused = [state[f"{ours}.self_attn.{letter}_proj.{kind}"] for letter in "qkv"]
            tensors[f"{theirs}.attn.to_qkv.{kind}"] = torch.cat(fused)
    return tensors


def as_official(source, folder):
    pipeline, weights = diffusers.DiffusionPipeline.from_pretrained(source), Pretrained(source).transformer()
    write_transformer(folder, weights.config, weights.items())
    (folder / "kinoloom.json").unlink()
    settings = pipeline.vae.config
    codec = {vae.official_name(name, settings): each for name, each in pipeline.vae.state_dict().items()}
    torch.save(codec, folder / f"Wan2.{1 + settings.is_residual}_VAE.pth")
    text = {umt5.official_name(name): each for name, each in pipeline.text_encoder.state_dict().items()}
    torch.save(text, folder / "models_t5_umt5-xxl-enc-bf16.pth")
    shutil.copytree(source / "tokenizer", folder / "google/umt5-xxl")
    if pipeline.image_encoder is not None:
        torch.save(
            official_clip(pipeline.image_encoder),
            folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth",
        )
    return folder


class Tuning:
    """A run that starts from a pretrained folder, with its commands."""

    def __init__(self, project, dataset, monkeypatch):
        self.project, self.folder, self._patch = project, project.config.parent, monkeypatch
        project.config.write_text(CONFIG % json.dumps(str(dataset)))
        episode = open_dataset(dataset)[0]
        self.image, self.goal = map(
            Image.fromarray, episode.frames(episode.cameras[0], [0, len(episode) - 1])
        )
        self.image.save(self.folder / "image.png")
        self.goal.save(self.folder / "goal.png")
        self.settings = []

    def start(self, source, *settings):
        self.settings = [f"pretrained.path={source}", *settings]
        assert main(self.words()) == 0
        return self.project.curve()

    def words(self, *settings):
        return self.project.words(*self.settings, *settings)

    def export(self, layout, name="export"):
        out = self.folder / name
        assert main(["export", "--run-dir", str(self.project.run), "--to", layout, "--out", str(out)]) == 0
        return out

    def ours(self, *options):
        """What `train sample` makes, [N, H, W, 3] in [0, 1], before it is rounded to bytes."""
        made, rounded = [], videos.to_frames
        with self._patch.context() as patch:
            patch.setattr(videos, "to_frames", lambda video: made.append(video) or rounded(video))
            words = [
                "sample",
                *self.words(),
                "--instruction",
                INSTRUCTION,
                "--out",
                self.folder / "a.mp4",
                "--overwrite",
                *options,
            ]
            if "recipe=wan_t2v" not in self.settings:
                words += ["--image", self.folder / "image.png"]
            assert main([str(word) for word in words]) == 0
        return (made[0][0].movedim(0, -1).numpy() + 1) / 2

    def theirs(self, folder, lora=None, load=diffusers.DiffusionPipeline.from_pretrained, **options):
        pipeline = load(folder)
        if lora:
            pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
        if isinstance(pipeline, diffusers.WanImageToVideoPipeline):
            options["image"] = self.image
        side = SIDE // pipeline.vae_scale_factor_spatial
        return pipeline(
            prompt=INSTRUCTION,
            negative_prompt=NEGATIVE,
            height=SIDE,
            width=SIDE,
            num_frames=FRAMES,
            num_inference_steps=STEPS,
            guidance_scale=1 + GUIDANCE,
            latents=draw_noise(
                (pipeline.vae.config.z_dim, 2, side, side), generators_for("sample", positions=[0])
            ),
            **options,
        ).frames[0]


@pytest.fixture
def tuning(project, dataset, monkeypatch):
    return Tuning(project, dataset, monkeypatch)


@pytest.fixture
def loads(monkeypatch):
    """The encoders that were loaded."""
    loaded = []
    for name in ("vae", "text_encoder", "image_encoder"):
        load = getattr(Pretrained, name)
        monkeypatch.setattr(Pretrained, name, lambda *given, n=name, f=load: loaded.append(n) or f(*given))
    return loaded


def distance(video, other):
    assert video.shape == other.shape == (FRAMES, SIDE, SIDE, 3)
    return np.abs(video - other).max()


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", ["t2v", "i2v", "ti2v"])
def test_diffusers_makes_our_video_from_the_export(tuning, published, loads, kind, lora):
    settings = ["recipe=wan_t2v"] * (kind == "t2v") + ["lora.rank=2", "lora.alpha=6"] * lora
    assert main(["cache", *tuning.project.words(f"pretrained.path={published(kind)}", *settings)]) == 0
    assert sorted(loads) == ["image_encoder"] * (kind == "i2v") + ["text_encoder", "vae"]
    loads.clear()
    tuning.start(published(kind), *settings)
    assert not loads

    ours = tuning.ours()
    assert distance(ours, tuning.theirs(published(kind))) > 0.02
    assert distance(ours, tuning.theirs(tuning.export("diffusers"))) < 1e-3
    if lora:
        adapters = tuning.export("lora", "adapters.safetensors")
        assert distance(ours, tuning.theirs(published(kind), adapters)) < 1e-3
        usual = r"diffusion_model\.blocks\.\d\.(\w+_attn\.[qkvo](_img)?|ffn\.[02])\.lora_[AB]\.weight"
        assert all(re.fullmatch(usual, name) for name in load_file(adapters))


@pytest.mark.parametrize("kind", ["i2v", "ti2v"])
def test_the_official_layout_gives_the_same_run(tuning, published, tmp_path, kind):
    expected = tuning.start(published(kind))
    shutil.rmtree(tuning.project.run)
    assert tuning.start(as_official(published(kind), tmp_path / "official")) == pytest.approx(
        expected, abs=1e-5
    )
    assert distance(tuning.ours(), tuning.theirs(tuning.export("diffusers"))) < 1e-3

    again, converted = Pretrained(tuning.export("official", "again")), Pretrained(tuning.folder / "export")
    assert again.layout == "official" and again.width("text") == 12
    assert all(map(torch.equal, again.transformer().values(), converted.transformer().values()))


def test_adapters_go_on_training_in_a_run_that_starts_from_theirs(project, dataset, published, tmp_path):
    project.config.write_text(CONFIG % json.dumps(str(dataset)))
    words = project.words(f"pretrained.path={published('ti2v')}", "lora.rank=2")
    assert main(words) == 0
    second = (f"train.from={project.run}", f"run.dir={tmp_path / 'second'}", "optim.lr=1e-20")
    assert main([*words, *(f"--set={each}" for each in second)]) == 0
    curve, project.run = project.curve("held_out_loss"), tmp_path / "second"
    assert project.curve("held_out_loss")[1] == pytest.approx(curve[3]) != curve[1]


def test_a_lora_of_diffusers_starts_a_run_with_its_videos(tuning, published, refused):
    base, folder = published("t2v"), tuning.folder / "theirs"
    patterns = {"rank_pattern": {"to_v": 3}, "alpha_pattern": {"blocks.1.attn1.to_v": 1}}
    layers = ["to_q", "to_v", "ffn.net.2"]
    settings = peft.LoraConfig(r=2, lora_alpha=5, target_modules=layers, init_lora_weights=False, **patterns)
    model = diffusers.WanTransformer3DModel.from_pretrained(base / "transformer")
    model.add_adapter(settings)
    diffusers.WanPipeline.save_lora_weights(
        folder, peft.get_peft_model_state_dict(model), transformer_lora_adapter_metadata=settings.to_dict()
    )
    theirs = tuning.theirs(base, folder / "pytorch_lora_weights.safetensors")
    assert distance(theirs, tuning.theirs(base)) > 0.02

    tuning.settings = ["recipe=wan_t2v", f"pretrained.path={base}", f"train.from={folder}"]
    assert distance(tuning.ours(), theirs) < 1e-3  # Merged, as lora.rank is 0.
    assert "set lora.rank = 3" in refused(tuning.words("lora.rank=2"))
    tuning.settings += ["lora.rank=4", "lora.alpha=2", "optim.lr=1e-20", "train.steps=1"]
    assert distance(tuning.ours(), theirs) < 1e-3
    assert main(tuning.words()) == 0
    shutil.rmtree(folder)
    assert main(tuning.words("train.steps=2")) == 0
    assert distance(tuning.ours(), theirs) < 1e-3

    ours = tuning.export("lora", "ours.safetensors")
    tuning.settings += [f"train.from={ours}", f"run.dir={tuning.folder / 'next'}"]
    assert distance(tuning.ours(), theirs) < 1e-3
    save_file(load_file(ours) | {"diffusion_model.head.head.diff_b": torch.ones(64)}, ours.with_stem("more"))
    assert "changes head.head.bias" in refused(tuning.words(f"train.from={ours.with_stem('more')}"))
    assert "set pretrained.path" in refused(tuning.words("pretrained.encoders_only=true", "lora.rank=0"))


def test_an_export_says_what_it_was_trained_for(tuning, published, monkeypatch):
    negative = '模糊 "\n```\n<script>{{ x }}</script>\n---'
    settings = ["lora.rank=2", "train.steps=1", "data.fps=5"]
    tuning.start(published("ti2v"), *settings, f"sampling.negative_text={json.dumps(negative)}")
    out = tuning.folder / "export"
    assert main(["export", *tuning.words("data.frames=9", "sampling.steps=2"), "--out", str(out)]) == 0
    record, card = json.loads((out / "trained_for.json").read_text()), ModelCard.load(out / "README.md")
    assert [record[key] for key in ("size", "frames", "fps", "step")] == [[SIDE, SIDE], FRAMES, 5, 1]
    assert (record["sampling"]["steps"], record["sampling"]["negative_text"]) == (2, negative)
    assert (card.data.pipeline_tag, card.data.library_name) == ("image-to-video", "diffusers")
    for path in (*out.rglob("*.json"), out / "README.md"):
        assert str(tuning.folder.parent) not in path.read_text()

    prose, code, between, listed, _ = re.split(r"^```\w*$", card.text, flags=re.MULTILINE)
    assert "script" not in prose + between and json.loads(listed) | {"version": 1} == record
    monkeypatch.chdir(out)
    tuning.image.save("first_frame.png")
    made = []
    monkeypatch.setattr("diffusers.utils.export_to_video", lambda frames, _, fps: made.extend([frames, fps]))
    exec(code, {})
    assert made[0].shape == (FRAMES, SIDE, SIDE, 3) and made[1] == 5

    with safe_open(tuning.export("lora", "a.safetensors"), "pt") as file:
        metadata = {key: json.loads(file.metadata()[f"kinoloom.{key}"]) for key in record}
    assert metadata == record | {"sampling": record["sampling"] | {"steps": STEPS}}


def test_adapters_that_teach_text_to_video_a_first_frame(tuning, published, refused):
    tuning.start(published("t2v"), "lora.rank=2")
    assert "use --to diffusers" in refused(
        ["export", *tuning.words(), "--to=official", "--out", tuning.folder / "a"]
    )
    load = partial(diffusers.WanImageToVideoPipeline.from_pretrained, expand_timesteps=True)
    theirs = tuning.theirs(published("t2v"), tuning.export("lora", "adapters.safetensors"), load)
    assert distance(tuning.ours(), theirs) < 1e-3


def test_the_video_planners_way_runs_in_diffusers_with_the_average(tuning, published, refused):
    way = ["model.first_frame=replace_padded", "flow.forcing=rand_history", "flow.noisy_history=0.5"]
    tuning.start(published("i2v"), *way, "ema.decay=0.9", "sampling.solver=euler")
    assert distance(tuning.ours(), tuning.theirs(tuning.export("diffusers"))) < 1e-3
    assert distance(tuning.ours(), tuning.ours("--set", "ema.decay=0")) > 2e-3

    assert "use --to diffusers" in refused(
        ["export", *tuning.words(), "--to=official", "--out", tuning.folder / "a"]
    )

    weights, exported = Pretrained(published("i2v")).transformer(), tuning.folder / "planner"
    write_transformer(exported, weights.config, weights.items(), first_frame="replace_padded")
    shutil.rmtree(tuning.project.run)
    tuning.start(published("i2v"), f"pretrained.transformer={exported}", "train.steps=1")
    (spec,) = tuning.project.run.glob("checkpoints/*/assets/wan.json")
    assert json.loads(spec.read_text())["first_frame"] == "replace_padded"
    shutil.rmtree(tuning.project.run)
    (exported / "kinoloom.json").unlink()
    assert "set model.first_frame" in refused(tuning.words())


def test_an_expert_trains_its_own_noise_levels(tuning, published, monkeypatch, refused):
    from kinoloom.train.recipes.wan import video as recipe

    levels, loss = [], recipe.flow_loss
    monkeypatch.setattr(
        recipe, "flow_loss", lambda *given, **more: levels.append(given[3]) or loss(*given, **more)
    )
    tuning.start(published("experts"), "pretrained.expert=high")
    assert 0.9 <= torch.cat(levels).min() < torch.cat(levels).max() <= 1
    sample = ["sample", *tuning.words(), "--image", tuning.folder / "image.png", "--instruction", "go"]
    assert "runs both experts" in refused([*sample, "--out", tuning.folder / "a.mp4"])

    before = diffusers.DiffusionPipeline.from_pretrained(published("experts"))
    after = diffusers.DiffusionPipeline.from_pretrained(tuning.export("diffusers"))
    assert after.config.boundary_ratio == 0.9
    assert torch.equal(after.transformer_2.proj_out.weight, before.transformer_2.proj_out.weight)
    assert 0 < (after.transformer.proj_out.weight - before.transformer.proj_out.weight).abs().max() < 0.1
    assert Pretrained(tuning.export("official", "official")).has_experts


def test_a_goal_in_the_side_channels_is_the_last_image_of_diffusers(tuning, published):
    source = published("experts")
    tuning.start(source, "pretrained.expert=high", "flow.noise_range=[0, 1]", "flow.goal=true")
    exported, ours = tuning.export("diffusers"), tuning.ours("--goal", tuning.folder / "goal.png")
    shutil.rmtree(exported / "transformer_2")
    shutil.copytree(exported / "transformer", exported / "transformer_2")
    assert distance(ours, tuning.theirs(exported, last_image=tuning.goal)) < 1e-3
    assert distance(ours, tuning.theirs(exported)) > 2e-3


def test_the_cache_gives_the_losses_and_figures_of_encoding_each_step(tuning, published, loads):
    expected = tuning.start(published("i2v"), "sampling.clips=2", "cache.latents=false")
    figures = tuning.project.figures()
    assert not (tuning.folder / "cache/latents").exists() and {"psnr", "ssim"} < set(figures)
    shutil.rmtree(tuning.project.run)
    assert tuning.start(published("i2v"), "sampling.clips=2") == pytest.approx(expected, abs=1e-5)
    assert tuning.project.figures() == pytest.approx(figures, abs=1e-3)
    loads.clear()
    assert main(["eval", *tuning.words()]) == 0
    assert loads == ["vae"]


def test_changed_weights_are_noticed_and_moved_ones_are_not(tuning, published, loads, tmp_path, refused):
    def change(part):
        path = sorted(source.glob(f"{part}/*.safetensors"))[0]
        content = path.read_bytes()
        path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])

    expected = tuning.start(published("t2v"), "lora.rank=2", "checkpoint.every=2")
    shutil.rmtree(tuning.project.run / "checkpoints/step-00000003")
    source = shutil.copytree(published("t2v"), tmp_path / "moved")
    loads.clear()
    assert tuning.start(source, "lora.rank=2") == expected and not loads
    change("transformer")
    assert "does not hold the transformer" in refused(tuning.words("train.steps=4"))
    for part, name, loaded in (("vae", "VAE", "vae"), ("text_encoder", "text encoder", "text_encoder")):
        change(part)
        assert f"does not hold the {name}" in refused(tuning.words())
        shutil.rmtree(tuning.project.run)
        loads.clear()
        tuning.start(source)
        assert loads == [loaded]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [(["parallel.context=2"], 1e-4), (["lora.rank=2", "train.precision=bfloat16"], 0.03)],
    ids=["whole", "lora"],
)
def test_ranks_train_from_the_cache_without_the_encoders_libraries(
    tuning, published, forker, settings, tolerance
):
    expected = tuning.start(published("i2v"), *settings, "train.activation_checkpointing=1", "optim.lr=1e-3")
    alone = Pretrained(tuning.export("official", "alone")).transformer()
    shutil.rmtree(tuning.project.run)
    ranks = forker.ranks(
        2, tuning.words(), last_first="import sys; sys.modules.update(diffusers=None, transformers=None)"
    )
    assert [each.wait() for each in ranks] == [0, 0], [each.output for each in ranks]
    assert tuning.project.curve() == pytest.approx(expected, abs=tolerance)
    together, name = Pretrained(tuning.export("official", "together")).transformer(), "blocks.1.ffn.0.weight"
    change = alone[name] - Pretrained(published("i2v")).transformer()[name]
    assert (together[name] - alone[name]).norm() < 0.3 * change.norm()


@pytest.mark.parametrize("kind", ["i2v", "ti2v"])
def test_a_new_world_model_is_the_published_one(tuning, published, kind):
    tuning.start(published(kind), "recipe=wan_world", "lora.rank=2", "optim.lr=1e-12", "train.steps=1")
    np.save(tuning.folder / "actions.npy", np.ones((FRAMES - 1, 3)))
    ours = tuning.ours("--actions", tuning.folder / "actions.npy")
    assert distance(ours, tuning.theirs(published(kind))) < 1e-3


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("i2v", ["lora.rank=2", "parallel.strategy=fsdp"]),
        pytest.param("t2v", ["parallel.strategy=ddp", "actions.video_weight=0"], marks=pytest.mark.slow),
    ],
)
def test_a_policy_from_published_weights_in_bfloat16(tuning, published, forker, loads, kind, settings):
    policy = ["recipe=wan_policy", "actions.chunk=2", "rollout={episodes=1, max_steps=1}", "ema.decay=0.5"]
    words = tuning.words(f"pretrained.path={published(kind)}", "train.precision=bfloat16", *policy, *settings)
    forker.run(2, words)
    here = [f"cache.dir={tuning.folder / 'cache'}"]
    ours, exported = load_policy(tuning.project.run), load_policy(tuning.export("policy"), here)
    assert len(loads) == 2 * (2 + (kind == "i2v"))
    seen = {"image": tuning.image, "state": np.zeros(3), "prompt": INSTRUCTION}
    actions = ours.act(seen)
    assert actions.dtype == np.float32 and np.array_equal(actions, exported.act(seen))
    ours.reset()
    assert np.array_equal(actions, ours.act(seen))
    ours.reset()
    assert not np.array_equal(actions, ours.act(seen | {"prompt": NEGATIVE}))


@pytest.mark.parametrize(
    ("kind", "settings"), [("t2v", ["recipe=wan_t2v"]), ("i2v", ["lora.rank=2"]), ("ti2v", [])]
)
def test_published_weights_are_sampled_without_training(tuning, published, capsys, kind, settings):
    tuning.settings = [f"pretrained.path={published(kind)}", "data.path=gone", *settings]
    assert distance(tuning.ours(), tuning.theirs(published(kind))) < 1e-3
    assert "without any training" in capsys.readouterr().err and not tuning.project.run.exists()


def test_published_weights_are_evaluated_and_a_fine_tune_starts_with_their_videos(tuning, published, loads):
    tuning.settings = [f"pretrained.path={published('i2v')}", "lora.rank=2", "sampling.clips=2"]
    assert main(["eval", *tuning.words()]) == 0
    run, figures = tuning.project.run, tuning.project.figures()
    assert figures["step"] == 0 and {"psnr", "held_out_loss"} < set(figures) and not tuning.project.saved()
    base = (run / "samples/held-out-01.mp4").read_bytes()
    assert main(["cache", *tuning.words()]) == 0
    loads.clear()
    assert main(tuning.words()) == 0
    assert base == (run / "samples/step-00000000/held-out-01.mp4").read_bytes()
    assert base != (run / "samples/held-out-01.mp4").read_bytes() and set(loads) == {"vae"}


def test_the_shift_is_that_of_the_folders_scheduler_and_is_exported(tuning, published, tmp_path):
    source = shutil.copytree(published("ti2v"), tmp_path / "source")
    scheduler = "scheduler/scheduler_config.json"
    (source / scheduler).write_text(
        json.dumps(json.loads((source / scheduler).read_text()) | {"flow_shift": 8})
    )
    tuning.start(source, "optim.lr=1e-12")
    assert (
        distance(tuning.ours(), tuning.theirs(source))
        < 1e-3
        < distance(tuning.ours(), tuning.theirs(published("ti2v")))
    )
    assert json.loads((tuning.export("diffusers") / scheduler).read_text())["flow_shift"] == 8


def test_the_vae_encodes_alike_with_its_fast_settings(published):
    video, source = torch.rand(2, 3, 9, 32, 32) * 2 - 1, Pretrained(published("t2v"))
    exact, fast = source.vae().encode(video), source.vae()
    fast.speed_up_encoding(torch.bfloat16, compiled=True)
    with torch.compiler.set_stance(force_backend="eager"):
        latents = fast.encode(video)
    assert latents.dtype == torch.float32 and 0 < (latents - exact).norm() < 0.03 * exact.norm()
    assert torch.equal(fast.decode(exact), source.vae().decode(exact))


def test_encoders_are_loaded_before_the_first_step(tuning, published, loads, monkeypatch):
    seen, step = [], TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", lambda *given: seen.append(len(loads)) or step(*given))
    tuning.start(published("i2v"), "cache.latents=false", "train.steps=1")
    assert seen == [3]


def test_a_small_new_transformer_on_pretrained_encoders(tuning, published, monkeypatch, refused):
    built, network = [], WanRecipe.network
    monkeypatch.setattr(
        WanRecipe, "network", lambda *given: built.append(network(*given).head.modulation) or network(*given)
    )
    sizes = ["model.dim=24", "model.num_heads=2", "model.num_layers=1", "train.steps=1"]
    tuning.start(published("i2v"), "recipe=wan_toy", "pretrained.encoders_only=true", *sizes)
    config = Pretrained(tuning.export("diffusers")).transformer().config
    assert (config.num_layers, config.text_dim, config.image_dim) == (1, 12, 10) and built[0].is_meta
    shutil.rmtree(tuning.project.run)
    tuning.start(published("i2v"), *tuning.settings[1:], "model.prediction=clean")
    assert "other programs lack (prediction)" in refused(
        ["export", *tuning.words(), "--out", tuning.folder / "a"]
    )


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        ("i2v", "recipe=wan_t2v", 'set recipe = "wan_i2v"'),
        ("i2v", "model.first_frame=replace", "takes 36 channels"),
        ("i2v", "sampling.history_guidance=1", "set it to 0"),
        ("t2v", "model.first_frame=concat", 'set model.first_frame to "replace"'),
        ("t2v", "model.preset=wan2.1-t2v-1.3b", "does not have the sizes"),
        ("t2v", "model.dim=24", "model.dim has no effect"),
        ("t2v", "pretrained.expert=low", "remove pretrained.expert"),
        ("t2v", "pretrained.path=Wan-AI/Wan2.1-T2V-1.3B", "goes in pretrained.hub"),
        ("t2v", "pretrained.path={source}/vae", "holds no Wan transformer|not beside it"),
        ("ti2v", "data.size=[48, 48]", r"multiples of \[32, 32\]"),
        ("experts", "run.seed=0", "set pretrained.expert"),
    ],
)
def test_settings_that_do_not_fit_the_weights(tuning, published, refused, kind, setting, message):
    source = published(kind)
    assert re.search(
        message, refused(tuning.words(f"pretrained.path={source}", setting.format(source=source)))
    )


def test_an_encoder_with_a_tensor_missing_is_not_filled_up_at_random(tuning, published, tmp_path, refused):
    source = shutil.copytree(published("t2v"), tmp_path / "source")
    settings = json.loads((source / "text_encoder/config.json").read_text())
    (source / "text_encoder/config.json").write_text(json.dumps(settings | {"num_layers": 3}))
    assert "text_encoder lacks encoder.block.2" in refused(tuning.words(f"pretrained.path={source}"))


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """A server on loopback that stands in for the Hub, with one model. Gives the files that were fetched."""
    from huggingface_hub import constants

    source, commit, fetched = published("experts"), "c" * 40, []
    files = {str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*") if path.is_file()}
    tree = [
        {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
        for name, data in files.items()
    ]

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            name = path.partition(f"/resolve/{commit}/")[2]
            info = {"id": "robots/wan", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            body = files.get(name) or json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(200 if "robots/wan/" in f"{path}/" else 404)
            for header in {
                "Content-Length": len(body),
                "ETag": sha1(body).hexdigest(),
                "X-Repo-Commit": commit,
            }.items():
                self.send_header(*header)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            fetched.append(name)
            self.wfile.write(body)

        def log_message(self, *given):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield fetched
        server.shutdown()


def test_from_the_hub_only_what_is_used_is_fetched(tuning, published, hub, monkeypatch, refused):
    expected = tuning.start(published("experts"), "pretrained.expert=low")
    shutil.rmtree(tuning.project.run)
    tuning.settings = ["pretrained.hub=robots/wan", "pretrained.expert=low"]
    assert "robots/none could not be had" in refused(tuning.words("pretrained.hub=robots/none"))
    assert main(tuning.words()) == 0 and tuning.project.curve() == expected
    assert {name.partition("/")[0] for name in hub if name.endswith(".safetensors")} == {
        "transformer_2",
        "vae",
        "text_encoder",
    }
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.clear()
    assert main(tuning.words("train.steps=4")) == 0 and not hub
