import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from kinoloom.data_io import Clips, LeRobotWriter, open_dataset
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.config import templates

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT.parent / "shared" / "samples"
ORIGINALS = {path.stem: path for path in (ROOT / "wan_i2v.toml", *ROOT.glob("configs/*.toml"))}
SHORT = ["train.steps=2", "train.batch_size=2", "codec.clips=8", "eval.clips=1", "sampling.steps=1"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def record(path, *, fps=30, lengths=(70, 80), size=(36, 64), cameras=("top",), actions=True):
    with LeRobotWriter(path, fps=fps) as writer:
        for length in lengths:
            pictures = np.random.default_rng(length).integers(256, size=(length, *size, 3), dtype=np.uint8)
            numbers = np.linspace(0, 1, length * 3, dtype=np.float32).reshape(length, 3)
            writer.add_episode(
                task="wave",
                columns={"action" if actions else "observation.state": numbers},
                videos={f"observation.images.{camera}": pictures for camera in cameras},
            )
    return str(path)


def trains(config):
    assert main(["--config", str(config), *(word for each in SHORT for word in ("--set", each))]) == 0
    return (load_config(config).run.dir / "report.html").is_file()


def test_every_config_is_linked_into_the_package():
    shipped = Path(templates.__file__).with_name("shipped")
    linked = {path.relative_to(shipped): path.read_bytes() for path in shipped.rglob("*.toml")}
    originals = (ROOT / "wan_i2v.toml", *ROOT.glob("configs/**/*.toml"))
    assert linked == {path.relative_to(ROOT): path.read_bytes() for path in originals}


def test_alone_it_writes_the_default_config():
    assert main(["init"]) == 0
    assert Path("wan_i2v.toml").read_text() == (ROOT / "wan_i2v.toml").read_text()


@pytest.mark.parametrize("name", ORIGINALS)
def test_what_is_written_stands_alone_and_means_the_same(name, capsys):
    assert main(["init", "--from", name]) == 0
    text = Path(f"{name}.toml").read_text()
    assert "extends" not in tomllib.loads(text)
    assert load_config(f"{name}.toml") == load_config(ORIGINALS[name])
    assert [each for each in re.findall("# .*", ORIGINALS[name].read_text()) if each not in text] == []
    assert main(["init", "--list"]) == 0
    assert re.search(rf"^{name}  +\w", capsys.readouterr().out, re.MULTILINE)


def test_a_file_is_replaced_only_on_request(refused):
    Path("wan_i2v.toml").write_text("mine")
    assert "--overwrite" in refused(["init"])
    assert Path("wan_i2v.toml").read_text() == "mine"
    assert main(["init", "--overwrite"]) == 0
    assert load_config("wan_i2v.toml").recipe == "wan_i2v"


def test_mistakes_name_their_remedy_and_write_nothing(refused, tmp_path):
    mute = record(tmp_path / "mute", actions=False, lengths=[4])
    assert "did you mean wan_policy?" in refused(["init", "--from", "wan_polcy"])
    assert "--from wan_policy" in refused(["init", "wan_policy"])
    assert "does not exist" in refused(["init", "absent"])
    assert "is a folder" in refused(["init", "--out", mute])
    assert "has no actions" in refused(["init", mute, "--from", "wan_policy"])
    assert "reads no dataset" in refused(["init", mute, "--from", "pc_bfs"])
    assert "has no camera" in refused(["init", record(tmp_path / "blind", cameras=())])
    assert "train init --from wan_i2v" in refused(["--config", "wan_i2v.toml"])
    assert not list(tmp_path.glob("*.toml"))


@pytest.mark.parametrize(
    ("template", "recorded", "expected"),
    [
        ("wan_i2v", {}, (9, 5, (48, 80))),
        ("wan_i2v", {"fps": 12, "size": (64, 48)}, (9, 6, (64, 48))),
        ("wan_i2v", {"fps": 2}, (9, 2, (48, 80))),
        ("wan_i2v", {"lengths": [30, 40]}, (5, 5, (48, 80))),
        ("wan_i2v", {"lengths": [9]}, (5, 15, (48, 80))),
        ("wan_lvp", {"lengths": [60], "size": (32, 32)}, (29, 15, (32, 32))),
        ("wan_lvp", {"lengths": [5], "size": (320, 320)}, (5, 30, (624, 624))),
    ],
)
def test_clips_are_fitted_to_the_episodes(template, recorded, expected, tmp_path):
    path = record(tmp_path / "episodes", **recorded)
    assert main(["init", path, "--from", template]) == 0
    data = load_config(f"{template}.toml").data
    assert (data.frames, data.fps, data.size) == expected
    clips = Clips(open_dataset(path), data.frames, fps=data.fps, short="discard")
    assert len(clips.episodes) == len(open_dataset(path))
    assert len(set(np.diff(clips[0].steps))) == 1


@pytest.mark.parametrize("template", ["wan_i2v", "wan_policy"])
def test_a_filled_config_trains_from_any_folder(template, tmp_path, monkeypatch):
    record(tmp_path / (name := 'данные "1" \\ # x'), cameras=("top", "wrist"))
    assert main(["init", name, "--from", template, "--out", "project/mine.toml"]) == 0
    text = Path("project/mine.toml").read_text(encoding="utf-8")
    assert text.startswith("# Filled in from 2 episodes in the format lerobot.\n#   actions: action [3]\n")
    assert f"shipped {template}.toml." in text and "tabletop" not in text
    assert "Others: observation.images.wrist" in text
    monkeypatch.chdir(tmp_path / name)
    config = load_config(tmp_path / "project/mine.toml")
    assert (config.data.path, config.data.camera) == (tmp_path / name, "observation.images.top")
    assert config.run.dir.parent == tmp_path / "project/runs"
    assert config.flat().get("actions.relative", []) == []
    assert trains(tmp_path / "project/mine.toml")


def test_text_from_a_dataset_cannot_become_a_setting():
    template = templates.Template(["a\nrecipe = 'x'"])
    template.set("data.camera", text := "a'\"\n\x1b\x7f", "b\ntrain.steps = 1")
    assert tomllib.loads(template.text()) == {"data": {"camera": text}}


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the real samples")
@pytest.mark.parametrize("name", ["lerobot-v30-so101-sim", "rlbench", "rlds-bridge", "zarr2-pusht"])
def test_real_samples_train(name):
    assert main(["init", str(SAMPLES / name)]) == 0
    assert trains("wan_i2v.toml")
