import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from kinoloom.norm_stats import LAYOUTS, NormStats, RunningStats, dumps, load, loads, save

PACKAGE = Path(__file__).parents[1]
SAMPLES = PACKAGE.parents[2] / "shared" / "samples" / "stats"
BASIC = {"mean", "std", "min", "max"}


def stats_of(data, **options):
    running = RunningStats(**options)
    running.update(data)
    return running.statistics()


def leaves(tree, path=()):
    if not isinstance(tree, dict) or not tree:
        return {path: tree}
    return {at: leaf for key, child in tree.items() for at, leaf in leaves(child, (*path, key)).items()}


@pytest.fixture
def stats():
    return replace(stats_of(np.random.default_rng(0).standard_normal((50, 3))), episodes=2)


@given(
    data=hnp.arrays(float, hnp.array_shapes(min_dims=2, max_dims=3), elements=st.floats(-1e100, 1e100)),
    names=st.lists(st.text(min_size=1) | st.sampled_from(["count", "mean", "stats"]), min_size=1, max_size=3),
    layout=st.sampled_from(sorted(LAYOUTS)),
)
def test_saving_and_loading_round_trips(tmp_path_factory, data, names, layout):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    prefix = {"gr00t_checkpoint": "robot/state/", "openvla": "dataset/"}.get(layout, "")
    saved = {
        prefix + name: stats_of(
            np.concatenate([data] * (index + 1)), per_step=data.ndim == 3, quantiles=LAYOUTS[layout]
        )
        for index, name in enumerate(names)
    }
    save(path, saved, layout)
    assert path.read_text() == dumps(saved, layout) and loads("\ufeff" + path.read_text()) == load(path)
    if layout.startswith("gr00t"):
        saved = {key: replace(part, count=None) for key, part in saved.items()}
    assert load(path) == saved


@pytest.mark.parametrize(
    ("layout", "key", "where", "fields", "beside"),
    [
        ("openpi", "actions", ["norm_stats", "actions"], {"count", "num_trajectories"}, {}),
        ("lingbot", "a", ["norm_stats", "a"], {"q02", "q98", "count", "num_trajectories"}, {"count": 50}),
        ("lerobot", "action", ["action"], {"q10", "q50", "q90", "count"}, {}),
        ("gr00t", "action", ["action"], set(), {}),
        ("gr00t_checkpoint", "so100/action/arm", ["so100", "action", "arm"], set(), {}),
        ("openvla", "bridge/action", ["bridge", "action"], set(), {}),
        ("openvla", "action", ["action"], set(), {"num_transitions": 50, "num_trajectories": 2}),
    ],
)
def test_layouts_put_each_field_where_the_tool_looks(tmp_path, stats, layout, key, where, fields, beside):
    save(tmp_path / "new" / "stats.json", {key: stats}, layout)
    entry = tree = json.loads((tmp_path / "new" / "stats.json").read_text())
    for name in where:
        entry = entry[name]
    assert entry.keys() == BASIC | {"q01", "q99"} | fields
    assert entry["q99"] == stats.q99.tolist()
    assert beside.items() <= tree.items()


def test_octo_names_its_quantiles_p_and_keeps_a_mask(tmp_path, stats):
    saved = {"action": replace(stats, mask=[True, True, False]), "proprio": stats}
    save(tmp_path / "dataset_statistics.json", saved, "octo")
    tree = json.loads((tmp_path / "dataset_statistics.json").read_text())
    assert tree["action"].keys() == BASIC | {"p01", "p99", "mask"}
    assert (tree["num_transitions"], tree["num_trajectories"]) == (50, 2)
    assert load(tmp_path)["action"].mask.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("openpi.json", "openpi"),
        ("lingbot.json", "lingbot"),
        ("lerobot-v20.json", "lerobot"),
        ("lerobot-v30.json", "lerobot"),
        ("gr00t.json", "gr00t"),
        ("gr00t-relative.json", "gr00t"),
        ("gr00t-checkpoint.json", "gr00t_checkpoint"),
        ("octo-early.json", "octo"),
        ("openvla.json", "openvla"),
    ],
)
def test_real_files_are_written_back_as_their_tools_wrote_them(tmp_path, name, layout):
    if not SAMPLES.is_dir():
        pytest.skip("needs the shared samples")
    save(tmp_path / name, load(SAMPLES / name), layout)
    ours, theirs = (leaves(json.loads((folder / name).read_text())) for folder in (tmp_path, SAMPLES))
    if layout == "lingbot":
        ours = {path: leaf for path, leaf in ours.items() if path[2:] != ("count",)}
    assert ours == theirs


def test_episode_statistics_combine_into_those_of_the_dataset(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [rng.normal(index, 1, (length, 2)) for index, length in enumerate([5, 40, 11])]
    lines = []
    for index, rows in enumerate(episodes):
        entry = {name: getattr(rows, name)(axis=0).tolist() for name in BASIC}
        entry |= {"count": [len(rows)], "q99": np.quantile(rows, 0.99, axis=0).tolist()}
        lines.append(json.dumps({"episode_index": index, "stats": {"action": entry}}))
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta" / "episodes_stats.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    loaded = load(tmp_path)["action"]
    assert (loaded.count, loaded.q99) == (56, None)
    for name in BASIC:
        np.testing.assert_allclose(getattr(loaded, name), getattr(np.concatenate(episodes), name)(axis=0))


def test_real_episode_statistics():
    if not SAMPLES.is_dir():
        pytest.skip("needs the shared samples")
    path = SAMPLES / "lerobot-v21-episodes_stats.jsonl"
    episodes = [json.loads(line)["stats"]["action"] for line in path.read_text().splitlines()]
    mean = np.average([part["mean"] for part in episodes], 0, [part["count"][0] for part in episodes])
    np.testing.assert_allclose(load(path)["action"].mean, mean)
    assert load(path)["observation.images.image"].std.shape == (3, 1, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_foreign_fields_scalars_and_encodings(tmp_path, encoding):
    tree = {
        "note": "made by hand",
        "qpos": {"mean": [1, 2], "std": [3, 4], "1st_percentile": [0, 1], "q99": None, "names": ["a", "b"]},
        "größe": {"mean": 1.5, "std": 0},
        "task": {"mean": [], "std": []},
    }
    (tmp_path / "stats.json").write_text(json.dumps(tree, ensure_ascii=False), encoding=encoding)
    assert load(tmp_path / "stats.json") == {
        "qpos": NormStats(mean=[1, 2], std=[3, 4], q01=[0, 1]),
        "größe": NormStats(mean=[1.5], std=[0]),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no entry with a mean and a std"),
        (b'{"fps": 30}', "no entry with a mean and a std"),
        (b"\x80\x04pickle", "does not start with a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"a": {"mean": [1],\n "std": [1', "not valid JSON at line 2"),
        (b'{"\xe9": 1}', "save it as UTF-8"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"a": {"mean": [1], "std": [1]}} {}', "several JSON values"),
        (b'{"a": {"mean": [1]}}', "'a': std is missing"),
        (b'{"a": {"mean": [1, NaN], "std": [1, 1]}}', "mean is nan at dimension 1"),
        (b'{"a": {"mean": [1, null], "std": [1, 1]}}', "only numbers"),
        (b'{"a": {"mean": ["1,5"], "std": [1]}}', "only numbers"),
        (b'{"a": {"mean": [[1], [1, 2]], "std": [1]}}', "differ in length"),
        (b'{"a": {"mean": [1, 2], "std": [1]}}', "std has shape"),
        (b'{"a": {"mean": [1], "std": [-1]}}', "negative"),
        (b'{"a": {"mean": [1], "std": [1], "count": [1.5]}}', "whole number"),
        (b'{"a": {"mean": [1], "std": [1], "mask": ["no"]}}', "mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.json: .*{message}"):
        load(tmp_path / "bad.json")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, stats, monkeypatch):
    path = tmp_path / "stats.json"
    path.write_text("old")
    with pytest.raises(ValueError, match="mean of 'a' is inf at dimension 2"):
        save(path, {"a": replace(stats, mean=[0, 0, np.inf])})
    with pytest.raises(ValueError, match="use one of openpi"):
        save(path, {"a": stats}, layout="pi0")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*stats\.json"):
        save(path, {"a": stats})
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("stats.json", "old")]


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert load(tmp_path)["actions"].count == 10_000
