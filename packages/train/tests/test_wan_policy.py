"""What `wan_policy` has beyond any policy: its two architectures, history, imagining and the latent cache."""

import json
from copy import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from pipelines import random_pipeline

from kinoloom.train import load_config, load_policy
from kinoloom.train.cli import main
from kinoloom.train.recipes.base import generators_for

CONFIGS = Path(__file__).parents[3] / "configs"
POLICY = (
    "recipe=wan_policy",
    "sampling={steps=2, history_guidance=0}",
    "train.steps=3",
    "actions={chunk=4, relative=[0, 1]}",
    "rollout.episodes=0",
    "eval={clips=2, videos=1}",
)
EVERYTHING = (
    *POLICY,
    "flow.history=2",
    "model.stem=[4, 4]",
    "expert={dim=10, states=2, steps_per_token=2, draws=2, video_share=0.3, loss='absolute'}",
    "augment={shift=0.1, state_noise=0.05}",
)


@pytest.fixture(scope="module")
def trained(finished, tmp_path_factory):
    project = copy(finished)
    project.run = tmp_path_factory.mktemp("expert") / "run"
    assert main(project.words(*EVERYTHING, f"run.dir={project.run}")) == 0
    return project


def seen(number):
    rng = np.random.default_rng(number)
    return {
        "image": rng.integers(255, size=(16, 16, 3), dtype=np.uint8),
        "state": rng.random(3),
        "prompt": "go",
    }


def acted(run, *settings, before=(0, 1), seed=0):
    policy = load_policy(run, settings)
    policy.reset(seed)
    for number in before:
        policy.observe(seen(number))
    return policy.act(seen(9))


def test_it_acts_on_its_history_and_imagines_at_choice(trained):
    plain, imagining = acted(trained.run), acted(trained.run, "sampling.imagine_steps=1")
    assert not np.allclose(plain, imagining) and not np.allclose(plain, acted(trained.run, before=(2, 1)))
    assert np.array_equal(plain, acted(trained.run, before=(7, 0, 1)))
    assert np.array_equal(plain, acted(trained.run, "sampling.cache=false"))
    assert np.array_equal(imagining, acted(trained.run, "sampling={cache=false, imagine_steps=1}"))
    assert np.array_equal(*(acted(trained.run, "sampling.noise=0", seed=seed) for seed in (0, 1)))
    assert not np.allclose(plain, acted(trained.run, seed=1))


def test_sharded_ranks_that_recompute_give_the_same_run(trained, project, forker):
    forker.run(2, project.words(*EVERYTHING, "train={activation_checkpointing=1, accumulation=2}"))
    project.assert_curves_of(trained)
    assert project.figures() == pytest.approx(trained.figures(), abs=1e-3)


def test_replicas_train_without_the_video(project, forker):
    forker.run(2, project.words(*POLICY, "actions.video_weight=0", "parallel.strategy=ddp"))
    assert project.curve() == pytest.approx(project.curve("action_loss")) and len(project.curve()) == 3


def test_the_actions_never_see_a_future_that_they_do_not_read(trained):
    recipe = load_config(trained.run / "config.toml", ["expert={reads_future=0, video_share=1}"]).build()
    recipe.open_data(slice(0, 0))
    recipe.load_assets(assets := recipe.prepare(), torch.device("cpu"))
    model, batch = recipe.build_model(assets, torch.device("cpu")), recipe.samples().batch(range(6))
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))

    def losses():
        recipe.loss(model, batch, generators_for("test", positions=range(6)))
        return recipe.measures()

    before = losses()
    batch["frames"][:, :, 3:] = 0
    after = losses()
    assert torch.equal(before["action_loss"], after["action_loss"])
    assert not torch.allclose(before["video_loss"], after["video_loss"])


def test_published_weights_train_alike_from_the_latent_cache(project, tmp_path, monkeypatch):
    random_pipeline("ti2v").save_pretrained(tmp_path / "wan")
    project.config.write_text(
        "\n".join(
            line
            for line in project.config.read_text().splitlines()
            if not line.startswith(("model", "codec"))
        )
    )
    settings = (
        *POLICY,
        f"pretrained.path={tmp_path / 'wan'}",
        "data.size=[32, 32]",
        "lora.rank=2",
        "expert.dim=8",
    )
    settings += ("train={steps=2, batch_size=2}", "eval.videos=0")
    assert main(["cache", *project.words(*settings)]) == 0
    with monkeypatch.context() as patch:  # Only acting may encode.
        patch.delattr("kinoloom.train.recipes.wan.encoders.Encoders.clips")
        assert main(project.words(*settings)) == 0
    cached, project.run = project.curve(), tmp_path / "plain"
    assert main(project.words(*settings, "cache.latents=false", f"run.dir={project.run}")) == 0
    assert project.curve() == pytest.approx(cached, rel=1e-4)


def test_the_shared_blocks_remain_a_choice(project):
    assert main(project.words(*POLICY, "actions.architecture=shared")) == 0
    last = project.metrics()[-1]
    assert last["tokens_per_s"] * last["step_s"] == pytest.approx(7 * 16, rel=0.02)
    assert acted(project.run).shape == (4, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["actions.architecture=shared", "expert.draws=2"], "expert.draws has no effect"),
        (["actions.architecture=shared", "flow.history=2"], "starts from one frame"),
        (["expert.steps_per_token=3"], "does not divide"),
        (["sampling.imagine_steps=3"], "at most sampling.steps"),
        (["sampling.imagine_steps=1", "actions.video_weight=0"], "above 0"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, refused, settings, message):
    assert message in refused(project.words(*POLICY, *settings))


def test_the_plan_for_libero_has_five_billion_parameters_and_an_expert_of_one(capsys):
    words = ["--config", str(CONFIGS / "wan_policy_libero.toml"), "--gpus", "8", "--memory", "80", "--json"]
    assert main(["plan", *words]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameters"] == pytest.approx(4_999_787_712 + 1.026e9, rel=1e-3)
    assert plan["tokens_per_sample"] == 3 * 7 * 14 + 32 and plan["fits"]
