"""`train init` notices flawed takes, and a config filters episodes."""

import numpy as np
import pytest
from takes import write_videos

from kinoloom.data_io import DatasetError, LeRobotWriter
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.data.sources import Sources


def record(root, **cameras):
    """Each camera is a function of the episode's number and its true pictures."""
    with LeRobotWriter(root, 10) as writer:
        for number in range(4):
            path = np.sin(np.linspace(0, 4, 31)[:, None] + [number, number + 2])
            seen = (128 + 100 * np.sin(np.arange(16) / 4 + 2 * path[:-1, :1])).astype(np.uint8)
            seen = np.tile(seen[:, None, :, None], (1, 16, 1, 3))
            pictures = {name: camera(number, seen) for name, camera in cameras.items()}
            writer.add_episode("wave", {"observation.state": path[:-1], "action": path[1:]}, pictures)
    return str(root)


@pytest.mark.parametrize(("template", "chosen"), [("visuomotor", ("side",)), ("wan_i2v", "side")])
def test_init_chooses_no_dead_camera_and_points_to_curate(tmp_path, capsys, template, chosen):
    def init(path):
        status = main(["init", path, "--from", template, "--out", str(tmp_path / "c.toml"), "--overwrite"])
        return status, capsys.readouterr().err

    status, said = init(record(tmp_path / "sound", side=lambda _, seen: seen))
    assert status == 0 and "curate" not in said.replace(str(tmp_path), "")

    cameras = {"black": lambda n, seen: seen * (n > 0), "frozen": lambda n, seen: seen[[0] * 30]}
    status, said = init(path := record(tmp_path / "flawed", **cameras, side=lambda _, seen: seen))
    assert status == 0 and f"episodes curate {path} --out" in said
    assert load_config(tmp_path / "c.toml").data.camera == chosen
    assert "Left out: black, which is black throughout in episode 0" in (tmp_path / "c.toml").read_text()

    status, said = init(record(tmp_path / "dark", top=lambda _, seen: 0 * seen))
    assert status == 2 and "is black in every camera" in said
    status, said = init(record(tmp_path / "stuck", top=lambda _, seen: seen[np.arange(30).clip(max=3)]))
    assert status == 2 and "is frozen in every camera" in said


def test_members_are_filtered_and_keep_their_sides(project, tmp_path):
    for name, takes in (("a", range(12)), ("b", range(12, 16))):
        rows = "".join(f"{take:03}.mp4,clip,{take % 3}\n" for take in takes)
        (write_videos(tmp_path / name, takes) / "metadata.csv").write_text(f"video_path,caption,rank\n{rows}")
    (tmp_path / "mine.csv").write_text("episode,good\n0,no\n1,yes\n2,yes\n3,no\n")
    mix = ["data.path=none", *(f"data.mix.{name}.path={tmp_path / name}" for name in "ab")]

    def sides(*settings):
        named = Sources(load_config(project.config, [*mix, "data.held_out=0.4", *settings])).named
        return {
            int(each.view[number].name[:3]): number in each.held_out
            for each in named.values()
            for number in each.training + each.held_out
        }

    own = (f"data.mix.b.scores={tmp_path / 'mine.csv'}", "data.mix.b.where=good == true")
    whole, kept = sides(), sides("data.where=rank > 0", *own)
    assert sorted(kept) == [1, 2, 4, 5, 7, 8, 10, 11, 13, 14]
    assert all(held_out == whole[take] for take, held_out in kept.items() if take < 12)
    with pytest.raises(DatasetError, match=r"data\.mix\.a: .* has no column 'good'"):
        sides("data.where=good == true")
