"""Every recipe through the real command on a device other than the CPU: the GPU, or else a pretend one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kinoloom.data_io import tabletop
from kinoloom.train.config.registry import RECIPES

ROOT = Path(__file__).parents[2]

ENVIRONMENT = dict(os.environ)
"""As it was before other tests hid the GPU."""

SHORT = ["train.steps=3", "train.batch_size=4", "checkpoint.every=2", "eval.clips=2", "eval.videos=1"]
WAN = ["data.size=[32, 32]", "data.held_out=0.25", "sampling.steps=2", "eval.videos_every=3", "ema.decay=0.5"]
STAND_IN = [*WAN, "codec.clips=8", "model.num_layers=1"]
IMAGINING = ["expert.reads_future=0.5", "sampling.imagine_steps=1", "augment={shift=0.1, state_noise=0.1}"]
CASES = {
    "wan_i2v": ("wan_i2v.toml", STAND_IN),
    "wan_t2v": ("configs/wan_t2v.toml", STAND_IN),
    "wan_toy": ("configs/wan_toy.toml", [*STAND_IN, "train.accumulation=2"]),
    "wan_world": ("configs/wan_world.toml", STAND_IN),
    "wan_policy": ("configs/wan_policy.toml", [*STAND_IN, *IMAGINING, "rollout={episodes=2, max_steps=2}"]),
    "visuomotor": ("configs/visuomotor.toml", ["data.size=[32, 32]", "rollout={episodes=2, max_steps=2}"]),
    "pc_bfs": ("configs/pc_bfs.toml", ["mazes.count=4", "search={tests=[[8, 2]], max_bfs_steps=3}"]),
}
TUNING = [
    *WAN,
    "data.frames=5",
    "data.fps=none",
    "data.workers=0",
    "model.preset=none",
    "train.accumulation=2",
]
ONE_WAIT = ["train/loop/train_step.py: norm, *totals = on_device.tolist()"]


def has_gpu():
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return Path("/dev/nvidiactl").exists() and not subprocess.call(
        [sys.executable, "-c", code], env=ENVIRONMENT
    )


needs_a_gpu = pytest.mark.skipif(not has_gpu(), reason="the pretend device has no NCCL, compiler or float8")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    tabletop.generate(folder / "data", 8, size=32)
    Image.new("RGB", (32, 32), "teal").save(folder / "scene.png")
    np.save(folder / "actions.npy", np.zeros((16, 3)))
    return folder


@pytest.fixture(scope="module")
def command(folder):
    script, pipe = Path(__file__).with_name("on_device.py"), subprocess.PIPE
    environment = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        [sys.executable, script], stdin=pipe, stdout=pipe, text=True, env=environment
    ) as child:

        def run(*words, plant=""):
            print(json.dumps({"words": list(map(str, words)), "plant": plant}), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield run


@pytest.fixture
def train(command, folder, tmp_path):
    """Gives the losses, and each step's waits."""

    def run(config, *settings, name="run", plant="", fails=False):
        data = [] if "pc_bfs" in config else [f"data.path={folder / 'data'}"]
        settings = [*SHORT, *data, f"run.dir={tmp_path / name}", f"cache.dir={folder / 'cache'}", *settings]
        answer = command(
            "--config", ROOT / config, "--nproc=1", *(f"--set={s}" for s in settings), plant=plant
        )
        if fails:
            return answer.get("error", "")
        assert answer.get("status") == 0, answer.get("error")
        rows = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return [row["loss"] for row in rows], answer["waits"]

    return run


@pytest.fixture(scope="module")
def published(folder):
    from pipelines import random_pipeline

    random_pipeline("i2v").save_pretrained(folder / "wan")
    return f"pretrained.path={folder / 'wan'}"


ON_THE_CPU = (
    "mock.patch('kinoloom.train.distributed.world.local_device', lambda: torch.device('cpu')).start()"
)


def test_every_recipe_has_a_case():
    assert set(CASES) == set(RECIPES)


@pytest.mark.parametrize("recipe", CASES)
def test_a_recipe_trains_resumes_and_samples_with_one_wait_a_step(train, command, folder, tmp_path, recipe):
    config, settings = CASES[recipe]
    on_the_cpu, _ = train(config, *settings, "train.precision=float32", name="cpu", plant=ON_THE_CPU)
    losses, waits = train(config, *settings)
    assert losses == pytest.approx(on_the_cpu, rel=0.05) and losses != on_the_cpu
    assert waits[1:] == [ONE_WAIT] * 2
    assert train(config, *settings, "train.steps=4")[0][:3] == losses

    prompt = ["--image", folder / "scene.png"] if recipe != "wan_t2v" else []
    prompt += ["--actions", folder / "actions.npy"] if recipe == "wan_world" else []
    if recipe not in ("wan_policy", "visuomotor", "pc_bfs"):
        words = ["sample", "--run-dir", tmp_path / "run", "--instruction", "go", "--out", tmp_path / "a.mp4"]
        answer = command(*words, *prompt)
        assert answer.get("status") == 0, answer.get("error")


def test_distances_and_a_table_of_prompts(train, command, folder, tmp_path):
    from networks import random_network

    network = f"eval.network={random_network(tmp_path / 'eye')}"
    train("wan_i2v.toml", *STAND_IN, network, "data.held_out=0.6", "train.steps=1", "eval.videos_every=0")
    assert json.loads((tmp_path / "run" / "eval.json").read_text())["frechet_eye"] > 0
    (table := folder / "prompts.csv").write_text("prompt,image\ngo,scene.png\nstop,scene.png\n")
    words = ["sample", "--run-dir", tmp_path / "run", "--prompts", table, "--out", tmp_path, "--nproc=1"]
    answer = command(*words)
    assert answer.get("status") == 0 and len(list(tmp_path.glob("*.mp4"))) == 2, answer.get("error")


@pytest.mark.parametrize("config", ["configs/wan_1.3b.toml", "configs/wan_1.3b_lora.toml"])
def test_a_fine_tune_from_the_cache_waits_once_a_step(train, published, folder, config):
    prompt = f"eval.prompts.mine={{instruction='go', image='{folder / 'scene.png'}'}}"
    settings = [*TUNING, published, prompt, "train.compile=false"]
    on_the_cpu, _ = train(config, *settings, name="cpu", plant=ON_THE_CPU)
    losses, waits = train(config, *settings)
    assert losses == pytest.approx(on_the_cpu, rel=0.05) and losses != on_the_cpu
    assert waits[1:] == [ONE_WAIT] * 2


def test_a_fine_tune_that_encodes_in_every_step(train, published):
    settings = [*TUNING, published, "train.compile=false", "train.steps=1", "sampling.clips=0"]
    cached, _ = train("configs/wan_1.3b.toml", *settings, name="cached")
    assert train("configs/wan_1.3b.toml", *settings, "cache.latents=false")[0] == pytest.approx(
        cached, rel=0.02
    )


@pytest.mark.parametrize(
    "forgetful",
    [
        "kinoloom.models.flow.to_device",
        "kinoloom.train.recipes.wan.encoders.to_device",
        "kinoloom.train.loop.batches._to_device",
    ],
)
def test_a_tensor_that_is_left_on_the_cpu_fails(train, forgetful):
    config, settings = CASES["wan_i2v"]
    plant = f"mock.patch({forgetful!r}, lambda tensor, _: tensor).start()"
    assert "same device" in train(config, *settings, plant=plant, fails=True)


def test_a_needless_wait_is_seen(train):
    config, settings = CASES["wan_i2v"]
    plant = "mock.patch('kinoloom.models.flow.to_device', lambda tensor, device: tensor.to(device)).start()"
    assert len(train(config, *settings, plant=plant)[1][-1]) == 2


@needs_a_gpu
@pytest.mark.parametrize(
    "settings",
    [
        ["parallel.single_rank=true", "parallel.strategy=fsdp"],
        ["parallel.single_rank=true", "parallel.strategy=ddp"],
        [
            "train.compile=true",
            "train.activation_checkpointing=1",
            "train.keep_attention=true",
            "sampling.clips=0",
        ],
        ["train.fp8=true"],
    ],
    ids=["fsdp", "ddp", "compiled", "fp8"],
)
def test_what_only_a_gpu_has_gives_the_same_losses(train, settings):
    config, small = CASES["wan_i2v"]
    plain, _ = train(config, *small, name="plain")
    assert train(config, *small, *settings)[0] == pytest.approx(plain, rel=0.05)


def test_collapsed_text_has_a_multiple_of_128_keys_on_the_device(train, published):
    plant = """
from kinoloom.models.wan import padding, transformer

def collapse(text, used=None):
    kept, bias = padding.collapse(text, used)
    assert kept.shape[1] == bias.shape[-1] == 128
    return kept, bias

mock.patch.object(transformer, "collapse", collapse).start()
"""
    train("configs/wan_1.3b.toml", *TUNING, published, "train={compile=false, steps=1}", plant=plant)
