import json
from copy import copy

import pytest
import torch
import toy_recipe
from forker import free_port

from kinoloom.data_io import open_dataset
from kinoloom.train import load_config
from kinoloom.train.checkpoint.run_folder import RunFolder
from kinoloom.train.checkpoint.tensors import TensorReader
from kinoloom.train.cli import main
from kinoloom.train.loop.muon import Muon
from kinoloom.train.recipes.base import ParameterGroup

SHARP = (
    "optim.kind=muon",
    "model={prediction='clean', position_embedding=true, first_frame_skip=true}",
    "codec.persistence=true",
    "flow.loss=huber",
    "augment.shift=0.2",
    "train.steps=8",
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_steps_are_those_of_pytorchs_muon(dtype):
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in [(24, 24), (24, 24), (48, 16), (16, 48), (48, 16)]]
    ours, theirs = ([torch.nn.Parameter(each.clone()) for each in first] for _ in range(2))
    optimizers = Muon(ours, 0.02, 0.1, dtype), torch.optim.Muon(theirs, 0.02, 0.1)
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, start in zip(ours, theirs, first, strict=True):
        assert (one - other).norm() < 0.03 * (other - start).norm()


@pytest.mark.parametrize(
    "settings", [["parallel.strategy=fsdp"], ["parallel.strategy=ddp"], ["parallel.context=2"]]
)
def test_the_default_runs_way_is_alike_on_two_ranks_and_resumes(project, forker, tmp_path, settings):
    alone = copy(project)
    alone.run = tmp_path / "one"
    assert main(project.words(*SHARP, f"run.dir={alone.run}")) == 0
    forker.run(2, project.words(*SHARP, *settings))
    project.assert_curves_of(alone)
    (project.run / "checkpoints/step-00000008").rename(project.run / "aside")
    assert main(project.words(*SHARP)) == 0
    project.assert_curves_of(alone)


def test_only_a_run_with_few_episodes_is_shifted(finished, project, tmp_path):
    held_out = json.loads((finished.run / "held_out.json").read_text())
    trained = len(open_dataset(load_config(finished.run / "config.toml").data.path)) - len(held_out)
    for below, shifted in ((trained, False), (trained + 1, True)):
        project.run = tmp_path / str(below)
        assert (
            main(project.words(f"run.dir={project.run}", f"augment={{shift=0.2, below_episodes={below}}}"))
            == 0
        )
        assert (project.curve() != finished.curve()) == shifted


def test_a_recipe_can_give_parameters_their_own_optimizer_and_rate(toys, monkeypatch):
    seen = []

    def groups(self, model):
        seen.append((model.head.weight, model.head.weight.detach().clone()))
        model.head.weight.register_hook(seen.append)
        return [ParameterGroup([model.head.weight], "sgd", lr_scale=0.5)]

    monkeypatch.setattr(toy_recipe.ToyRecipe, "parameter_groups", groups)
    assert main(toys("a").words("train.steps=1", "optim.clip_norm=0", "ema.decay=0")) == 0
    (weight, before), gradient = seen
    torch.testing.assert_close(weight, before - 0.5 * 0.03 * gradient)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_kernel_moves_as_pytorchs_muon_moves_its_matrix(layout):
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in [(8, 4, 3, 3), (8, 4, 3, 3), (32, 3, 2, 2)]]
    ours = [torch.nn.Parameter(each.clone(memory_format=layout)) for each in first]
    theirs = [torch.nn.Parameter(each.flatten(1).clone()) for each in first]
    optimizers = Muon(ours, 0.02, 0.1, torch.float32), torch.optim.Muon(theirs, 0.02, 0.1)
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, start in zip(ours, theirs, first, strict=True):
        assert (one.flatten(1) - other).norm() < 0.03 * (other - start.flatten(1)).norm()


WITH_KERNELS = """
import torch, toy_recipe
class Convolved(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(x[:, :, None, None].expand(-1, -1, 2, 2)).flatten(1)
def build(self, assets, device):
    model = toy_recipe.Net()
    layer = Convolved(toy_recipe.WIDTH, toy_recipe.WIDTH, 2)
    model.blocks.append(layer.to(memory_format=torch.channels_last))
    return model
"""


def test_the_blocks_kernels_take_muon_and_are_alike_under_fsdp(toys, forker, monkeypatch):
    alone, sharded, names = toys("alone"), toys("sharded"), {}
    exec(WITH_KERNELS, names)
    monkeypatch.setattr(toy_recipe.ToyRecipe, "build_model", names["build"])
    assert main(alone.words("optim.kind=muon")) == 0
    stored = TensorReader(RunFolder(alone.run).latest()).tensors
    assert {"optimizer.blocks.4.weight.momentum_buffer", "optimizer.blocks.4.bias.exp_avg"} <= stored.keys()
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first = WITH_KERNELS + "toy_recipe.ToyRecipe.build_model = build"
    words = sharded.words("optim.kind=muon")
    ranks = [forker.start(words, first=first, RANK=str(rank), **world) for rank in range(2)]
    assert [each.wait() for each in ranks] == [0, 0], [each.output for each in ranks]
    sharded.assert_curves_of(alone)
    (sharded.run / "checkpoints/step-00000012").rename(sharded.run / "aside")
    assert main(words) == 0
    sharded.assert_curves_of(alone)
