"""What a first day on GPUs would meet, shown on the CPU."""

import re
import shutil
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from forker import until
from torch.distributed.checkpoint import filesystem
from torch.utils._python_dispatch import TorchDispatchMode

from kinoloom.train import load_config
from kinoloom.train.checkpoint import saver
from kinoloom.train.cli import main
from kinoloom.train.data import statistics
from kinoloom.train.distributed import world
from kinoloom.train.distributed.ranks import check_ranks
from kinoloom.train.recipes.wan.encoders import Encoders

ROOT = Path(__file__).parents[3]
CACHED = ("cache.latents=true", "train.steps=3")


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or original(*given, **named))
    return calls


def test_a_copy_of_the_dataset_encodes_nothing_again(project, dataset, tmp_path, monkeypatch):
    assert main(project.words(*CACHED)) == 0
    expected, copy = project.curve(), shutil.copytree(dataset, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(project.run)
    encoded, embedded = (count_calls(monkeypatch, Encoders, name) for name in ("clips", "embed"))
    assert main(project.words(*CACHED, f"data.path={copy}")) == 0
    assert not encoded and not embedded and project.curve() == expected


def test_machines_with_their_own_copies_share_one_latent_cache(project, dataset, tmp_path, forker):
    assert main(project.words("train.steps=3", "cache.latents=false")) == 0
    expected, copy = project.curve(), shutil.copytree(dataset, tmp_path / "copy")
    shutil.rmtree(project.run)
    own = ["--set", f"data.path={copy}", "--set", f"cache.dir={tmp_path / 'local'}"]

    ranks = forker.ranks(2, project.words(*CACHED), last_words=own)
    assert [each.wait() for each in ranks] == [2, 2] and "put cache.latents_dir on a disk" in ranks[0].output
    assert not list(tmp_path.rglob("*.safetensors"))

    ranks = forker.ranks(2, project.words(*CACHED, f"cache.latents_dir={tmp_path / 'all'}"), last_words=own)
    assert [each.wait() for each in ranks] == [0, 0], [each.output for each in ranks]
    assert project.curve() == pytest.approx(expected, abs=1e-4)


def test_a_cache_that_would_not_fit_is_refused_before_it_is_begun(project, monkeypatch, refused):
    needed = (3 * 7 + 5) * 4 * 5 * 3 * 4 * 4
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 1))
    assert "26 new clips" in refused(project.words(*CACHED))
    assert not list(project.config.parent.rglob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed))
    assert main(project.words(*CACHED)) == 0


def test_an_error_is_printed_without_waiting_for_the_other_ranks(toys, forker):
    for_ever = "import time, torch.distributed as d; d.destroy_process_group = lambda: time.sleep(3000)"
    ranks = forker.ranks(2, toys("a").words("toy.not_finite=[9]"), last_first=for_ever)
    assert [each.wait() for each in ranks] == [1, 1] and "lower optim.lr" in ranks[1].output


def test_the_timeout_is_a_setting(toys, forker):
    toy = toys("a")
    stall = """
import itertools, time, toy_recipe
calls, loss = itertools.count(), toy_recipe.ToyRecipe.loss
toy_recipe.ToyRecipe.loss = lambda *given: time.sleep(3000 * (next(calls) == 3)) or loss(*given)
"""
    first, second = forker.ranks(2, toy.words("parallel.timeout_minutes=0.05"), last_first=stall)
    until(lambda: first.poll() is not None)
    assert first.wait() == second.wait() == 1
    assert "rank 1 did not answer within parallel.timeout_minutes = 0.05" in first.output + second.output


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine's GPU may work")
def test_a_gpu_that_pytorch_cannot_use_is_refused_before_the_data_is_touched(
    project, tmp_path, monkeypatch, refused, capsys
):
    monkeypatch.setattr(world, "_DEVICES", tmp_path)
    (tmp_path / "nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert 'set CUDA_VISIBLE_DEVICES=""' in refused(project.words(*CACHED)) and not project.run.exists()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(project.words(*CACHED)) == 0
    assert capsys.readouterr().err.startswith("1 process on cpu, in float32\n")


def test_a_save_holds_few_host_copies_at_once(finished, project, monkeypatch):
    held, most, values = weakref.WeakSet(), [], filesystem._SerialCpuLoader.values

    def copied(loader):
        for tensor, item in values(loader):
            held.add(copy := tensor.clone())
            most.append(sum(each.nbytes for each in held))
            yield copy, item

    monkeypatch.setattr(filesystem._SerialCpuLoader, "values", copied)
    monkeypatch.setattr(saver, "_FILE_BYTES", 20_000)
    assert main(project.words("checkpoint.asynchronous=false")) == 0
    total = sum(path.stat().st_size for path in project.run.glob("checkpoints/*20/tensors/*.distcp"))
    assert max(most) < 80_000 < total / 4
    shutil.rmtree(project.run / "checkpoints/step-00000020")
    assert main(project.words()) == 0 and project.curve() == finished.curve()


def test_ranks_talk_once_in_a_step(toys, forker, tmp_path):
    toy, log = toys("a"), tmp_path / "talk"
    counting = f"""
import torch.distributed as dist
for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast_object_list"):
    def counted(*given, call=getattr(dist, name), **named):
        if named.get("group") is not None and named["group"].group_desc == "undefined":
            open({str(log)!r}, "a").write("x")
        return call(*given, **named)
    setattr(dist, name, counted)
"""
    counts = []
    for steps in (3, 13):
        words = toy.words(
            f"train={{steps={steps}, accumulation=2}}",
            "eval.every=0",
            "checkpoint.every=0",
            "eval.videos_every=0",
        )
        assert [each.wait() for each in forker.ranks(2, words, last_first=counting)] == [0, 0]
        counts.append(len(log.read_text()))
        log.unlink()
        shutil.rmtree(toy.run)
    assert counts[1] - counts[0] == 10


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_a_mesh_of_one_rank_gives_the_same_run(finished, project, forker, strategy):
    check = f"""
from kinoloom.train.loop.train_step import TrainStep
def checked(self, *given, call=TrainStep.__call__):
    assert type(self._model).__name__.startswith({"FSDP" if strategy == "fsdp" else "DistributedData"!r})
    return call(self, *given)
TrainStep.__call__ = checked
"""
    run = forker.start(
        project.words("parallel.single_rank=true", f"parallel.strategy={strategy}"), first=check
    )
    assert run.wait() == 0 and f"1 rank with {strategy} on cpu" in run.output, run.output
    project.assert_curves_of(finished)


@pytest.mark.parametrize(("keep", "attentions"), [("false", 8), ("true", 6)])
def test_recomputed_blocks_can_keep_their_self_attention(finished, project, keep, attentions):
    calls = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, kinds, args=(), kwargs=None):
            calls[operation.__name__] += (
                args[0].requires_grad if "attention_for_cpu." in operation.__name__ else 0
            )
            return operation(*args, **kwargs or {})

    settings = "train.activation_checkpointing=1", f"train.keep_attention={keep}", "eval.videos_every=0"
    with Counting():
        assert main(project.words(*settings, "train.steps=1", "sampling.clips=0", "data.held_out=0")) == 0
    assert calls["_scaled_dot_product_flash_attention_for_cpu.default"] == attentions
    shutil.rmtree(project.run)
    assert main(project.words(*settings)) == 0
    project.assert_curves_of(finished)


def test_float8_products_come_from_torchao_and_stay_close(project, refused):
    common = ["model={dim=32, ffn_dim=32}", "train.precision=bfloat16", "train.steps=6"]
    assert main(project.words(*common)) == 0
    expected = project.curve()
    shutil.rmtree(project.run)
    assert main(project.words(*common, "train.fp8=true")) == 0
    assert expected != project.curve() == pytest.approx(expected, abs=0.02)
    assert main(["eval", *project.words(*common)]) == 0
    shutil.rmtree(project.run)
    assert "needs bfloat16" in refused(project.words("train.fp8=true"))
    assert "multiples of 16" in refused(project.words("train.fp8=true", "train.precision=bfloat16"))


def test_a_missing_login_is_found_before_any_work(toys, forker, tmp_path):
    toy = toys("a")
    homes = dict.fromkeys(("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    nowhere = {
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "online",
    }
    no_key = "import os; os.environ.pop('WANDB_API_KEY', None)"
    run = forker.start(toy.words("log.wandb=planner"), first=no_key, **homes, **nowhere)
    assert run.wait() == 2 and "run `wandb login`" in run.output and not toy.run.exists()


def test_sound_data_is_not_read_twice_for_the_sake_of_skipping(project, monkeypatch):
    tried = count_calls(monkeypatch, statistics, "_readable")
    assert main(project.words("data.skip_bad=0.5", "train.steps=1")) == 0 and not tried


def test_a_step_can_be_profiled(toys):
    toy = toys("a")
    assert main(toy.words("log.profile_step=2")) == 0
    assert (
        "aten::addmm" in (toy.run / "profile.txt").read_text()
        and (toy.run / "profile.json.gz").stat().st_size
    )


def test_the_slurm_script_fits_the_config_that_it_is_shown_with():
    page = (ROOT / "docs/guides/clusters.md").read_text(encoding="utf-8")
    nodes, gpus = (int(re.search(rf"#SBATCH --{name}=(\d+)", page)[1]) for name in ("nodes", "gpus-per-node"))
    config, setting = re.search(r"sbatch train.sbatch --config (\S+) --set (\S+)`", page).groups()
    check_ranks(load_config(ROOT / config, [setting]), nodes * gpus, training=True)
    assert 'srun --cpus-per-task="$SLURM_CPUS_PER_TASK"' in page


@pytest.mark.parametrize(
    ("config", "settings", "shift"),
    [
        ("wan_1.3b.toml", [], 5),
        ("wan_14b.toml", [], 3),
        ("wan_14b.toml", ["data.size=[720, 1280]"], 5),
        ("wan_14b.toml", ["model.preset=wan2.2-ti2v-5b"], 5),
        ("wan_14b.toml", ["model.preset=wan2.2-t2v-a14b"], 12),
        ("wan_14b.toml", ["model.preset=wan2.2-i2v-a14b"], 5),
        ("wan_1.3b.toml", ["version=1"], 3),
        ("wan_toy.toml", [], 3),
    ],
)
def test_each_published_model_has_the_shift_of_wans_own_code(config, settings, shift):
    loaded = load_config(ROOT / "configs" / config, settings)
    assert loaded.flow.shift == loaded.sampling.shift == shift
