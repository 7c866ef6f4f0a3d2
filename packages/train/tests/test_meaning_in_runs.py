"""A new run follows a dataset's facts, and a run of config version 1 keeps what it trained on."""

from pathlib import Path

import numpy as np
import pytest
from open_x import ORANGE, SWAPPED, picture, take, write_entry, write_rlds

from kinoloom.train.config import load_config
from kinoloom.train.data.sources import Sources

CONFIG = Path(__file__).parents[3] / "wan_i2v.toml"


def member(folder, path, version):
    (folder / "run.toml").write_text(
        f"version = {version}\nextends = '{CONFIG}'\n[data]\npath = '{path}'\nheld_out = 0.0\n"
    )
    return Sources(load_config(folder / "run.toml"), acting=True, imitating=True).named[""]


@pytest.mark.parametrize(("version", "colour", "steps"), [(1, SWAPPED, 5), (2, ORANGE, 4)])
def test_colours_and_filler(tmp_path, version, colour, steps):
    dataset = member(tmp_path, write_entry(tmp_path, "utaustin_mutex"), version).dataset
    assert dataset[0].frames("observation/image", [0])[0, 0, 0].tolist() == colour
    assert dataset.lengths.tolist() == [steps]


def test_an_old_run_keeps_its_rate_its_state_and_its_frames_of_unknown_order(tmp_path):
    path = write_entry(tmp_path, "dobbe")
    assert [member(tmp_path, path, version).dataset[0].fps for version in (1, 2)] == [3.75, 30]
    path = write_entry(tmp_path, "libero_openvla")
    assert [member(tmp_path, path, version).dataset[0].fps for version in (1, 2)] == [None, 20]
    more = {f"steps/observation/{name}": np.zeros((5, 3), np.float32) for name in ("eef_pos", "object_pos")}
    path = write_rlds(tmp_path, "lab", [take("roboturk", **more)])
    assert [member(tmp_path, path, version).dataset[0].state.shape[1] for version in (1, 2)] == [6, 3]
    path = write_entry(tmp_path, "berkeley_fanuc", take("berkeley_fanuc", shown=picture(ORANGE, "JPEG")))
    assert member(tmp_path, path, 1).dataset[0].frames("observation/image", [0])[0, 0, 0, 0] > 200


def test_a_run_takes_an_edit_list_and_imitates_no_failure(tmp_path):
    path = write_entry(tmp_path, "fmb", *(take("fmb", number) for number in range(4)))
    (tmp_path / "edits.toml").write_text(f"[[source]]\npath = '{path}'\ndrop = [0]\nfailed = [2]")
    source = member(tmp_path, tmp_path / "edits.toml", 2)
    assert [source.dataset[index].actions[0, 0] for index in source.training] == [11, 31]
