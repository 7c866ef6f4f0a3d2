"""Every recipe that reads episodes trains on an edit list, and edits move no recording to the other side."""

import json

import h5py
import pytest

from kinoloom.data_io import open_dataset, tabletop
from kinoloom.data_io.sampling.splitting import split_dataset
from kinoloom.train.cli import main

COMMON = """
run.dir = "run"
cache.dir = "cache"
train = { steps = 1, batch_size = 2 }
data.path = "../edits.toml"
data.size = [16, 16]
data.held_out = 0.3
"""
WAN = """
data.frames = 5
model = { dim = 24, ffn_dim = 30, num_heads = 2, num_layers = 1 }
codec = { channels = 5, stride = [2, 4, 4], clips = 16 }
sampling.steps = 1
eval = { clips = 2, videos = 0 }
"""
RECIPES = {
    "wan_i2v": WAN,
    "wan_t2v": WAN,
    "wan_world": WAN,
    "wan_policy": f"{WAN}actions.chunk = 4\nrollout.episodes = 0",
    "visuomotor": "actions.chunk = 4\nrollout.episodes = 0",
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, dataset):
    """A list that joins LeRobot and a lab's own HDF5. Each episode is called after its recording."""
    folder = tmp_path_factory.mktemp("lab")
    tabletop.generate(folder / "other", 3, size=32, seed=99)
    other = open_dataset(folder / "other")
    camera = other.cameras[0]
    with h5py.File(folder / "log.h5", "w") as file:
        for episode in other:
            take = file.create_group(f"take{episode.index}")
            take["u"], take["x"] = episode.actions, episode.state
            take["rgb"] = episode.frames(camera, range(len(episode)))
    sources = [
        f"[[source]]\npath = {json.dumps(str(dataset))}\n",
        f"[[source]]\npath = 'log.h5'\nhdf5.episodes = 'take*'\naction = 'u'\nstate = 'x'\n"
        f"fps = {other.fps}\n"
        f"rename = {{ u = 'action', x = 'observation.state', rgb = '{camera}' }}\n",
    ]
    (folder / "plain.toml").write_text(f"cameras = ['{camera}']\n" + "".join(sources))
    parts = (
        "episodes.{0} = [{{ start = 1, stop = 9, task = 'take {1}' }}, {{ start = 6, task = 'take {1}' }}]\n"
    )
    sources[0] += "drop = [2]\n" + "".join(parts.format(n, n) for n in range(8))
    sources[1] += "".join(parts.format(n, 8 + n) for n in range(3))
    (folder / "edits.toml").write_text(f"cameras = ['{camera}']\n" + "".join(sources))
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_holds_out_the_parts_of_the_same_recordings(lab, recipe):
    (folder := lab / recipe).mkdir()
    (folder / "run.toml").write_text(f"recipe = '{recipe}'{COMMON}{RECIPES[recipe]}")
    assert main(["--config", str(folder / "run.toml")]) == 0
    edited, held_out = (
        open_dataset(lab / "edits.toml"),
        json.loads((folder / "run/held_out.json").read_text()),
    )
    unedited = split_dataset(open_dataset(lab / "plain.toml"), 0.3)[1]
    assert [edited[each["episode"]].task for each in held_out] == [
        f"take {number}" for number in unedited if number != 2 for _ in range(2)
    ]
