import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from kinoloom.data_io import Dataset, DatasetError, catalogue, cli, open_dataset, tabletop
from kinoloom.data_io.formats.fitting import fit

NAMES = """dummy something_something epic_kitchen pandas ego4d droid agibot_world bridge language_table
austin_buds austin_sailor austin_sirius bc_z berkeley_autolab berkeley_cable berkeley_fanuc cmu_stretch
dlr_edan dobbe fmb fractal iamlab_cmu jaco_play nyu_franka roboturk stanford_hydra taco_play toto
ucsd_kitchen utaustin_mutex viola"""


class Rlds(Dataset):
    format, path, lengths = "rlds", "somewhere", np.array([1])

    def __init__(self, name, cameras, columns):
        self.name, self.cameras, self.columns = name, cameras, columns

    def _episode(self, index):
        raise NotImplementedError


@pytest.fixture
def installed(monkeypatch):
    def install(name, value):
        point = SimpleNamespace(name=name, value="lab:DATA", load=lambda: value)
        monkeypatch.setattr(
            "importlib.metadata.entry_points", lambda group: [point] * (group == "kinoloom.datasets")
        )

    return install


def test_every_entry_can_be_had_and_has_a_camera():
    for name in NAMES.split():
        entry = catalogue.lookup(name)
        assert entry.name == name and entry.cameras and (entry.source or entry.obtain)
        if entry.format == "rlds":
            assert entry.fps and entry.action and entry.source.split("/")[-2] == entry.tfds[0]
    droid = catalogue.lookup("DROID")
    assert (droid.fps, droid.task_fps, droid.max_frames, droid.crop) == (15, 75, 300, "centre")
    assert catalogue.lookup("fractal20220817_data").name == "fractal"
    with pytest.raises(DatasetError, match="did you mean taco_play"):
        catalogue.lookup("tacoplay")


def test_rlds_gets_the_entry_that_it_names():
    parts = ("gripper_closedness_action", "rotation_delta", "terminate_episode", "world_vector")
    columns = (*(f"action/{part}" for part in parts), "observation/robot_state")
    dataset = Rlds("berkeley_autolab_ur5", ("observation/hand_image", "observation/image"), columns)
    fit(dataset, None)
    assert (dataset.entry.name, dataset.fps) == ("berkeley_autolab", 5)
    assert dataset.cameras == ("observation/image", "observation/hand_image")
    assert dataset.action_columns == (columns[3], columns[1], columns[0])
    with pytest.raises(DatasetError, match="say that it is berkeley_autolab"):
        fit(dataset, catalogue.lookup("berkeley_cable"))

    changed = Rlds("berkeley_autolab_ur5", ("observation/image",), ("action",))
    fit(changed, None)
    assert changed.entry is None and "no column 'action/world_vector'" in changed.notes[0]


def test_a_name_fits_the_other_releases_of_its_dataset():
    dataset = Rlds("bridge_dataset", ("image_1", "image_0"), ("action", "observation/state"))
    fit(dataset, catalogue.lookup("bridge"))
    assert (dataset.cameras[0], dataset.fps, dataset.entry.task_fps) == ("image_0", 5, 10)


def test_dummy_is_the_tabletop(tmp_path, v3, capsys):
    tabletop.generate(tmp_path / "table", 1, size=16)
    assert pickle.loads(pickle.dumps(open_dataset(tmp_path / "table", name="dummy"))).entry.name == "dummy"
    assert cli.main(["inspect", str(v3), "--name", "dummy"]) == 2
    assert "no camera 'observation.images.top', but top" in capsys.readouterr().err


def test_an_installed_package_adds_a_name(installed, v3):
    installed("lab", {"format": "lerobot", "cameras": ["top"], "state": ["action"], "fps": 99})
    dataset = open_dataset(v3, name="lab")
    assert dataset.fps == 10 and dataset[1].state[0].tolist() == [50, -50]
    for fields, message in (({"camera": ["top"]}, "did you mean cameras"), ({"cameras": "top"}, "a list")):
        installed("lab", {"format": "lerobot", **fields})
        with pytest.raises(DatasetError, match=message):
            catalogue.lookup("lab")
