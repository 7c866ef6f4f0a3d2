"""Facts about a dataset: from its files, its catalogue entry or its user, and never from a guess."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from open_x import ORANGE, SWAPPED, picture, take, write_entry, write_rlds

from kinoloom.data_io import (
    DatasetError,
    EditedDataset,
    Fact,
    FrameCache,
    LeRobotWriter,
    Windows,
    catalogue,
    check_dataset,
    cli,
    compute_statistics,
    convert_to_lerobot,
    executed_steps,
    open_dataset,
)
from kinoloom.data_io.editing import stated_facts


def colours(dataset):
    return [dataset[0].frames(camera, [1])[0, 3, 3].tolist() for camera in dataset.cameras]


def test_every_fact_of_the_catalogue_names_its_source_or_is_unknown():
    for entry in catalogue._built_in().values():
        has_actions = entry.format == "rlds" or entry.action
        wanted = {"channels", "fps", *(("action", "filler") if has_actions else ())}
        wanted |= {key for key, given in (("way_up", entry.mirrored), ("depth", entry.raw_depth)) if given}
        assert wanted <= set(entry.references), entry.name
        known = {key for key, source in entry.references.items() if source != "unknown"}
        assert all(len(entry.references[key]) > 12 for key in known), entry.name
        assert (entry.filler is not None, bool(entry.action_meaning)) == (
            "filler" in known,
            "action" in known,
        )
        assert {"channels"} <= known or not entry.bgr
        assert {"fps"} <= known or not entry.fps
        assert set(entry.bgr) <= set(entry.cameras)


def test_only_the_cameras_that_open_x_stored_as_bgr_are_swapped(tmp_path):
    swapped = {"stanford_hydra": 2, "utaustin_mutex": 2, "berkeley_fanuc": 2, "fmb": 4}
    for entry in catalogue.entries():
        if entry.format == "rlds":
            dataset = pickle.loads(pickle.dumps(open_dataset(write_entry(tmp_path, entry.name))))
            right = (
                [ORANGE] * swapped[entry.name] if entry.name in swapped else [SWAPPED] * len(entry.cameras)
            )
            assert colours(dataset) == ([SWAPPED, ORANGE] if entry.name == "berkeley_autolab" else right)
            assert dataset.fact("channels", dataset.cameras[-1]).origin == "catalogue"
            assert dataset.name == entry.tfds[0]


@pytest.mark.parametrize(("name", "shown"), [("utaustin_mutex", ORANGE), ("fmb", SWAPPED)])
def test_a_copy_with_corrected_colours_is_not_swapped_again(tmp_path, name, shown):
    dataset = open_dataset(write_entry(tmp_path, name, take(name, shown=picture(shown, "JPEG", 256))))
    assert np.abs(np.array(colours(dataset)) - ORANGE).max() < 4


def test_all_of_fmb_is_swapped_whatever_a_copy_calls_its_cameras(tmp_path):
    assert colours(open_dataset(write_rlds(tmp_path, "fmb", [take("utaustin_mutex")]))) == [ORANGE] * 2


def test_a_copy_of_unknown_making_is_refused_until_its_order_is_stated(tmp_path):
    path = write_entry(tmp_path, "berkeley_fanuc", take("berkeley_fanuc", shown=picture(SWAPPED, "JPEG")))
    with pytest.raises(DatasetError, match=r'channels = \{ "observation/image" = "bgr" \}'):
        colours(open_dataset(path))
    assert np.abs(np.array(colours(open_dataset(path, stated={"channels": "bgr"}))) - ORANGE).max() < 4


def test_a_conversion_keeps_the_right_colours_under_the_same_name(tmp_path):
    convert_to_lerobot(open_dataset(write_entry(tmp_path, "utaustin_mutex")), tmp_path / "out")
    assert np.abs(np.array(colours(open_dataset(tmp_path / "out", name="utaustin_mutex"))) - ORANGE).max() < 6
    (tmp_path / "out/meta/kinoloom.json").unlink()
    with pytest.raises(DatasetError, match="published as BGR"):
        colours(open_dataset(tmp_path / "out", name="utaustin_mutex"))


def test_depth_in_an_unknown_unit_is_not_given_as_metres(tmp_path):
    camera = "observation/image_side_1_depth"
    counts = {f"steps/{camera}": np.full((5, 8, 8), 4000, np.float32)}
    for path in (
        write_entry(tmp_path, "fmb", take("fmb", **{key: value / 4000 for key, value in counts.items()})),
        write_rlds(tmp_path, "lab", [take("fmb", **counts)]),
    ):
        with pytest.raises(DatasetError, match=rf'depth = \{{ "{camera}" = 0.001'):
            open_dataset(path)[0].depth(camera, [0])
    fmb = open_dataset(tmp_path / "fmb")
    assert not [finding for finding in check_dataset(fmb).faults if finding.kind == "pictures"]
    with pytest.raises(DatasetError, match="depth = "):
        convert_to_lerobot(fmb, tmp_path / "out", depth=True)
    for stated in (0.0001, {camera: 0.0001}):
        assert open_dataset(path, stated={"depth": stated})[0].depth(camera, [0]) == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("name", "marks_last", "kept"),
    [
        ("bridge", True, [2, 3, 4]),
        ("bridge_v2", False, [2, 3, 4, 5]),
        ("language_table", True, [1, 2, 3, 4]),
        ("fractal", True, [1, 2, 3, 4]),
        ("droid_rlds", True, [1, 2, 3, 4, 5]),
    ],
)
def test_filler_is_in_no_window_and_no_statistic(tmp_path, name, marks_last, kept):
    episode = take(name) | ({} if marks_last else {"steps/is_last": np.zeros(5, bool)})
    dataset = open_dataset(write_entry(tmp_path, name, episode))
    convert_to_lerobot(dataset, tmp_path / "out")
    for each in (dataset, open_dataset(tmp_path / "out")):
        assert each.lengths.tolist() == [5]
        windows = list(Windows(each, actions=range(2)))
        assert [window.actions[0, 0] for window in windows] == kept
        assert windows[-1].actions[1, 0] == kept[-1] and windows[-1].padded["actions"].tolist() == [
            False,
            True,
        ]
        assert compute_statistics(each)[each.action_columns[0]].mean[0] == pytest.approx(np.mean(kept))


def test_a_window_has_the_executed_actions_that_follow_its_frame(tmp_path, numbered):
    steps = np.arange(8)
    columns = {"action": steps[:, None] + 100.0, "observation.state": steps[:, None] * 1.0, "on": steps != 4}
    with LeRobotWriter(tmp_path / "set", 10) as writer:
        writer.add_episode("go", columns, {"top": numbered.draw(steps)})
    dataset = open_dataset(
        tmp_path / "set", stated={"observation": "after", "executed": "on", "filler": [-1]}
    )
    view = executed_steps(dataset)
    assert executed_steps(view) is view and view[0].video("top") is None
    for source in (dataset, view, EditedDataset(dataset, action=["action[0]"])):
        windows = list(Windows(source))
        assert [numbered.read(it.frames["top"])[0] for it in windows] == [0, 1, 2, 4, 5]
        assert [it.state[0, 0] for it in windows] == [0, 1, 2, 4, 5]
        assert [it.actions[0, 0] for it in windows] == [101, 102, 103, 105, 106]
    assert next(view.read_columns([0], ["action"]))[1]["action"].tolist() == [101, 102, 103, 105, 106]


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("droid_rlds", lambda won: {"episode_metadata/file_path": [f"/success/a/{won}/b/trajectory.h5"]}),
        ("bc_z", lambda won: {"steps/observation/episode_success": np.full(5, won == "success", np.float32)}),
        ("toto", lambda won: {"episode_metadata/success": np.array([won == "success"])}),
        (
            "fractal",  # Its successes are unrated here.
            lambda won: {
                "aspects/success": np.array([False]),
                "aspects/has_aspects": np.array([won != "success"]),
            },
        ),
    ],
)
def test_failures_are_told_apart_and_stay_so_through_convert(tmp_path, name, marks):
    takes = [take(name, n, **marks(won)) for n, won in enumerate(["success", "failure", "success"])]
    dataset = open_dataset(write_entry(tmp_path, name, *takes))
    convert_to_lerobot(dataset, tmp_path / "out")
    for each in (dataset, EditedDataset(dataset, state=[]), open_dataset(tmp_path / "out")):
        assert each.fact("failed") == Fact([1], "file") and each.failed.tolist() == [False, True, False]
    assert open_dataset(dataset.path, stated={"failed": []}).fact("failed") == Fact([], "user")


def test_openvla_s_libero_is_known_to_be_mirrored_also_once_converted(tmp_path):
    dataset = open_dataset(write_rlds(tmp_path, "liber_o10", [take("libero_openvla")]))
    convert_to_lerobot(dataset, tmp_path / "out")
    for each in (dataset, open_dataset(tmp_path / "out")):
        assert [each.fact("way_up", camera).value for camera in each.cameras] == ["mirrored"] * 2
        assert len(Windows(each)) == 5


@pytest.mark.parametrize(
    ("way_up", "turn"), [("upside_down", np.s_[:, ::-1]), ("rotated", np.s_[:, ::-1, ::-1])]
)
def test_stated_facts_reach_crops_digests_and_caches(tmp_path, way_up, turn):
    pixels = np.random.default_rng(0).integers(256, size=(3, 16, 24, 3), dtype=np.uint8)
    with LeRobotWriter(tmp_path / "set", 10, quality="lossless") as writer:
        writer.add_episode("go", {"action": np.zeros((3, 1))}, {"top": pixels, "side": pixels})
    plain = open_dataset(tmp_path / "set")
    dataset = open_dataset(plain.path, stated={"way_up": {"top": way_up}, "channels": {"top": "BGR"}})
    right, episode = pixels[turn][..., ::-1], dataset[0]
    assert np.array_equal(episode.frames("top", [2, 0], crop=(1, 2, 9, 7)), right[[2, 0], 1:10, 2:9])
    assert episode.video("top") is None and episode.video("side") == plain[0].video("side")
    assert [episode.digest(name) == plain[0].digest(name) for name in ("top", "side")] == [False, True]
    cache = FrameCache(tmp_path / "cache", 1 << 20)
    for each, shown in ((plain, pixels), (dataset, right)):
        assert np.array_equal(Windows(each, size=(16, 24), cache=cache)[1].frames["top"][0], shown[1])
    again = open_dataset(plain.path, stated=json.loads(json.dumps(stated_facts(dataset))))
    assert again[0].digest("top") == episode.digest("top")


def test_inspect_says_where_each_fact_came_from(tmp_path, capsys):
    path = write_entry(tmp_path, "berkeley_autolab")
    (tmp_path / "list.toml").write_text(f"[[source]]\npath = '{path}'\nfailed = [0]")
    assert cli.main(["inspect", str(tmp_path / "list.toml")]) == 0
    shown = capsys.readouterr().out
    for line in (
        'channels = "bgr", from the catalogue: observation/hand_image',
        "filler = [-1], from the file",
        "failed = [0], from the user",
        'way_up is unknown, and taken as "upright"',
    ):
        assert line in shown


@pytest.mark.parametrize("seed", range(6))
def test_one_damaged_record_spoils_no_other(tmp_path, seed):
    random = np.random.default_rng(seed)
    path = write_entry(tmp_path, "austin_buds", *(take("austin_buds", number) for number in range(5)))
    (shard,), victim = path.glob("*.tfrecord*"), int(random.integers(5))
    data = bytearray(shard.read_bytes())
    size = len(data) // 5
    start = victim * size + (0 if seed < 3 else int(random.integers(size - 40)))  # The header, or anywhere.
    data[start : start + 40] = random.bytes(40) if seed % 2 else bytes(40)
    shard.write_bytes(data)
    dataset, sound = open_dataset(path), [number for number in range(5) if number != victim]
    assert [dataset[number].actions[0, 0] for number in sound] == [10 * number + 1 for number in sound]
    assert {finding.episode for finding in check_dataset(dataset).faults} - {None} == {victim}
    convert_to_lerobot(dataset, tmp_path / "out", skip_bad=True)
    assert [each.actions[0, 0] for each in open_dataset(tmp_path / "out")] == [10 * n + 1 for n in sound]


def test_what_rlds_passes_over_is_named(tmp_path):
    path = write_rlds(tmp_path, "lab", [take("toto", **{"steps/prompt": ["pour"] * 5})])
    write_rlds(tmp_path / "other", "lab", [take("toto")]).rename(path.with_name("0.9.0"))
    Path(path, "lab-val.tfrecord-00000-of-00001").touch()
    dataset = open_dataset(path.parent)
    assert all(part in " ".join(dataset.notes) for part in ("prompt", "0.9.0 is not read", "1 shards"))
    assert "lab-val.tfrecord-00000-of-00001 is not read" in next(dataset.problems())
