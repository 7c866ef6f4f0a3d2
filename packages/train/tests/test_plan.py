import json
from pathlib import Path

import pytest

from kinoloom.train.cli import main

CONFIGS = Path(__file__).parents[3] / "configs"
WAN_14B = 16_394_878_784


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def planned(config, *settings, gpus=8, nodes=1, memory=80):
        cluster = [f"--gpus={gpus}", f"--nodes={nodes}", f"--memory={memory}"]
        words = [
            "plan",
            f"--config={CONFIGS / config}",
            "--json",
            *cluster,
            *(f"--set={s}" for s in settings),
        ]
        assert main(words) == 0
        assert not list(tmp_path.iterdir())
        return json.loads(capsys.readouterr().out)

    return planned


@pytest.mark.parametrize(
    ("config", "cluster"),
    [
        ("wan_1.3b.toml", {"gpus": 1, "memory": 48}),
        ("wan_1.3b_lora.toml", {"gpus": 1, "memory": 24}),
        ("wan_14b.toml", {}),
        ("wan_lvp.toml", {"nodes": 16}),
    ],
)
def test_the_shipped_configs_fit_the_machines_that_they_name(plan, config, cluster):
    assert plan(config, **cluster)["fits"]


@pytest.mark.parametrize(
    ("settings", "nodes", "shards"),
    [((), 1, 8), ((), 2, 8), (("parallel.replicate=1",), 2, 16), (("parallel.strategy=ddp",), 1, 1)],
)
def test_sizes_and_shards(plan, settings, nodes, shards):
    facts = plan("wan_14b.toml", "train.batch_size=16", "ema.decay=0.9", *settings, nodes=nodes)
    assert (facts["parameters"], facts["tokens_per_sample"]) == (WAN_14B, 13 * 30 * 52)
    assert facts["flops_per_step"] == pytest.approx(16 * 3 * 837.87e12, rel=1e-4)
    held = [facts["memory_parts_gb"][name] for name in ("weights", "average", "optimizer")]
    assert held == pytest.approx([size * WAN_14B / shards / 1e9 for size in (4, 4, 8)], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "gpus", "keys"),
    [
        (["train.batch_size=32"], 8, [{"train.accumulation"}]),
        (["parallel.strategy=ddp"], 8, [{"parallel.strategy"}]),
        (["data.frames=81", "data.size=[720,1280]"], 8, [{"parallel.context", "train.accumulation"}]),
        (["train.batch_size=1"], 1, [{"lora.rank"}, {"parallel.context", "parallel.replicate"}]),
    ],
)
def test_a_remedy_fits_when_it_is_followed(plan, settings, gpus, keys):
    facts = plan("wan_14b.toml", *settings, gpus=gpus)
    assert not facts["fits"]
    assert [{word.partition("=")[0] for word in each["set"]} for each in facts["remedies"]] == keys
    for remedy in facts["remedies"]:
        followed = plan("wan_14b.toml", *settings, *remedy["set"], gpus=gpus, nodes=remedy["nodes"])
        assert followed["fits"] and followed["memory_gb"] == remedy["memory_gb"]


@pytest.mark.parametrize(("momentum", "copies"), [(0.9, 1), (0, 0)])
def test_sgd_keeps_at_most_one_moment(plan, momentum, copies):
    parts = plan("wan_14b.toml", "optim.kind=sgd", f"optim.momentum={momentum}")["memory_parts_gb"]
    assert parts.get("optimizer", 0) == copies * parts["weights"]


def test_encoders_count_only_without_a_cache(plan):
    assert "encoders" not in plan("wan_14b.toml")["memory_parts_gb"]
    for setting in ("cache.latents=false", "data.crop=random"):
        assert plan("wan_1.3b.toml", setting, gpus=1)["memory_parts_gb"]["encoders"] == pytest.approx(
            11.9, abs=0.1
        )


def test_a_plan_has_the_figures_that_its_run_logs(finished, capsys):
    assert main(["plan", "--run-dir", str(finished.run), "--json"]) == 0
    facts, row = json.loads(capsys.readouterr().out), finished.metrics()[0]
    assert facts["flops_per_step"] == pytest.approx(row["flops_per_s"] * row["step_s"], rel=0.01)
    assert facts["tokens_per_step"] == pytest.approx(row["tokens_per_s"] * row["step_s"], rel=0.01)
    assert main(["plan", "--run-dir", str(finished.run), "--memory=0.01"]) == 0
    assert "No setting" in capsys.readouterr().out


def test_frozen_blocks_need_no_optimizer(plan):
    whole, part = (
        plan("wan_14b.toml"),
        plan("wan_14b.toml", f"train.freeze={[f'blocks.{n}' for n in range(30)]}"),
    )
    assert part["parameters"] == WAN_14B and 0.25 < part["trained_parameters"] / WAN_14B < 0.27
    assert part["memory_parts_gb"]["optimizer"] < 0.27 * whole["memory_parts_gb"]["optimizer"]


def test_a_plan_that_does_not_count_frozen_parts_says_so(capsys):
    assert main(["plan", f"--config={CONFIGS / 'pc_bfs.toml'}", "--set=train.freeze=['baseline']"]) == 0
    assert "train.freeze" in capsys.readouterr().err


def test_what_cannot_be_planned_is_refused(refused, toys):
    words = ["plan", "--config", CONFIGS / "wan_14b.toml"]
    assert "--gpus 0" in refused([*words, "--gpus=0"])
    assert "--memory nan" in refused([*words, "--memory=nan"])
    assert "parallel.context = 3" in refused([*words, "--gpus=8", "--set=parallel.context=3"])
    assert "set model.preset" in refused([*words, "--set=model.preset=none"])
    assert "cannot say" in refused(["plan", *toys("toy").words()])


def test_a_run_with_room_is_advised_to_recompute_less(plan):
    assert plan("wan_1.3b_lora.toml", gpus=1, memory=12)["faster"] is None
    shares = []
    for memory in (48, 80, 141):
        advice = plan("wan_1.3b_lora.toml", gpus=1, memory=memory)["faster"]
        followed = plan("wan_1.3b_lora.toml", *advice["set"], gpus=1, memory=memory)
        assert followed["fits"] and followed["memory_gb"] == advice["memory_gb"] and not followed["faster"]
        shares.append(float(advice["set"][0].removeprefix("train.activation_checkpointing=")))
    assert 1 > shares[0] > shares[1] >= shares[2] == 0


def test_keeping_attention_costs_one_tensor_a_block(plan):
    kept, not_kept = (
        plan(
            "wan_1.3b_lora.toml",
            f"train.keep_attention={it}",
            "sampling.clips=0",
            "data.frames=81",
            gpus=1,
        )
        for it in ("true", "false")
    )
    more = kept["memory_parts_gb"]["activations"] - not_kept["memory_parts_gb"]["activations"]
    assert more == pytest.approx(29 * 32_760 * 1536 * 2 / 1e9, abs=0.01)
