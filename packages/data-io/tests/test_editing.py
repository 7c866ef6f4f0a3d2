"""A view gives what the same choice of columns gives on arrays, and shares its source's pictures."""

import pickle

import numpy as np
import pytest

from kinoloom.data_io import (
    DatasetError,
    EditedDataset,
    FrameCache,
    LeRobotWriter,
    Windows,
    check_dataset,
    compute_statistics,
    convert_to_lerobot,
    open_dataset,
)
from kinoloom.data_io.editing import split_slice

SHAPES = {"observation.state": (5,), "action": (3,), "arm.pose": (2, 3), "grip": ()}
LABELS = ["x", "y", "block x", "block y", "angle"]


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return [
        {name: rng.normal(size=(length, *shape)).astype(np.float32) for name, shape in SHAPES.items()}
        for length in (6, 9, 4)
    ]


@pytest.fixture
def source(tmp_path, arrays, numbered):
    with LeRobotWriter(tmp_path / "source", 10, names={"observation.state": LABELS}) as writer:
        for number, columns in enumerate(arrays):
            frames = numbered.draw(50 * number + np.arange(len(columns["grip"])))
            writer.add_episode(f"task {number}", columns, {"top": frames, "wrist": 255 - frames})
    return open_dataset(tmp_path / "source")


def hdf5(path, episodes):
    import h5py

    with h5py.File(path, "w") as file:
        for number, columns in enumerate(episodes):
            file[f"data/demo_{number}/actions"] = np.zeros((4, 2))
            for name, values in columns.items():
                file[f"data/demo_{number}/{name}"] = values
    return open_dataset(path)


@pytest.mark.parametrize(
    ("bounds", "name", "part"),
    [
        ("[0:2]", "[0:2]", np.s_[0:2]),
        ("[:2]", "[0:2]", np.s_[:2]),
        (" [ 3 : ] ", "[3:5]", np.s_[3:]),
        ("[:]", "[0:5]", np.s_[:]),
        ("[1]", "[1:2]", np.s_[1:2]),
        ("[-1]", "[4:5]", np.s_[-1:]),
        ("[-5:-2]", "[0:3]", np.s_[-5:-2]),
    ],
)
def test_a_slice_is_read_as_numpy_reads_it_and_its_labels_follow(source, arrays, bounds, name, part):
    view = EditedDataset(source, state=[f"observation.state{bounds}"])
    assert view.state_columns == (f"observation.state{name}",)
    assert view.labels[view.state_columns[0]] == LABELS[part]
    np.testing.assert_array_equal(view[1].state, arrays[1]["observation.state"][:, part])
    assert split_slice(view.state_columns[0]) == ("observation.state", slice(*part.indices(5)[:2]))


def test_columns_lie_side_by_side_singly_in_bulk_and_in_statistics(source, arrays):
    view = EditedDataset(source, state=["grip", "arm.pose[2:4]"], action=["action[2]", "action[0:2]"])
    view = pickle.loads(pickle.dumps(view))
    for episode, columns in zip(view, arrays, strict=True):
        pose = columns["arm.pose"].reshape(-1, 6)
        np.testing.assert_array_equal(episode.state, np.column_stack([columns["grip"], pose[:, 2:4]]))
        np.testing.assert_array_equal(episode.actions, columns["action"][:, [2, 0, 1]])
    names = ["action[0:2]", "action", "action[2:3]"]
    for (index, read), wanted in zip(view.read_columns([2, 0], names), [2, 0], strict=True):
        assert (index, list(read)) == (wanted, names)
        assert all(np.array_equal(read[name], view[index].column(name)) for name in names)
    stats = compute_statistics(view)
    assert list(stats) == ["grip", "arm.pose[2:4]", "action[2:3]", "action[0:2]"]
    every = np.concatenate([columns["action"] for columns in arrays]).astype(np.float64)
    np.testing.assert_allclose(stats["action[0:2]"].mean, every[:, :2].mean(0))
    assert len({view[0].digest(name) for name in names}) == 3
    assert source.state_columns == ("observation.state",) and "action[0:2]" not in source.columns


def test_what_is_not_chosen_stays_and_an_empty_list_leaves_none(source):
    view = EditedDataset(EditedDataset(source, action="action[1:]"), state=[], cameras="wrist")
    assert (view[0].state, view.action_columns, view[0].cameras) == (None, ("action[1:3]",), ["wrist"])
    assert (view.fps, view.path, view[2].task, len(view[2])) == (10, source.path, "task 2", 4)
    with pytest.raises(DatasetError, match="no camera 'top'; use one of: wrist"):
        view[0].frames("top", [0])


def test_a_view_finds_the_frames_that_its_source_cached(source, tmp_path, monkeypatch):
    view = EditedDataset(source, state=["observation.state[0:2]"], cameras=["wrist"])
    options = {"size": (16, 32), "cache": FrameCache(tmp_path / "frames", 1 << 20)}
    first = Windows(source, cameras=["wrist"], **options)[7]
    assert view[1].digest("wrist") == source[1].digest("wrist")
    monkeypatch.setattr(type(source[0]), "_frames", None)
    again = Windows(view, **options)[7]
    np.testing.assert_array_equal(again.frames["wrist"], first.frames["wrist"])
    np.testing.assert_array_equal(again.state, first.state[:, :2])


def test_a_view_is_checked_and_converted_like_any_dataset(source, arrays, tmp_path):
    view = EditedDataset(source, state=["observation.state[0:2]"], cameras=["wrist"])
    assert check_dataset(view).faults == check_dataset(source).faults == []
    convert_to_lerobot(view, tmp_path / "copy")
    copy = open_dataset(tmp_path / "copy")
    np.testing.assert_array_equal(copy[1].state, arrays[1]["observation.state"][:, :2])
    assert copy.labels["observation.state"] == ["x", "y"] and len(copy.cameras) == 1


def test_names_may_hold_brackets_dots_and_slashes(tmp_path):
    values = np.arange(12.0).reshape(4, 3)
    columns = {"obs/q": values, "obs/q[0]": -values, "obs/q[0:2]": 2 * values, "obs/a.b [m]": 3 * values}
    dataset = hdf5(tmp_path / "odd.hdf5", [columns])
    for text, wanted in {
        "obs/q[0]": -values,
        "obs/q[0][1:]": -values[:, 1:],
        "obs/q[0:2]": 2 * values,
        "obs/q[:2]": values[:, :2],
        "obs/a.b [m]": 3 * values,
        "obs/a.b [m][2]": 3 * values[:, 2:],
    }.items():
        view = pickle.loads(pickle.dumps(EditedDataset(dataset, state=[text])))
        np.testing.assert_array_equal(view[0].state, wanted)
        np.testing.assert_array_equal(EditedDataset(dataset, state=view.state_columns)[0].state, wanted)


@pytest.mark.parametrize(
    "bounds",
    ["[0:6]", "[5]", "[-6]", "[-6:]", "[2:2]", "[3:1]", "[]", "[0:2", "[0,1]", "[::2]", "[x]", "[0][1]"],
)
def test_a_bad_slice_is_refused_with_the_size_of_its_column(source, bounds):
    with pytest.raises(DatasetError, match=r"the state cannot hold .* 'observation.state' has 5 numbers"):
        EditedDataset(source, state=[f"observation.state{bounds}"])


def test_other_mistakes_name_their_remedy(source):
    with pytest.raises(DatasetError, match=r"no column 'actions\[0\]' for the action; use one of: .*grip"):
        EditedDataset(source, action=["actions[0]"])
    with pytest.raises(DatasetError, match=r"'action\[0:1\]' twice"):
        EditedDataset(source, action=["action[0]", "action[:1]"])
    with pytest.raises(DatasetError, match="no camera 'side'; use one of: top, wrist"):
        EditedDataset(source, cameras=["side"])


def test_an_episode_of_another_width_is_refused_and_spoils_no_other(source, monkeypatch):
    read = type(source[0])._column
    monkeypatch.setattr(
        type(source[0]), "_column", lambda self, name: read(self, name)[:, : None if self.index else 3]
    )
    view = EditedDataset(source, state=["observation.state[-2:]"])
    assert view.state_columns == ("observation.state[3:5]",) and view[1].state.shape == (9, 2)
    with pytest.raises(DatasetError, match=r"episode 0 .* has 3 numbers .* others have 5"):
        _ = view[0].state


@pytest.mark.parametrize("name", ["zarr2-pusht", "lerobot-v21-g1-real", "rlds-bridge", "rlbench"])
def test_real_samples_read_alike_through_a_view(samples, name):
    source = open_dataset(samples / name)
    column, camera = source.state_columns[0], source.cameras[-1]
    view = pickle.loads(pickle.dumps(EditedDataset(source, state=[f"{column}[-1]"], cameras=[camera])))
    ours, theirs = view[-1], source[-1]
    np.testing.assert_array_equal(ours.state, theirs.column(column).reshape(len(theirs), -1)[:, -1:])
    np.testing.assert_array_equal(ours.frames(camera, [-1, 0]), theirs.frames(camera, [-1, 0]))
    for fact in ("name", "fps", "keyframes", "depth_cameras", "timestamps_s", "actions"):
        np.testing.assert_array_equal(getattr(ours, fact), getattr(theirs, fact))
    assert ours.tasks_by_step() == theirs.tasks_by_step()
    assert ours.fingerprint(camera) == theirs.fingerprint(camera)
