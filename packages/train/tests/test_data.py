import hashlib
import json
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest

from kinoloom.data_io import DatasetError, LeRobotWriter, open_dataset, write_video
from kinoloom.norm_stats import loads
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.data.clips import ClipData
from kinoloom.train.data.sources import Sources
from kinoloom.train.data.statistics import statistics_file
from kinoloom.train.errors import TrainError

ROOT = Path(__file__).parents[3]
SHORT = ("train.steps=4", "eval.videos=0", "sampling.steps=1")


def write(path, episodes=8, cameras=("top",), fps=10):
    with LeRobotWriter(path, fps) as writer:
        for episode in range(episodes):
            frames = np.full((7, 16, 32, 3), 20 * episode, np.uint8)
            columns = {"action": np.full((7, 2), episode, np.float32)}
            writer.add_episode(f"task {episode}", columns, dict.fromkeys(cameras, frames))
    return path


def clip_data(project, *settings):
    return ClipData(load_config(project.config, settings), slice(0, None))


def test_a_run_on_a_url_equals_one_on_the_folder(project, dataset, tmp_path):
    memory, curves = fsspec.filesystem("memory"), []
    memory.put(str(dataset), f"/{tmp_path.name}", recursive=True)
    for place in (f"memory://{tmp_path.name}", dataset):
        shutil.rmtree(project.run, ignore_errors=True)
        assert main(project.words(*SHORT, "data.workers=0", f"data.path={place}")) == 0
        assert str(load_config(project.run / "config.toml").data.path) == str(place)
        curves.append(project.curve())
    memory.rm(f"/{tmp_path.name}", recursive=True)
    assert curves[0] == curves[1] and len(curves[0]) == 4


def test_statistics_follow_files_outside_the_dataset(tmp_path):
    def mean_with(value):
        shutil.rmtree(tmp_path / "outside", ignore_errors=True)
        with LeRobotWriter(tmp_path / "outside", 10) as writer:
            writer.add_episode("", {"action": np.full(5, value)}, {})
        if not (meta := tmp_path / "data" / "meta").exists():
            info = json.loads(
                (shutil.copytree(tmp_path / "outside" / "meta", meta) / "info.json").read_text()
            )
            (meta / "info.json").write_text(
                json.dumps(info | {"data_path": f"../outside/{info['data_path']}"})
            )
        dataset = open_dataset(meta.parent, allow_outside=True)
        return loads(statistics_file(dataset, tmp_path / "cache", {}).decode())["action"].mean.item()

    assert [mean_with(1.0), mean_with(2.0)] == [1, 2]


def test_a_mixture_trains_in_the_asked_shares_and_keeps_statistics_apart(project, dataset, tmp_path, refused):
    write(tmp_path / "root" / "pair", cameras=("left", "right"), fps=30)
    mix = [
        "data.path=none",
        f"data.root={tmp_path / 'root'}",
        f"data.mix.table.path={dataset}",
        "data.mix.table.weight=3",
        'data.mix.pair={camera = ["left", "right"], long = "Speedup", crop = "random"}',
        "data.mix.absent.weight=0",
    ]
    data = clip_data(project, *mix)
    drawn = [data.training.at(position) for position in range(40)]
    assert Counter(clip.source for clip in drawn) == {"table": 30, "pair": 10}
    assert {tuple(clip.steps) for clip in drawn if clip.source == "pair"} == {(0, 2, 3, 4, 6)}
    held_out = {data.held_out_sample(number)["task"] for number in range(data.held_out_count)}
    assert any(task.startswith("task") for task in held_out)
    assert not held_out & {clip.task for clip in drawn if clip.source == "pair"}

    assert main(project.words(*mix, *SHORT)) == 0
    stored = {path.name for path in project.run.glob("checkpoints/*/assets/norm_stats*")}
    assert stored == {"norm_stats.table.json", "norm_stats.pair.json"}
    moved = (tmp_path / "root" / "pair").rename(tmp_path / "moved")
    more = (*mix, *SHORT, "train.steps=5", f"data.mix.pair.path={moved}")
    assert "data.mix.table.weight was 3.0" in refused(project.words(*more, "data.mix.table.weight=1"))
    assert main(project.words(*more)) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.mix.a.weight=1"], "data.path does not go with data.mix"),
        (["data.path=none", "data.mix.a.wieght=1"], "did you mean data.mix.a.weight?"),
        (["data.path=none", "data.mix.a.weight=0"], "weight 0"),
        (["data.path=none", "data.mix.a.weight=-1"], "data.mix.a.weight = '-1'"),
        (["data.path=none", "data.mix.a.name=bridge"], "episodes download bridge"),
        (["data.name=brige"], "did you mean bridge?"),
        (["data.min_frames=99"], "17 to 17 frames"),
        (["data.crop_scale=[1, 0.5]"], "lower bound"),
        (['data.camera=["nose"]'], "no camera 'nose'"),
    ],
)
def test_mistakes_are_named(project, refused, settings, message):
    assert message in refused(project.words(*settings))


def test_a_catalogue_name_brings_its_rules_and_settings_override_them(project):
    data = clip_data(project, "data.name=dummy")
    assert len(data.training) == (count := len(data.sources.named[""].training))
    assert len(clip_data(project, "data.name=dummy", "data.long=every_start").training) == count * 13


@pytest.mark.parametrize(("name", "count"), [("mixture", 8), ("mixture_robot", 1)])
def test_the_shipped_mixtures_name_every_dataset_that_is_missing(name, count, tmp_path):
    config = load_config(ROOT / "configs" / f"{name}.toml", [f"data.root={tmp_path}"])
    with pytest.raises(ValueError, match="agibot_world does not exist") as raised:
        Sources(config)
    assert str(raised.value).count("episodes download") == count


def test_a_bad_episode_stops_the_run_or_is_replaced_and_counted(project, tmp_path, refused):
    path = tmp_path / "damaged"
    for number in range(8):
        write_video(path / f"{number}.mp4", np.full((7, 16, 16, 3), 20 * number, np.uint8), 10)
    settings = (f"data.path={path}", *SHORT)
    settings += ("data.held_out=0",)
    first, second = 1, 5
    videos = [path / f"{index}.mp4" for index in (first, second)]
    videos[0].write_bytes(videos[0].read_bytes()[:300])
    message = refused(project.words(*settings))
    assert f"episode {first}" in message and "data.skip_bad" in message

    assert main(project.words(*settings, "data.skip_bad=0.2")) == 0
    losses, replaced = project.curve(), sum(project.curve("skipped").values())
    assert replaced == project.figures()["skipped"].popitem()[1] > 0
    assert f"episode {first} ({first}.mp4) of" in (project.run / "report.html").read_text()
    shutil.rmtree(project.run)
    assert main(project.words(*settings, "data.skip_bad=0.2", "data.workers=1")) == 0
    assert project.curve() == losses

    shutil.rmtree(project.run)
    videos[1].write_bytes(b"no video")
    assert "2 of the 8 training episodes" in refused(project.words(*settings, "data.skip_bad=0.2"), status=1)


def test_nothing_is_left_out_in_silence(project, tmp_path, capsys):
    path, rows = tmp_path / "listed", ["video,split"]
    for number, (length, split) in enumerate([(7, "train"), (7, "train"), (2, "train"), (7, "test")]):
        write_video(path / f"{number}.mp4", np.zeros((length, 16, 16, 3), np.uint8), 10)
        rows.append(f"{number}.mp4,{split}")
    (path / "metadata.csv").write_text("\n".join([*rows, "lost.mp4,train"]))

    def data(skip_bad):
        settings = [f"data.path={path}", "data.min_frames=5", "data.held_out=0", f"data.skip_bad={skip_bad}"]
        return ClipData(load_config(project.config, settings), slice(0, None, 1))

    with pytest.raises(DatasetError, match=r"lost\.mp4.*is missing.*data\.skip_bad"):
        data(0)
    with pytest.raises(TrainError, match="1 of the 4 training episodes"):
        data(0.2)
    data(0.25)
    said = capsys.readouterr().err
    for part in ("unreadable videos: 1", "1 of 5 episodes are in neither", "1 of 5 episodes are too short"):
        assert part in said
    assert "skipped: 1, such as episode 4 (lost.mp4)" in said


def test_a_run_that_was_parted_by_share_stays_so(project, tmp_path):
    path = write(tmp_path / "parted")
    info = json.loads((path / "meta/info.json").read_text())
    (path / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": "0:7", "val": "7:8"}}))
    sources = Sources(load_config(project.config, [f"data.path={path}"]))
    assert sources.named[""].held_out == [7]
    dataset = sources.named[""].dataset
    held = b"".join(f"{each.fps}:{each.task}".encode() + each.actions.tobytes() for each in dataset)
    digest = hashlib.blake2b(dataset.lengths.tobytes() + held, digest_size=16).hexdigest()
    record = {"digest": digest, "held_out": 0.25}
    sources.check_against({"data.json": json.dumps(record).encode()}, resuming=True)
    assert len(sources.named[""].held_out) == 2


def test_one_run_mixes_every_real_sample_that_has_a_camera(project):
    samples = ROOT.parent / "shared" / "samples"
    if not samples.is_dir():
        pytest.skip("the real samples are not here")
    weights = {"lerobot-v20-gr1-sim": 1, "lerobot-v21-g1-real": 3, "lerobot-v30-so101-sim": 1}
    weights |= {"rlds-bridge": 2, "zarr2-pusht": 2, "rlbench": 1}
    mix = ["data.path=none", f"data.root={samples}", "data.fps=5", "train.batch_size=10", "eval.clips=10"]
    mix += [f"data.mix.{name}.weight={weight}" for name, weight in weights.items()]
    mix += ["data.mix.zarr2-pusht.source_fps=10", "data.mix.rlbench.source_fps=20"]
    mix += ['data.mix.zarr2-pusht.caption=""', "data.mix.rlbench.max_stretch=8"]  # It has only keyframes.
    drawn = clip_data(project, *mix).training.batch(range(20))
    assert Counter(clip.source for clip in drawn) == {name: 2 * weight for name, weight in weights.items()}
    assert main(project.words(*mix, *SHORT)) == 0
    assert len(project.curve()) == 4 and project.figures()["clips"] >= 9
