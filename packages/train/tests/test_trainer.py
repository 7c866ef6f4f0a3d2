"""What the loop offers any recipe, shown on the toy one."""

import json
import sys
from copy import copy

import pytest
import torch
import toy_recipe
from torch._dynamo.testing import CompileCounter
from torch.distributed.checkpoint import FileSystemReader

from kinoloom.train.checkpoint import tensors as checkpoint
from kinoloom.train.checkpoint.metadata import CheckpointMetadata
from kinoloom.train.cli import main


def weights(project, step, *, ema=False):
    return dict(
        checkpoint.read_weights(
            CheckpointMetadata.read(project.run / f"checkpoints/step-{step:08d}"), ema=ema
        )
    )


def first_model():
    torch.manual_seed(0)
    model = toy_recipe.Net()
    given = dict(toy_recipe.ToyRecipe(toy_recipe.Toy()).initial_weights(model))
    cast = {name: each.to(model.get_parameter(name).dtype) for name, each in given.items()}
    model.load_state_dict(cast, strict=False, assign=True)
    return model


def loss_of(model, positions):
    batch = torch.utils.data.default_collate([toy_recipe.sample(each) for each in positions])
    return (model(batch["x"]) - batch["y"]).square().mean()


def test_the_run_equals_a_plain_loop_with_pytorchs_own_average(toys):
    toy, model = toys("a"), first_model()
    assert main(toy.words()) == 0
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, (0.9, 0.95), weight_decay=0)
    average = torch.optim.swa_utils.AveragedModel(
        model, avg_fn=lambda old, new, count: new + min(0.5, (1 + count) / (10 + count)) * (old - new)
    )
    average.update_parameters(model)
    for step in range(1, 13):
        loss = loss_of(model, range(5 * step - 5, 5 * step))
        assert toy.curve()[step] == pytest.approx(loss.item(), abs=1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)

    averaged, raw = (loss_of(each, range(-5, 0)).item() for each in (average, model))
    for each, ema in ((model, False), (average.module, True)):
        trained = {name: tensor for name, tensor in each.state_dict().items() if "base" not in name}
        torch.testing.assert_close(weights(toy, 12, ema=ema), trained, atol=1e-5, rtol=0)
    assert toy.curve("held_out_loss")[12] == toy.figures()["again"] == pytest.approx(averaged, abs=1e-5)
    for settings, expected in (((), averaged), (["ema.decay=0"], raw)):
        assert main(["eval", *toy.words(*settings)]) == 0
        assert toy.figures()["again"] == pytest.approx(expected, abs=1e-5)
    assert abs(averaged - raw) > 1e-3


def test_an_average_can_begin_at_a_resume(toys):
    toy = toys("a")
    assert main(toy.words("ema.decay=0", "train.steps=11")) == 0
    assert main(toy.words()) == 0
    before, after = weights(toy, 11, ema=True), weights(toy, 12)
    torch.testing.assert_close(weights(toy, 12, ema=True), {k: (before[k] + after[k]) / 2 for k in after})


def test_frozen_weights_are_not_stored_and_must_not_change(toys, refused):
    toy = toys("a")
    assert "lack blocks.2.base" in refused(toy.words("toy.lacks=blocks.2.base"))
    assert main(toy.words()) == 0
    stored = (
        FileSystemReader(toy.run / "checkpoints/step-00000012/tensors").read_metadata().state_dict_metadata
    )
    assert "ema.blocks.0.bias" in stored and not any("base" in key for key in stored)
    for command in ([], ["eval"]):
        assert "other frozen weights: 4 of 4" in refused([*command, *toy.words("toy.base_seed=1")])


def test_a_parameter_without_a_gradient_does_not_hinder_a_resume(toys, monkeypatch):
    def with_a_spare(self, assets, device):
        model = toy_recipe.Net()
        model.spare = torch.nn.Parameter(torch.ones(3))
        return model

    monkeypatch.setattr(toy_recipe.ToyRecipe, "build_model", with_a_spare)
    toy = toys("a")
    assert main(toy.words("train.steps=4")) == main(toy.words()) == 0


@pytest.mark.parametrize(("share", "recomputed"), [(0, []), (0.25, [1]), (0.5, [2, 0]), (1, [3, 2, 1, 0])])
def test_the_share_of_blocks_is_recomputed(toys, monkeypatch, share, recomputed):
    def counted(block, x):
        if torch.is_grad_enabled():
            calls.append(block)
        return forward(block, x)

    calls, forward = [], toy_recipe.Block.forward
    monkeypatch.setattr(toy_recipe.Block, "forward", counted)
    assert main(toys("a").words("train.steps=1", f"train.activation_checkpointing={share}")) == 0
    assert [calls.index(block) for block in calls[4:]] == recomputed


def test_blocks_share_their_compiled_code(toys, monkeypatch, refused):
    plain, compiled, counter = toys("plain"), toys("compiled"), CompileCounter()
    words = compiled.words("train.compile=true", "train.activation_checkpointing=1")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs a C++ compiler" in refused(words)
    monkeypatch.setenv("CXX", sys.executable)  # The counter stands in for the compiler.
    with torch.compiler.set_stance(force_backend=counter):
        assert main(words) == 0
    assert main(plain.words()) == 0
    compiled.assert_curves_of(plain)
    assert 1 <= counter.frame_count <= 3  # The first block, the others, and all of them without gradients.


def test_a_failure_of_the_compiler_names_its_cache(toys, monkeypatch, refused):
    def broken(graph, inputs):
        raise ImportError("kernel.so: file too short")

    monkeypatch.setenv("CXX", sys.executable)
    with torch.compiler.set_stance(force_backend=broken):
        message = refused(toys("a").words("train.compile=true"), status=1)
    assert "file too short" in message and "delete its cache" in message


def test_a_full_gpu_gets_a_message(toys, monkeypatch, refused):
    def full(*given):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 is full. Of the")

    monkeypatch.setattr(toy_recipe.Block, "forward", full)
    message = refused(toys("a").words(), status=1)
    assert "2.00 GiB" in message and "train plan" in message


@pytest.mark.slow
def test_compiled_and_sharded_wan_blocks_give_the_same_losses(project, forker):
    """Inductor builds three graphs: forward and backward, and one for the held-out loss."""
    words = project.words("train.steps=3", "train.activation_checkpointing=1", "sampling.clips=0")
    plain = copy(project)
    plain.run = project.run.with_name("plain")
    assert main([*words, f"--set=run.dir={plain.run}"]) == 0
    unbroken = "import functools, torch; torch.compile = functools.partial(torch.compile, fullgraph=True)"
    ranks = forker.ranks(
        2, [*words, "--set=train.compile=true", "--set=parallel.context=2"], last_first=unbroken
    )
    assert [each.wait() for each in ranks] == [0, 0], [each.output for each in ranks]
    project.assert_curves_of(plain)


def test_skips_are_counted_once_across_resumes(toys, refused):
    toy = toys("a")
    assert "skipped 12" in refused(toy.words("toy.bad_every=3", "toy.most_skipped=10"), status=1)
    assert toy.saved() == [4, 6] and toy.logged() == 6
    assert main(toy.words("toy.bad_every=3")) == 0
    assert list(toy.curve("skipped").values()) == [2, 2, 1] * 4
    assert toy.figures()["skipped"] == {"episode 0: <cut>": 10, "episode 1: <cut>": 10}
    assert main(["eval", *toy.words()]) == 0
    assert '>10</td><td class="cause">episode 1: &lt;cut&gt;' in (toy.run / "report.html").read_text()


def test_rates_and_memory_are_logged(toys):
    toy = toys("a")
    assert main(toy.words("train.accumulation=2")) == 0
    for row in toy.metrics():
        assert row["tokens_per_s"] * row["step_s"] == pytest.approx(50, rel=0.02)
        assert row["flops_per_s"] * row["step_s"] == pytest.approx(5e6, rel=0.02)
        assert 0.1 < row["peak_memory_gb"] < 100


def test_tensorboard_shows_each_step_once_after_a_resume(toys, refused):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    toy = toys("a")
    refused(toy.words("log.tensorboard=true", "toy.not_finite=[32]"), status=1)
    assert main(toy.words("log.tensorboard=true")) == 0
    events = EventAccumulator(str(toy.run / "tensorboard")).Reload().Scalars("loss")
    assert [each.step for each in events] == list(range(1, 13))
    assert [each.value for each in events] == pytest.approx(list(toy.curve().values()))


def test_wandb_gets_every_row_of_one_run_offline(toys, forker, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    toy = toys("a")
    quiet = {f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
    homes = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"} | quiet | homes
    for steps in (4, 12):
        run = forker.start(toy.words("log.wandb=planner", f"train.steps={steps}"), **offline)
        assert run.wait() == 0, run.output
    files = sorted(toy.run.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    losses = []
    for content in (path.read_bytes() for path in files):
        start = 7  # A header, then records in LevelDB's log format. These few fit in its first block.
        while start < len(content):
            end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
            items, start = Record.FromString(content[start + 7 : end]).history.item, end
            losses += [
                json.loads(each.value_json) for each in items if "loss" in (each.key, *each.nested_key)
            ]
    assert losses == list(toy.curve().values())


def test_a_missing_extra_is_named_before_any_work(toys, monkeypatch, refused):
    toy = toys("a")
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "install wandb" in refused(toy.words("log.wandb=planner")) and not toy.run.exists()
