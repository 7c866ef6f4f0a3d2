"""What a LeRobot source has in its tables besides numbers is copied, so that the two can be merged."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from embedded import DEPTH, TOP, WRIST, write_embedded

from kinoloom.data_io import DatasetError, convert_to_lerobot, open_dataset


def features(root):
    return json.loads((root / "meta/info.json").read_text())["features"]


def test_pictures_depth_and_text_follow_their_steps(tmp_path, numbered):
    source, out = write_embedded(tmp_path / "in", numbered), tmp_path / "out"
    (tmp_path / "edits.toml").write_text('[[source]]\npath = "in"\ndrop = [0]\nepisodes.2 = { start = 2 }')
    notes = convert_to_lerobot(open_dataset(tmp_path / "edits.toml"), out)
    result, rows = open_dataset(out), [*range(6, 12), *range(14, 18)]
    assert features(out) == features(source) and result.cameras == (WRIST, TOP)
    assert not any("merge" in note or "left out" in note or "not read" in note for note in notes)
    pictures = np.concatenate([each.frames(WRIST, range(len(each))) for each in result])
    np.testing.assert_array_equal(pictures, numbered.draw(rows, 64))
    np.testing.assert_allclose(result[1].depth(DEPTH, range(4))[:, 0, 0], [0.814, 0.815, 0.816, 0.817])
    assert pq.read_table(out / "data")["remark"].to_pylist() == [f"row {n}" for n in rows]

    stats, listing = json.loads((out / "meta/stats.json").read_text()), pq.read_table(out / "meta/episodes")
    np.testing.assert_allclose(np.ravel(stats[WRIST]["mean"]), pictures.mean((0, 1, 2)) / 255)
    np.testing.assert_allclose(stats[DEPTH]["mean"], [[[800 + np.mean(rows)]]], strict=True)
    assert listing[f"stats/{DEPTH}/max"].to_pylist() == [[[[811]]], [[[817]]]]


def test_depth_that_is_declared_as_a_picture_has_a_pictures_statistics(tmp_path, numbered):
    info = json.loads((path := write_embedded(tmp_path / "in", numbered) / "meta/info.json").read_text())
    del info["features"][DEPTH]["info"]
    path.write_text(json.dumps(info))
    convert_to_lerobot(open_dataset(tmp_path / "in"), out := tmp_path / "out")
    assert open_dataset(out)[0].depth(DEPTH, [0])[0, 0, 0] == pytest.approx(0.8)
    assert json.loads((out / "meta/stats.json").read_text())[DEPTH]["max"] == [[[817]]] * 3


def test_what_is_changed_or_unwanted_is_not_copied(tmp_path, numbered):
    source = write_embedded(tmp_path / "in", numbered)
    convert_to_lerobot(
        open_dataset(source), tmp_path / "a", reencode=True, without=["remark", f"depth.{DEPTH}"]
    )
    assert features(tmp_path / "a")[WRIST]["dtype"] == "video"
    assert not {"remark", DEPTH} & features(tmp_path / "a").keys()
    convert_to_lerobot(open_dataset(source, stated={"way_up": "rotated"}), tmp_path / "b")
    assert numbered.read(open_dataset(tmp_path / "b")[1].frames(WRIST, [1])[:, ::-1, ::-1]) == [7]


def test_a_damaged_picture_is_not_copied(tmp_path, numbered):
    source = open_dataset(write_embedded(tmp_path / "in", numbered, broken=8))
    with pytest.raises(DatasetError, match=r"episode 1 .*--skip-bad"):
        convert_to_lerobot(source, tmp_path / "out")
    convert_to_lerobot(source, tmp_path / "out", skip_bad=True)
    for camera in (WRIST, TOP):
        assert [numbered.read(each.frames(camera, [2])) for each in open_dataset(tmp_path / "out")] == [
            [2],
            [14],
        ]
