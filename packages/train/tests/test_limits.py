"""Every setting has a limit, and what is too large or cannot work is refused before anything is done."""

import json
import tracemalloc
from pathlib import Path

import pytest
import torch
from reference import keys

from kinoloom.train import TrainError, load_config
from kinoloom.train.cli import main
from kinoloom.train.config.registry import RECIPES, config_class

ROOT = Path(__file__).parents[3]


def unlimited(node, place):
    """The places in a JSON schema that take numbers, lists or tables of any size."""
    if isinstance(node, list):
        return [each for item in node for each in unlimited(item, place)]
    if not isinstance(node, dict):
        return []
    needs = {
        "integer": [{"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}],
        "number": [{"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}],
        "array": [{"maxItems"}],
        "object": [{"properties", "maxProperties"}],
    }.get(str(node.get("type")), [])
    within = [each for key, child in node.items() for each in unlimited(child, f"{place}/{key}")]
    return within + [place] * (not all(words & node.keys() for words in needs))


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_setting_has_a_limit(recipe):
    schema = config_class(recipe, "").model_json_schema()
    assert unlimited(schema, "") == ["/properties/version"]  # Loading holds it against the newest.


def test_the_manual_states_the_limits():
    table = keys()
    assert "| `data.size` | `[64, 64]` | above 0 to 8,192 |" in table
    assert "| `model.stem` | `[]` | 16 items, each above 0 to 65,536 |" in table


@pytest.mark.parametrize(
    ("config", "text", "message"),
    [
        ("wan_i2v", "a = " + "[" * 5000 + "]" * 5000, "nested more than 16 deep"),
        ("wan_i2v", "a = " + "{a=" * 5000 + "1" + "}" * 5000, "nested more than 16 deep"),
        ("wan_i2v", "a." * 50_000 + "a = 1", "nested more than 16 deep"),
        ("wan_i2v", "[" + '"a" . ' * 50_000 + "a]", "nested more than 16 deep"),
        ("configs/visuomotor", "rollout.options.a = " + "[" * 300 + "]" * 300, "nested more than 16 deep"),
        ("wan_i2v", "train.steps = " + "9" * 5000, "not valid TOML"),
        ("wan_i2v", "train.steps = 0x" + "f" * 5000, "too many digits"),
        ("wan_i2v", "train.steps = 1e20", "train.steps = 1e+20: is far too large"),
        ("wan_i2v", "model.dim = 1e6", "model.dim = 1000000.0: should be at most 65,536"),
        ("wan_i2v", "data.size = [65536, 65536]", "should be at most 8,192"),
        ("wan_i2v", "data.fps = 1e-300", "should be at least 0.001"),
        ("configs/visuomotor", "actions.chunk = 1e9", "should be at most 4,096"),
        ("wan_i2v", f"sampling.negative_text = '{'no ' * 9999}'", "at most 10000 characters"),
        ("wan_i2v", "data = {size = [4096, 4096], frames = 101}", "pixels in a clip"),
        ("wan_i2v", "codec.stride = [8, 32, 32]", "patches of more than"),
        ("configs/pc_bfs", "mazes = {size = 1024, count = 100_000}", "cells, more than"),
        ("wan_i2v", "sampling.history_guidance = 1", "trained with flow.noisy_history above 0"),
        ("wan_i2v", "sampling.text_guidance = 1", "trained with text.dropout above 0"),
    ],
    ids=lambda value: value[:40],
)
def test_a_wrong_setting_gets_one_short_line(tmp_path, config, text, message):
    (path := tmp_path / "a.toml").write_text(f"extends = {json.dumps(f'{ROOT / config}.toml')}\n{text}")
    load_config(ROOT / f"{config}.toml")  # Its imports are not counted.
    tracemalloc.start()
    with pytest.raises(TrainError) as raised:
        load_config(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert message in (line := str(raised.value)) and "\n" not in line and len(line) < 600 and peak < 30e6


def test_configs_that_multiply_or_never_end_are_refused(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.toml").write_text(f"extends = {[f'{number + 1}.toml'] * 2}" * (number < 39))
    with pytest.raises(TrainError, match="extends more than 100 configs"):
        load_config(tmp_path / "0.toml")
    with (tmp_path / "film.toml").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(TrainError, match="larger than 16 MB"):
        load_config(tmp_path / "film.toml")
    with pytest.raises(TrainError, match="more than 16 parts"):
        load_config(ROOT / "configs/visuomotor.toml", ["rollout.options" + ".a" * 5000 + "=1"])


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("wan_i2v", ["model={dim=49152, num_layers=400}"]),
        ("wan_i2v", ["data.size=[4096, 4096]", "train.batch_size=100000"]),
        ("wan_i2v", ["data.size=[1024, 1024]", "train={batch_size=1000000, accumulation=1000000}"]),
        ("configs/wan_policy", ["expert={dim=65536, ffn_dim=262144}", "model.num_layers=200"]),
        ("configs/visuomotor", ["data.size=[2048, 2048]", "train.batch_size=1000000"]),
        ("configs/pc_bfs", [f"model.widths={[65536] * 100}"]),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_it_makes_data(tmp_path, refused, config, settings):
    settings = [*settings, f"run.dir={tmp_path / 'run'}", f"cache.dir={tmp_path / 'cache'}"]
    line = refused([f"--config={ROOT / config}.toml", *(f"--set={each}" for each in settings)])
    assert "GB of memory" in line and "train plan" in line and not (tmp_path / "cache").exists()


def test_guidance_needs_weights_that_were_trained_for_it(project, refused):
    plain = ["flow.noisy_history=0", "sampling.history_guidance=0", "train.steps=1", "sampling.clips=0"]
    assert main(project.words(*plain)) == 0
    assert "flow.noisy_history above 0" in refused(["eval", *project.words()])
    first = load_config(
        project.config, ["version=1", "flow.noisy_history=0"]
    )  # Such a run keeps what it had.
    assert first.sampling.history_guidance == 0.5


@pytest.mark.parametrize(
    ("config", "parts"),
    [
        ("wan_i2v", ["blocks.1", "blocks.2.ffn", "patch_embedding"]),
        ("configs/wan_policy", ["video.blocks.1", "expert.blocks.0.", "video.stem"]),
        ("configs/wan_world", ["video.blocks"]),
    ],
)
def test_a_plan_counts_what_is_frozen(dataset, tmp_path, capsys, config, parts):
    def trained(*settings):
        assert main(["plan", f"--config={path}", "--json", *(f"--set={each}" for each in settings)]) == 0
        return json.loads(capsys.readouterr().out)["trained_parameters"]

    path = ROOT / f"{config}.toml"
    recipe = load_config(path, [f"data.path={dataset}", f"cache.dir={tmp_path}", "codec.clips=2"]).build()
    recipe.open_data(slice(0, 0))
    recipe.load_assets(assets := recipe.prepare(), torch.device("cpu"))
    within = tuple(f"{part.rstrip('.')}." for part in parts)
    named = recipe.build_model(assets, torch.device("cpu")).named_parameters()
    frozen = sum(each.numel() for name, each in named if name.startswith(within))
    assert frozen > 0 and trained() - trained(f"train.freeze={parts}") == frozen
