import json
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from kinoloom.data_io import LeRobotWriter, compute_statistics, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.norm_stats import load, save

ODD_NAME = "<b>&\x1b[2J"
OWN = ["timestamp", "frame_index", "episode_index", "index", "task_index"]


@pytest.fixture
def episodes(capsys, tmp_path, monkeypatch):
    """Runs `episodes stats` in an empty folder, and gives its status and all that it printed."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(*words):
        try:
            status = main(["stats", *map(str, words)])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def arm(tmp_path):
    rng = np.random.default_rng(0)
    with LeRobotWriter(tmp_path / "arm", 10) as writer:
        for episode in range(3):
            state, action, force = rng.normal(size=(3, 100, 4))
            action[:, 1:3] = 7
            if episode == 1:
                action[5, 0], action[6, 2], force[42, 3] = 1e6, 8, np.nan
            writer.add_episode("", {"observation.state": state, "action": action, ODD_NAME: force})
    return tmp_path / "arm"


def test_the_default_file_table_and_warnings(episodes, arm):
    status, text = episodes(arm, "--out", "new/stats.json")
    assert status == 0
    stats = load("new/stats.json")
    assert stats == compute_statistics(open_dataset(arm))
    assert list(stats) == ["observation.state", "action"]
    assert "action: 300 rows from 3 episodes" in text
    assert f"{stats['action'].q99[3]:.6g}" in text
    assert "action: constant in dimension 1" in text
    assert "action: almost constant in dimension 2" in text
    assert "far outliers in dimension 0; the farthest is 1e+06" in text
    assert "warning: observation.state" not in text
    assert "--rename observation.state=state action=actions" in text


@pytest.mark.parametrize(
    ("words", "keys", "field"),
    [
        ("openpi --rename observation.state=state action=actions", ["state", "actions"], "q99"),
        ("lingbot", ["observation.state", "action"], "q98"),
        ("lerobot --columns observation.state action", ["observation.state", "action"], "q50"),
        ("gr00t --skip-nonfinite", ["observation.state", "action", ODD_NAME, *OWN], "q99"),
        ("octo", ["proprio", "action"], "p99"),
        ("openvla", ["arm/proprio", "arm/action"], "num_trajectories"),
    ],
)
def test_each_layout_has_its_tools_keys_and_agrees_with_the_data(episodes, arm, tmp_path, words, keys, field):
    assert episodes(arm, "--out", tmp_path / "stats.json", "--layout", *words.split())[0] == 0
    assert list(load(tmp_path / "stats.json")) == keys
    assert f'"{field}"' in (tmp_path / "stats.json").read_text()
    compared = episodes(arm, "--compare", tmp_path / "stats.json", "--skip-nonfinite")[1]
    assert compared.count(": agrees") == len(keys)


def test_options_reach_the_computation(episodes, arm):
    words = "--columns action --episodes 0,2-2 --chunk 5 --relative 0:2,3 --per-step --episode-end pad"
    assert episodes(arm, *words.split(), "--out", "stats.json")[0] == 0
    options = {"chunk_steps": 5, "relative": [0, 1, 3], "per_step": True, "episode_end": "pad"}
    assert load("stats.json") == compute_statistics(open_dataset(arm), ["action"], episodes=[0, 2], **options)


def test_nan_fails_the_run_unless_skipped(episodes, arm, tmp_path):
    status, text = episodes(arm, "--all-columns", "--out", "stats.json", "--plot")
    assert status == 2
    assert "NaN in episode 1, frame 42, dimension 3" in text
    assert not list((tmp_path / "work").iterdir())
    status, text = episodes(arm, "--all-columns", "--out", "stats.json", "--skip-nonfinite")
    assert (status, load("stats.json")[ODD_NAME].count) == (0, 299)
    assert "299 rows from 3 episodes, 1 skipped" in text
    assert "\x1b" not in text


def test_videos_are_needed_only_for_images(episodes, v2, tmp_path):
    shutil.rmtree(v2 / "videos")
    status, text = episodes(v2, "--images", "--out", "stats.json")
    assert (status, list((tmp_path / "work").iterdir())) == (2, [])
    assert "episode_000000.mp4" in text
    assert episodes(v2, "--out", "stats.json")[0] == 0
    assert load("stats.json")["action"].max.tolist() == [119, 0]


def test_image_statistics_equal_numpy(episodes, tmp_path):
    frames = np.random.default_rng(0).integers(0, [80, 160, 256], (2, 20, 16, 16, 3)).astype(np.uint8)
    with LeRobotWriter(tmp_path / "film", 10) as writer:
        for episode in frames:
            writer.add_episode("", {}, {"top": episode})
    for option, steps in (("all", range(20)), ("2", [5, 15])):
        words = "--images", option, "--out", "s.json", "--layout", "lerobot", "--overwrite"
        assert episodes(tmp_path / "film", *words)[0] == 0
        stats = load("s.json")["top"]
        decoded = np.concatenate(
            [episode.frames("top", steps) for episode in open_dataset(tmp_path / "film")]
        )
        pixels = decoded.reshape(-1, 3, 1, 1) / 255
        assert stats.count == len(decoded)
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(getattr(stats, name), getattr(pixels, name)(axis=0), rtol=1e-12)
        for level in (0.01, 0.5, 0.99):
            np.testing.assert_allclose(stats.quantiles[level], np.quantile(pixels, level, axis=0), rtol=1e-12)


def test_plots_keep_names_as_text(episodes, arm):
    assert episodes(arm, "--all-columns", "--skip-nonfinite", "--plot", "all.svg")[0] == 0
    texts = [node.text for node in ElementTree.parse("all.svg").iterfind("{*}text")]
    assert {"<b>&\\x1b[2J", "[1]  constant 7"} <= set(texts)
    assert episodes(arm, "--per-step", "--plot")[0] == 0
    with Image.open("histograms.png") as image:
        assert (np.asarray(image) == (0x4C, 0x78, 0xA8)).all(axis=-1).sum() > 10_000


def test_compare_points_at_the_wrong_number(episodes, arm):
    stats = compute_statistics(open_dataset(arm))
    state = stats["observation.state"]
    wrong = replace(state, q01=state.q01 + np.array([0, 0, 0.5, 0]) * state.std, count=288)
    save("theirs.json", {"state": wrong, "actions": stats["action"].take([0, 1, 2, 3, 0, 0]), "other": wrong})
    status, text = episodes(arm, "--compare", "theirs.json")
    rows = [line.split() for line in text.partition("Compared with")[2].splitlines()]
    assert status == 0
    assert rows[3] == ["count", "288", "300"]
    assert rows[4] == ["q01", "2", "2", f"{wrong.q01[2]:.6g}", f"{state.q01[2]:.6g}", "0.5", "std"]
    assert "action (stored as actions), first 4 of 6 stored dimensions: agrees" in text
    assert "not compared: other" in text


def test_compare_finds_lerobots_averaged_quantiles(episodes, samples):
    text = episodes(samples / "lerobot-v30-so101-sim", "--compare", samples / "lerobot-v30-so101-sim")[1]
    assert "\nindex: disagrees" in text
    assert ["q01", "0", "0", "719.837", "17.81", "1.36", "std"] in [
        line.split() for line in text.splitlines()
    ]
    text = episodes(samples / "lerobot-v20-gr1-sim", "--compare", samples / "lerobot-v20-gr1-sim")[1]
    assert "\naction: agrees" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--columns action,nope", "no numeric column 'nope'"),
        ("--episodes 1-999999999999", "no episode 3"),
        ("--episodes 2-1", "rising range"),
        ("--relative 0-999999999999", "dimension 4 cannot be relative"),
        ("--images", "no cameras"),
        ("--out .", "is a folder"),
        ("--out ../arm/meta/info.json/x", "Not a directory"),
        ("--layout lerobot", "add --out"),
        ("--out s.json --layout gr00t_checkpoint", "EMBODIMENT/state/GROUP"),
        ("--rename nope=x", "cannot rename 'nope'"),
        ("--rename action=observation.state", "same key"),
        ("--plot s.gif", ".png or .svg"),
        ("--compare nowhere.json", "nowhere.json: No such file"),
        ("--compare .", "name the statistics file"),
        ("--compare ../arm/meta/info.json", "no entry with a mean"),
        ("--compare ../unrelated.json", "pair them with --rename"),
    ],
)
def test_bad_usage_exits_with_2_before_any_work(episodes, arm, tmp_path, words, message):
    (tmp_path / "unrelated.json").write_text(json.dumps({"qpos": {"mean": [0], "std": [1]}}))
    status, text = episodes(arm, *words.split())
    assert status == 2
    assert message in text
    assert "pass 1" not in text


def test_a_full_disk_leaves_neither_file(episodes, arm, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    status, text = episodes(arm, "--out", "stats.json", "--plot", "all.svg")
    assert (status, list((tmp_path / "work").iterdir())) == (1, [])
    assert "stats.json: No space left" in text


def test_other_commands_do_not_load_the_statistics(v2):
    code = (
        "import sys; from kinoloom.data_io.cli import main; main(['inspect', sys.argv[1]]); "
        "sys.exit(any('data_io.stats.' in name or 'norm_stats' in name for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code, v2], capture_output=True, check=False).returncode == 0
