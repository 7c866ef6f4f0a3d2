"""A run knows its episodes by what they hold: in evaluations, in resumes and in later stages."""

import hashlib
import json
import os
import random
import shutil
import time

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from takes import arrays, pictures, video, write_demos, write_videos

from kinoloom.data_io import DatasetError, open_dataset, split_episodes, write_video
from kinoloom.norm_stats import loads
from kinoloom.runtime.errors import UsageError
from kinoloom.train import TrainError, load_config, load_policy
from kinoloom.train.cli import main
from kinoloom.train.data import statistics
from kinoloom.train.data.clips import ClipData
from kinoloom.train.data.sources import Sources
from kinoloom.train.recipes.base import Evaluation
from kinoloom.train.recipes.wan.encoders import Encoders

SHORT = ("train.steps=2", "eval.videos=0", "sampling.steps=1", "model.num_layers=1", "codec.clips=4")
POLICY = """
recipe = "visuomotor"
cache.dir = "cache"
data = { size = [16, 16], held_out = 0.25 }
actions.chunk = 2
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))


@pytest.fixture
def opened(project):
    def data(path, *settings):
        return ClipData(load_config(project.config, [f"data.path={path}", *settings]), slice(0, None))

    return data


def listed(run):
    return json.loads((run / "held_out.json").read_text())


def sides(data):
    source = data.sources.named[""]
    return [[source.view[index].name for index in side] for side in (source.training, source.held_out)]


def test_an_evaluation_has_the_runs_own_episodes_and_figures_after_videos_are_added(project, tmp_path):
    folder = write_videos(tmp_path / "videos", range(10, 30))
    words = project.words(f"data.path={folder}", *SHORT)
    assert main(words) == 0
    figures, held_out, dataset = project.figures(), listed(project.run), open_dataset(folder)
    assert held_out and held_out == [
        {"source": "", "episode": each["episode"], "name": dataset[each["episode"]].name} for each in held_out
    ]
    write_videos(folder, {f"{50 - take}": take for take in range(10, 40)})
    assert main(["eval", *words]) == 0
    assert project.figures() == figures and listed(project.run) == held_out


@pytest.mark.parametrize("kind", ["demos", "videos"])
@pytest.mark.parametrize("seed", range(3))
def test_no_episode_that_was_trained_on_is_ever_scored(project, tmp_path, kind, seed):
    """Members grow, shrink, copy and shuffle at random, between evaluations and further stages."""
    draw, members = random.Random(seed), {"a": list(range(6))}

    def change():
        takes = members[draw.choice(sorted(members))]
        match draw.choice(["add", "drop", "copy", "reorder", "mix"]):
            case "add":
                takes.insert(draw.randrange(len(takes)), draw.randrange(30))
            case "drop" if takes[1:]:
                del takes[draw.randrange(len(takes))]
            case "copy":
                takes += draw.sample(members[draw.choice(sorted(members))], 1)
            case "reorder":
                draw.shuffle(takes)
            case "mix":
                members[draw.choice("abc")] = [*draw.sample(takes, min(len(takes), 3)), draw.randrange(30)]

    def sources(share):
        settings = ["data.path=none", "data.statistics=false", "data.skip_bad=0.9", f"data.held_out={share}"]
        for key, takes in members.items():
            if kind == "demos":
                path = write_demos(tmp_path / f"{key}.hdf5", takes)
            else:
                path = write_videos(tmp_path / key, {f"{n:03}": take for n, take in enumerate(takes)})
            settings.append(f"data.mix.{key}.path={path}")
        return Sources(load_config(project.config, settings))

    def takes_in(found, side):
        return {members[key][index] for key, each in found.named.items() for index in getattr(each, side)}

    share, scored = 0.4, 0
    stage = sources(share)
    assets, trained = stage.assets(), takes_in(stage, "training")
    for _ in range(12):
        for _ in range(draw.randrange(1, 4)):
            change()
        is_stage = draw.random() < 0.5
        asked = draw.choice([0.05, 0.4, 0.8]) if is_stage else share
        stage = sources(asked)
        try:
            stage.start_from(assets) if is_stage else stage.check_against(assets, resuming=False)
        except UsageError:
            continue
        if is_stage:
            assets, share, trained = stage.assets(), asked, trained | takes_in(stage, "training")
        assert not takes_in(stage, "held_out") & trained
        scored += bool(takes_in(stage, "held_out"))
    assert scored >= 4


def test_later_stages_keep_old_episodes_on_their_old_sides(opened, tmp_path):
    def stage(takes, earlier, share):
        data = opened(write_videos(tmp_path / "videos", takes), f"data.held_out={share}")
        if earlier:
            data.start_from(earlier)
        return data.assets(), *map(set, sides(data))

    first, trained, held_out = stage(range(4), None, 0.001)  # One is held out, as the dataset is small.
    second, *_ = stage(range(20, 30), first, 0.5)
    _, training, later = stage(range(40), second, 0.9)
    assert len(held_out) == 1 and held_out <= later and trained <= training and len(later) > 10


CHANGES = {
    "has another state": lambda it: it | {"obs/state": np.degrees(it["obs/state"])},
    "has other actions": lambda it: it | {"actions": -it["actions"]},
    "has other pictures": lambda it: it | {"obs/top": pictures(99)},
    "has 5 steps in place of 6": lambda it: {name: rows[:5] for name, rows in it.items()},
}


@pytest.mark.parametrize("said", CHANGES)
def test_a_resume_names_the_episode_and_what_changed(opened, tmp_path, said):
    path = write_demos(tmp_path / "demos.hdf5", range(12))
    assets = opened(path).assets()
    write_demos(path, [CHANGES[said](arrays(take)) if take == 7 else take for take in range(12)])
    with pytest.raises(UsageError, match=rf"episode 7 \(demo_7\) {said}; restore .* train\.from"):
        opened(path, "data.skip_bad=0.5").check_against(assets, resuming=True)


def test_a_resume_refuses_another_split_caption_or_added_episodes(opened, tmp_path):
    path = write_demos(tmp_path / "demos.hdf5", range(4), {"train": [0, 1, 2], "valid": [3]})
    assets = opened(path).assets()
    write_demos(path, range(4), {"train": [0, 1, 3], "valid": [2]})
    with pytest.raises(UsageError, match=r"\(demo_2\) has another split in the files"):
        opened(path).check_against(assets, resuming=True)

    assets = opened(folder := write_videos(tmp_path / "videos", range(1, 5))).assets()
    (folder / "002.txt").write_text("lift it")
    with pytest.raises(UsageError, match=r"\(002\.mp4\) has another instruction"):
        opened(folder).check_against(assets, resuming=True)
    with pytest.raises(UsageError, match=r"such as episode 0 \(000\.mp4\).* set train\.from"):
        opened(write_videos(folder, range(5))).check_against(assets, resuming=True)


@pytest.mark.parametrize("place", ["file", "new file", "manifest", "wording"])
def test_a_resume_sees_one_changed_instruction_among_hundreds(opened, tmp_path, place):
    folder = write_videos(tmp_path / "videos", {f"{number:03}": number % 3 for number in range(300)})

    def caption(text):
        if "file" not in place:
            own = ["go", text] if place == "wording" else text
            rows = ({"video": f"{n:03}.mp4", "caption": own if n == 101 else "go"} for n in range(300))
            (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
        elif place == "file" or text != "lift":
            (folder / "101.txt").write_text(text)

    caption("lift")
    assets = opened(folder).assets()
    caption("drop")
    with pytest.raises(UsageError, match=r"\(101\.mp4\) has another instruction; restore"):
        opened(folder).check_against(assets, resuming=True)


def test_a_resume_sees_one_changed_picture_between_those_that_are_sampled(opened, tmp_path):
    takes = [arrays(take) | {"obs/top": np.full((6, 200, 200, 3), take, np.uint8)} for take in range(3)]
    assets = opened(path := write_demos(tmp_path / "demos.hdf5", takes)).assets()
    takes[1]["obs/top"][1, 7, 7] += 1
    with pytest.raises(UsageError, match=r"\(demo_1\) has other pictures; restore"):
        opened(write_demos(path, takes)).check_against(assets, resuming=True)


def test_a_resume_sees_a_new_gap_in_the_timestamps(opened, dataset, tmp_path):
    assets = opened(path := shutil.copytree(dataset, tmp_path / "copy")).assets()
    table = pq.read_table(file := next(path.glob("data/*/*.parquet")))
    times = table["timestamp"].to_numpy().copy()
    times[3 : open_dataset(path).lengths[0]] += 2
    pq.write_table(table.set_column(table.column_names.index("timestamp"), "timestamp", [times]), file)
    with pytest.raises(UsageError, match="episode 0 has other timestamps; restore"):
        opened(path).check_against(assets, resuming=True)


FIRST_READINGS = {
    "accents": (
        {"000.txt": "cafe\u0301\u00a0noir".encode(), "001.txt": b"None"},
        ["cafe\u0301 noir", "None", ""],
    ),
    "Windows-1252": ({"m.csv": b"video,text\n000.mp4,caf\xe9\n002.mp4,N/A"}, ["caf\xe9", "N/A"]),
    "unread columns": (
        {"m.csv": b"video,dense_caption,from,to\n" + b"000.mp4,lift it,0,0.2\n" * 2},
        ["", ""],
    ),
    "unread files": (
        {"0.gif": b"", "0.3gp": b"", "0.png": b"", "0.txt": b"x", "001.json": b"{}"},
        ["", "", ""],
    ),
    "wordings": ({"m.jsonl": b'{"video": "000.mp4", "caption": ["lift", "raise"]}'}, ["lift", "raise"]),
    "long first row": ({"m.jsonl": b'{"video": "000.mp4", "text": "%s"}' % (b"x" * 70_000)}, ["", "", ""]),
}
"""The other files of a folder of three videos, and the instruction of each episode in release 0.2."""


@pytest.mark.parametrize("kind", FIRST_READINGS)
def test_a_run_of_the_first_release_resumes_on_the_episodes_that_it_read(opened, tmp_path, kind):
    folder, (files, tasks) = write_videos(tmp_path / "videos", range(3)), FIRST_READINGS[kind]
    for name, content in files.items():
        (folder / name).write_bytes(content)
    held = np.full(len(tasks), 6).tobytes() + "".join(f"10.0:{task}" for task in tasks).encode()
    stored = json.dumps({"digest": hashlib.blake2b(held, digest_size=16).hexdigest(), "held_out": 0.25})
    (data := opened(folder, "version=1")).check_against({"data.json": stored.encode()}, resuming=True)
    source = data.sources.named[""]
    assert [episode.task for episode in source.dataset] == tasks
    if kind == "accents":
        (later := opened(folder)).start_from({"data.json": stored.encode()})
        assert sides(later) == sides(data) and not later.sources.unrecognized


def test_a_run_takes_its_captions_from_the_column_that_it_names(project, tmp_path):
    folder = write_videos(tmp_path / "videos", range(2))
    (folder / "m.csv").write_text("video,dense_caption\n000.mp4,lift it\n001.mp4,drop it")
    assert main(project.words(f"data.path={folder}", "data.caption=dense_caption", *SHORT)) == 0


def test_an_evaluation_refuses_held_out_episodes_that_changed_in_place(opened, tmp_path):
    assets = opened(path := write_demos(tmp_path / "demos.hdf5", range(8))).assets()
    own = sides(opened(path))[1]
    write_demos(path, [CHANGES["has another state"](arrays(take)) for take in range(8)])
    with pytest.raises(UsageError, match="has another state"):
        opened(path).check_against(assets, resuming=False)
    (other := opened(shutil.copy(path, tmp_path / "degrees.hdf5"))).check_against(assets, resuming=False)
    assert sides(other)[1] == own


def test_a_resume_on_renamed_videos_draws_the_same_clips(opened, tmp_path):
    first = opened(write_videos(tmp_path / "videos", range(8)))
    assets, drawn = first.assets(), [clip.frames for clip in first.training.batch(range(12))]
    later = opened(write_videos(tmp_path / "moved", {f"{9 - take}": take for take in range(8)}))
    later.check_against(assets, resuming=True)
    assert np.array_equal([clip.frames for clip in later.training.batch(range(12))], drawn)


@pytest.mark.parametrize("damage", ["deleted", "cut"])
def test_a_resume_lives_with_a_lost_video_and_takes_it_back(opened, tmp_path, damage):
    first = opened(folder := write_videos(tmp_path / "videos", range(12)))
    assets, (training, held_out) = first.assets(), sides(first)
    content = (lost := folder / training[0]).read_bytes()
    lost.unlink() if damage == "deleted" else lost.write_bytes(content[:300])
    with pytest.raises(UsageError, match=rf"{training[0]}.*data\.skip_bad"):
        opened(folder).check_against(assets, resuming=True)
    (later := opened(folder, "data.skip_bad=0.3")).check_against(assets, resuming=True)
    assert sides(later) == [training[damage == "deleted" :], held_out]
    lost.write_bytes(content)
    (later := opened(folder)).check_against(assets, resuming=True)
    assert sides(later) == [training, held_out]


def test_a_repaired_episode_is_known_from_then_on_and_never_leaks(opened, tmp_path):
    folder = write_videos(tmp_path / "videos", range(12))
    for name in ("new.mp4", "twin.mp4"):
        (folder / name).write_bytes(b"no video")
    first = opened(folder, "data.skip_bad=0.4")
    assets, (training, held_out) = first.assets(), sides(first)
    (folder / "new.mp4").write_bytes(video(20))
    shutil.copy(folder / held_out[0], folder / "twin.mp4")
    (later := opened(folder)).check_against(assets, resuming=True)
    assert sides(later) == [training[:-1], held_out] and training[-2:] == ["new.mp4", "twin.mp4"]
    (folder / "new.mp4").write_bytes(video(21))
    with pytest.raises(UsageError, match=r"\(new\.mp4\) has other pictures"):
        opened(folder).check_against(assets, resuming=True)


def test_a_run_resumes_after_damage_that_it_met_is_repaired(project, opened, tmp_path):
    folder = write_videos(tmp_path / "videos", range(8))
    damaged, content = folder / "bad.mp4", bytearray(video(8))
    start = content.index(b"mdat") + 1200
    content[start : start + 600] = bytes(600)
    damaged.write_bytes(content)
    words = project.words(f"data.path={folder}", *SHORT, "data.held_out=0", "train.batch_size=9")
    assert main([*words, "--set=data.skip_bad=0.2"]) == 0 and sum(project.curve("skipped").values())
    damaged.write_bytes(video(8))
    assert main([*words, "--set=train.steps=3"]) == 0 and len(project.curve()) == 3


def test_a_resume_accepts_the_repair_of_damage_that_was_never_met_but_no_other_ending(opened, tmp_path):
    folder, content = write_videos(tmp_path / "videos", range(4)), bytearray(video(1))
    start = content.index(b"mdat") + 1200
    content[start : start + 100] = bytes(100)
    (folder / "001.mp4").write_bytes(content)
    assets = opened(folder).assets()
    opened(write_videos(folder, range(4))).check_against(assets, resuming=True)
    write_video(folder / "001.mp4", np.concatenate([pictures(1)[:5], 0 * pictures(1)[5:]]), 10)
    with pytest.raises(UsageError, match=r"\(001\.mp4\) has other pictures"):
        opened(folder).check_against(assets, resuming=True)


def test_the_limit_holds_on_the_held_out_side_and_the_figures_say_what_is_left(opened, tmp_path):
    folder = write_videos(tmp_path / "videos", range(40))
    rows = (f"{take:03}.mp4,take {take},{'val' if take < 10 else 'train'}\n" for take in range(40))
    (folder / "metadata.csv").write_text("video,caption,split\n" + "".join(rows))
    for take in range(9):
        (folder / f"{take:03}.mp4").unlink()
    with pytest.raises(TrainError, match=r"9 of the 10 held-out episodes .* data\.skip_bad = 0\.5"):
        opened(folder, "data.skip_bad=0.5")
    (data := opened(folder, "data.skip_bad=0.9")).describe_held_out(evaluation := Evaluation())
    assert data.held_out_count == 2 and evaluation.counts == {"held_out_episodes": 1}
    assert evaluation.figures["held_out_skipped"].value == len(evaluation.tables["held_out_skipped"]) == 9


def test_an_evaluation_is_refused_once_too_many_held_out_videos_are_gone(opened, tmp_path):
    first = opened(folder := write_videos(tmp_path / "videos", range(20)))
    assets, (_, held_out) = first.assets(), sides(first)
    for name in held_out[1:]:
        (folder / name).unlink()
    with pytest.raises(TrainError, match=f"{len(held_out) - 1} of the {len(held_out)} held-out episodes"):
        opened(folder, "data.skip_bad=0.01").check_against(assets, resuming=False)


def test_a_run_that_stored_only_a_digest_keeps_its_sides(opened, tmp_path):
    folder = write_videos(tmp_path / "videos", range(12))
    digest = hashlib.blake2b(open_dataset(folder).lengths.tobytes() + b"10.0:" * 12, digest_size=16)
    stored = {"data.json": json.dumps({"digest": digest.hexdigest(), "held_out": 0.25}).encode()}
    training, held_out = ([f"{index:03}.mp4" for index in side] for side in split_episodes(12, 0.25))
    assert sides(opened(folder)) != [training, held_out]
    assets = dict(stored)
    for _ in range(2):
        (data := opened(folder)).check_against(assets, resuming=True)
        assert sides(data) == [training, held_out] and assets != stored

    write_videos(folder, {f"{take:03}": take for take in range(12)} | {"0": 12, "005a": 13, "020": 14})
    with pytest.raises(UsageError, match="does not hold the episodes"):  # Any twelve have that digest.
        opened(folder).check_against(dict(stored), resuming=False)
    for name in ("0", "005a", "020"):
        os.utime(folder / f"{name}.mp4", (time.time() + 60,) * 2)
    (data := opened(folder)).check_against(dict(stored), resuming=False)
    assert sides(data)[1] == held_out
    (data := opened(folder)).start_from(stored)
    assert set(training) <= set(sides(data)[0]) and set(held_out) <= set(sides(data)[1])
    with pytest.raises(UsageError, match="does not hold the episodes"):
        opened(write_videos(folder, range(5))).check_against(stored, resuming=False)
    (data := opened(write_videos(folder, range(30, 33)), "eval.unseen=true")).check_against(
        stored, resuming=False
    )
    assert len(sides(data)[1]) == 3 and data.sources.unrecognized


def test_a_policy_leaves_failures_out_of_its_samples_and_statistics(opened, tmp_path):
    path = write_demos(tmp_path / "demos.hdf5", range(6))
    with h5py.File(path, "a") as file:
        for number in range(6):
            file[f"data/demo_{number}"].attrs["success"] = number < 4
    (config := tmp_path / "policy.toml").write_text(POLICY)

    def policy(*settings):
        recipe = load_config(config, [f"data.path={path}", "data.held_out=0", *settings]).build()
        recipe.open_data(slice(0, None))
        mean = loads(recipe.data.assets()["norm_stats.json"].decode())["actions"].mean
        return recipe.data.sources.named[""].training, mean

    for settings, count in (((), 4), (("data.keep_failed=true",), 6)):
        training, mean = policy(*settings)
        assert training == list(range(count))
        assert mean == pytest.approx(np.mean([arrays(take)["actions"] for take in training], (0, 1)))
    assert len(sides(opened(path, "data.held_out=0"))[0]) == 6
    with h5py.File(path, "a") as file:
        for number in range(4):
            file[f"data/demo_{number}"].attrs["success"] = False
    with pytest.raises(DatasetError, match=r"only failed episodes.*data\.keep_failed"):
        policy()


def test_statistics_go_by_content(tmp_path, monkeypatch):
    def of(name, takes):
        return statistics.statistics_file(open_dataset(write_demos(tmp_path / name, takes)), tmp_path, {})

    first = of("a.hdf5", [0, 1])
    assert of("a.hdf5", [0, 2]) != first
    monkeypatch.delattr(statistics, "compute_statistics")
    assert of("b.hdf5", [0, 1]) == first


def test_the_latent_cache_outlasts_a_change_of_permissions_a_move_and_a_copy(project, tmp_path, monkeypatch):
    folder = write_videos(tmp_path / "videos", range(4))
    words = project.words(*SHORT, "cache.latents=true", "sampling.clips=0")
    assert main([*words, f"--set=data.path={folder}"]) == 0
    monkeypatch.delattr(Encoders, "clips")
    for path in folder.iterdir():
        path.chmod(0o664)
    moved = folder.rename(tmp_path / "moved")
    for steps, path in enumerate((moved, shutil.copytree(moved, tmp_path / "copy")), 3):
        assert main([*words, f"--set=data.path={path}", f"--set=train.steps={steps}"]) == 0
    assert len(project.curve()) == 4


def test_an_export_brings_its_sides_to_more_data(project, tmp_path):
    project.config.write_text(f'run.dir = "run"\n{POLICY}')
    path, export, second = tmp_path / "demos.hdf5", tmp_path / "export", tmp_path / "second"
    words = project.words(f"data.path={path}", "train.steps=1", "eval.clips=1", "eval.videos=0")
    write_demos(path, range(5))
    assert main([*words, "--set=data.held_out=0.001"]) == 0
    assert main(["export", "--run-dir", str(project.run), "--out", str(export)]) == 0
    edited = (export / "config.toml").read_text().replace("[inputs]", '[inputs]\ninstruction = "go"')
    (export / "config.toml").write_text(edited)
    with pytest.raises(UsageError, match="if you changed it, delete its first line"):
        load_policy(export)
    (export / "config.toml").write_text(edited.partition("\n")[2])
    assert load_policy(export).metadata["action_dim"] == 2
    write_demos(path, range(11, -1, -1))
    stage = (f"train.from={export}", f"run.dir={second}", "data.held_out=0.9")
    assert main([*words, *(f"--set={each}" for each in stage)]) == 0
    (first,) = listed(project.run)
    assert {11 - each["episode"] for each in listed(second)} & set(range(5)) == {first["episode"]}


def test_an_evaluation_keeps_to_the_runs_episodes_when_the_files_name_another_split(opened, tmp_path):
    path = write_demos(tmp_path / "demos.hdf5", range(4), {"train": [0, 1, 2], "valid": [3]})
    assets = opened(path).assets()
    write_demos(path, range(4), {"train": [0, 1, 3], "valid": [2]})
    (data := opened(path)).check_against(assets, resuming=False)
    assert sides(data)[1] == ["demo_3"]
