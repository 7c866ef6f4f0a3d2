import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from kinoloom.data_io import DatasetError, open_dataset
from kinoloom.data_io.pytorch import LiberoGoalDataset

LENGTHS = [8, 5, 9, 6, 12]
VIEWS = ("agentview_image", "robot0_eye_in_hand_image")
DRAWER = "libero_goal/open_the_drawer"


def with_torch(demo):
    return torch.stack([torch.load(demo / f"{view}.pth") for view in VIEWS], 1).permute(0, 1, 4, 2, 3) / 255


def test_as_a_format(libero):
    for level, count in (("", 5), ("libero_goal", 5), (DRAWER, 3), (f"{DRAWER}/demo_0", 1)):
        assert open_dataset(libero / level).lengths.tolist() == LENGTHS[:count]
    episode, demo = open_dataset(libero)[1], libero / DRAWER / "demo_2"
    assert (episode.dataset.format, episode.task, episode.name) == (
        "libero",
        "open the drawer",
        "open_the_drawer/demo_2",
    )
    assert np.array_equal(episode.actions, np.load(demo / "actions.npy"))
    assert np.array_equal(episode.state[:, 14:16], np.load(demo / "robot0_gripper_qpos.npy"))
    assert np.array_equal(episode.frames(VIEWS[1], [-1, 0]), torch.load(demo / f"{VIEWS[1]}.pth")[[-1, 0]])
    assert episode.frame_size(VIEWS[0]) == (6, 8)


def test_the_interface(libero):
    dataset = pickle.loads(pickle.dumps(LiberoGoalDataset(str(libero))))
    assert [dataset.get_seq_length(i) for i in range(len(dataset))] == LENGTHS
    assert [path.name for path in dataset.demos] == ["demo_0", "demo_2", "demo_10", "demo_0", "demo_1"]
    assert (dataset.dir, dataset.task_names[0]) == (libero / "libero_goal", libero / DRAWER)
    actions = [torch.tensor(np.load(demo / "actions.npy")).float() for demo in dataset.demos]
    torch.testing.assert_close(dataset.get_all_actions(), torch.cat(actions), rtol=0, atol=0)
    assert torch.equal(dataset.actions, torch.nn.utils.rnn.pad_sequence(actions, batch_first=True))
    parts = [dataset.joint_pos[1], dataset.eef[1], dataset.gripper_qpos[1], dataset.object_states[1]]
    assert np.array_equal(parts[1], np.load(dataset.demos[1] / "robot0_eef.npy"))
    assert np.array_equal(dataset.states[1], np.pad(np.hstack(parts), ((0, 7), (0, 56))).astype(np.float32))

    for index, first in enumerate([0, 0, 0, 3, 3]):
        observations, goal = with_torch(dataset.demos[index]), with_torch(dataset.demos[first])[-1:]
        for steps in (None, [-1, 2, 2, 0], torch.tensor([3]), []):
            rows = slice(None) if steps is None else steps
            expected = (
                observations[rows],
                actions[index][rows],
                goal.repeat(len(actions[index][rows]), 1, 1, 1, 1),
            )
            item = dataset[index] if steps is None else dataset.get_frames(index, steps)
            torch.testing.assert_close(item, expected, rtol=0, atol=0)
    dataset.get_frames(0, [0])[2].zero_()
    assert dataset.goals[0].any()
    assert len(list(DataLoader(dataset))) == len(list(dataset)) == 5
    for steps in ([5], [-6]):
        with pytest.raises(IndexError, match="has 5 steps"):
            dataset.get_frames(1, steps)


def test_subsets(libero):
    assert [len(LiberoGoalDataset(libero, fraction)) for fraction in (None, 0, 1, 0.79, 0.2)] == [
        5,
        5,
        5,
        3,
        1,
    ]
    thinned = LiberoGoalDataset(libero, 0.7, per_task=True)
    assert (thinned.task_indices, len(thinned.goals)) == ([0, 0, 1], 2)
    for fraction in (-0.1, 1.5, float("nan")):
        with pytest.raises(ValueError, match="subset_fraction"):
            LiberoGoalDataset(libero, fraction)


def test_other_ways_to_store_a_demo(libero, numbered):
    demo = libero / DRAWER / "demo_2"
    expected = LiberoGoalDataset(libero)[1]
    first, second = (torch.load(demo / f"{view}.pth") for view in VIEWS)
    torch.save(first.float(), demo / f"{VIEWS[0]}.pth", _use_new_zipfile_serialization=False)
    torch.save(second.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0), demo / f"{VIEWS[1]}.pth")
    np.save(demo / "actions.npy", np.asfortranarray(np.load(demo / "actions.npy").astype(">f8")))
    for view in VIEWS:
        numbered.encode(demo / f"{view}.mp4", range(5), 30)
    torch.testing.assert_close(LiberoGoalDataset(libero)[1], expected, rtol=0, atol=0)
    for view in VIEWS:
        (demo / f"{view}.pth").unlink()
    observations = LiberoGoalDataset(libero).get_frames(1, [4, 1])[0]
    assert numbered.read(observations[:, 1].permute(0, 2, 3, 1).numpy() * 255) == [4, 1]
    assert open_dataset(libero)[1].video(VIEWS[0]).path == demo / f"{VIEWS[0]}.mp4"


FAULTS = {
    "missing column": ("actions.npy", os.unlink, "is missing"),
    "short column": ("actions.npy", lambda path: np.save(path, np.ones((4, 7))), "has 4 steps"),
    "cut column": ("robot0_eef.npy", lambda path: os.truncate(path, 200), "is cut off"),
    "cut header": ("robot0_eef.npy", lambda path: os.truncate(path, 20), "is cut off"),
    "objects": ("actions.npy", lambda path: np.save(path, np.full((5, 7), None)), "holds object"),
    "empty": ("robot0_joint_pos.npy", lambda path: np.save(path, np.ones((0, 7))), "the demo is empty"),
    "missing view": ("agentview_image.pth", os.unlink, "has neither"),
    "short view": (
        "agentview_image.pth",
        lambda path: torch.save(torch.ones(4, 6, 8, 3), path),
        "has 4 steps",
    ),
    "cut view": ("agentview_image.pth", lambda path: os.truncate(path, 900), "is cut off"),
    "channels first": (
        "agentview_image.pth",
        lambda path: torch.save(torch.ones(5, 3, 6, 8), path),
        "T, H, W, 3",
    ),
    "code": ("agentview_image.pth", lambda path: torch.save(os.getcwd, path), "posix.getcwd"),
}


@pytest.mark.parametrize(("name", "damage", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_name_their_file(libero, name, damage, message):
    damage(libero / DRAWER / "demo_2" / name)
    dataset = open_dataset(libero)
    assert dataset[2].frames(VIEWS[0], [0])[0, 0, 0, 0] == 40
    for read in (lambda: LiberoGoalDataset(libero)[1], lambda: dataset[1].frame_size(VIEWS[0])):
        with pytest.raises(DatasetError, match=message) as caught:
            read()
        assert "demo_2" in str(caught.value)
        assert name in str(caught.value)


def test_a_state_that_does_not_fit_and_a_wrong_folder(libero):
    np.save(libero / DRAWER / "demo_2/object_states.npy", np.ones((5, 113)))
    with pytest.raises(DatasetError, match="demo_2 has a state of 129 numbers"):
        LiberoGoalDataset(libero)
    with pytest.raises(DatasetError, match="holds no demos"):
        LiberoGoalDataset(libero.parent)
