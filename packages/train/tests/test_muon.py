from copy import copy

import pytest
import torch
import toy_recipe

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
    for below, shifted in ((6, False), (7, True)):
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
