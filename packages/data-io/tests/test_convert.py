import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastdecode
from kinoloom.data_io import Dataset, DatasetError, Episode, convert_to_lerobot, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.converting import plan
from kinoloom.data_io.episode import VideoSpan
from kinoloom.runtime.files import locked


class Made(Dataset):
    """Each episode is a dict: `columns`, `tasks` by step, `fps`, and `video` as (path, first frame)."""

    format = "made"

    def __init__(self, path, episodes, **attributes):
        self.path, self.episodes = path / "source", episodes
        self.lengths = np.array([len(episode["tasks"]) for episode in episodes])
        self.columns = tuple(episodes[0].get("columns", ()))
        self.cameras = ("obs/top",) if "video" in episodes[0] else ()
        vars(self).update(attributes)

    def _episode(self, index):
        return MadeEpisode(self, index)


class MadeEpisode(Episode):
    parts = property(lambda self: self.dataset.episodes[self.index])
    task = property(lambda self: self.task_at(0))
    fps = property(lambda self: self.parts.get("fps"))
    keyframes = property(lambda self: self.parts.get("keyframes"))
    depth_cameras = property(lambda self: ["front"] * ("depth" in self.parts))

    def task_at(self, step):
        return self.parts["tasks"][step]

    def video(self, camera):
        return VideoSpan(*self.parts["video"])

    def _column(self, name):
        return self.parts["columns"][name]

    def _depth(self, camera, steps):
        return self.parts["depth"][steps]

    def _frames(self, camera, steps, size, crop):
        path, first = self.parts["video"]
        return fastdecode.VideoReader(path).frames(first + steps, size)


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def record(path, frames, codec="libx264", options=None, rate=30, start=0, rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options={"g": "12", **(options or {})})
        stream.height, stream.width = frames.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = start + number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def test_numbers_keep_their_bits_under_legal_names(tmp_path):
    rng = np.random.default_rng(0)

    def columns(length):
        return {
            "act/arm": rng.normal(size=(length, 3)),
            "act/grip": rng.random(length).astype(np.float16),
            "act.arm": rng.integers(2**62, 2**63, (length, 2), np.uint64),
            "obs/pose": rng.normal(size=(length, 4, 4)).astype(">f4"),
            "timestamp": 1.7e9 + np.arange(length) / 7,
            "frame_index": np.arange(length),
            "task": np.full(length, np.nan, np.float32),
            "done": np.arange(length) == length - 1,
            "nothing": np.zeros((length, 0)),
        }

    tasks = [["reach", "reach", "<b>lift</b>", "reach"], [], ["", ""], ["放下"] * 3]
    episodes = [{"tasks": some, "columns": columns(len(some))} for some in tasks]
    splits = {"train": np.array([0, 1, 2]), "val": np.array([3]), "odd": np.array([0, 3])}
    source = Made(
        tmp_path, episodes, action_columns=("act/arm", "act/grip"), state_columns=("obs/pose",), splits=splits
    )
    notes = "\n".join(convert_to_lerobot(source, tmp_path / "out", task="tidy", fps=10))
    assert "episode 1: there are no steps" in notes

    result = open_dataset(tmp_path / "out")
    renamed = {"act/arm": "source.act.arm", "act/grip": "act.grip", "obs/pose": "obs.pose"}
    renamed |= {"timestamp": "source.timestamp", "task": "source.task"}
    assert "source.frame_index" not in result.columns
    for old, new in zip([source[0], source[2], source[3]], result, strict=True):
        for name in source.columns[:-1]:
            wanted = old.column(name).astype(old.column(name).dtype.newbyteorder("="))
            np.testing.assert_array_equal(new.column(renamed.get(name, name)), wanted, strict=True)
        np.testing.assert_array_equal(new.column("action"), old.actions, strict=True)
        np.testing.assert_array_equal(new.column("observation.state"), old.state)
        assert [new.task_at(t) for t in range(len(new))] == [text or "tidy" for text in old.parts["tasks"]]

    assert json.loads((tmp_path / "out/meta/info.json").read_text())["splits"] == {
        "train": "0:2",
        "val": "2:3",
    }
    actions = [episode.actions for episode in result]
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text(), parse_constant=pytest.fail)
    np.testing.assert_allclose(stats["action"]["q10"], np.quantile(np.concatenate(actions), 0.1, axis=0))
    listing = pq.read_table(tmp_path / "out/meta/episodes")
    np.testing.assert_allclose(listing["stats/action/std"].to_pylist(), [each.std(0) for each in actions])


def test_keyframes_are_kept_and_depth_on_request(tmp_path):
    depth = np.random.default_rng(0).random((3, 70, 60), np.float32)
    episode = {"tasks": ["a"] * 3, "columns": {"action": np.eye(3)}, "keyframes": [2], "depth": depth}
    episode["fps"] = 10
    assert any("--depth" in note for note in convert_to_lerobot(Made(tmp_path, [episode]), tmp_path / "a"))
    convert_to_lerobot(Made(tmp_path, [episode]), tmp_path / "b", depth=True)
    [result] = open_dataset(tmp_path / "b")
    assert result.column("keyframe").tolist() == [False, False, True]
    np.testing.assert_array_equal(result.column("depth.front"), depth, strict=True)


X265 = "log-level=none:pools=none:scenecut=0:"
STEADY = {"x264-params": "scenecut=0"}


@pytest.mark.parametrize(
    ("name", "settings", "copied"),
    [
        ("b-frames.mp4", {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}}, "episodes 0-2"),
        ("ntsc.mkv", {"rate": Fraction(30000, 1001), "start": 90, "options": STEADY}, "episodes 0-2"),
        ("trimmed.mp4", {"start": -12, "options": STEADY}, "episodes 0-2"),
        ("open.mp4", {"options": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}}, None),
        ("hevc.mp4", {"codec": "libx265", "options": {"x265-params": X265 + "open-gop=0"}}, None),
        ("cra.mp4", {"codec": "libx265", "options": {"x265-params": X265}}, None),
        ("vp9.webm", {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}}, None),
        ("av1.mp4", {"codec": "libsvtav1"}, "episodes 0-1"),
        ("opencv.mp4", {"codec": "mpeg4"}, None),
        ("phone.mp4", {"rotation": 180}, None),
    ],
)
def test_clips_of_a_video_are_copied_where_they_can_stand_alone(tmp_path, numbered, name, settings, copied):
    path = record(tmp_path / name, numbered.draw(range(84), 64), **settings)
    spans = [(0, 12), (24, 24), (12, 1), (55, 10), (2, 30)]  # There is a keyframe every 12 frames.
    source = Made(tmp_path, [{"tasks": ["a"] * n, "video": (path, first), "fps": 30} for first, n in spans])
    notes = convert_to_lerobot(source, tmp_path / "out")
    assert [note.split(":")[0] for note in notes if "copied" in note] == ([copied] if copied else [])

    camera = "observation.images.top"
    for old, new in zip(source, open_dataset(tmp_path / "out"), strict=True):
        wanted = old.frames("obs/top", range(len(old)))
        span = new.video(camera)
        with av.open(str(span.path)) as container:  # Straight through, as a player would.
            shown = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
        assert len(shown) == sum(len(each) for each in new.dataset if each.video(camera).path == span.path)
        np.testing.assert_allclose([time for time, _ in shown], np.arange(len(shown)) / 30, atol=1e-6)
        played = np.stack([pixels for _, pixels in shown[span.first_frame :][: len(new)]])
        for frames in (played, new.frames(camera, range(len(new)))):
            assert numbered.read(frames) == numbered.read(wanted)
            assert not copied or old.index > int(copied[-1]) or np.array_equal(frames, wanted)


def test_videos_of_other_sizes_and_rates_are_fitted(tmp_path, numbered):
    usual = record(tmp_path / "a.mp4", numbered.draw(range(12)))
    wide = record(tmp_path / "b.mp4", numbered.draw(range(255, 243, -1), 16))
    kinds = [(wide, 30), (usual, 60), (usual, 30), (usual, 29.97)]
    episodes = [{"tasks": list("aaaaaabbbbbb"), "video": (path, 0), "fps": fps} for path, fps in kinds]
    convert_to_lerobot(Made(tmp_path, episodes), tmp_path / "out")
    result = open_dataset(tmp_path / "out")
    assert (result.fps, result.lengths.tolist()) == (30, [12, 6, 12, 12])
    [camera] = result.cameras
    assert numbered.read(result[1].frames(camera, range(6))) == [0, 2, 4, 6, 8, 10]
    assert [result[1].task_at(step) for step in range(6)] == list("aaabbb")
    [boxed] = result[0].frames(camera, [0])
    assert boxed.shape == (32, 64, 3) and boxed[:6].max() < 20 and boxed[10:22].min() > 235


def test_rows_are_never_dropped_or_reshaped_unasked(tmp_path):
    def source(**odd):
        usual = {"tasks": ["a"] * 4, "columns": {"action": np.eye(4), "states": np.eye(4)}, "fps": 10}
        return Made(tmp_path, [usual, usual | odd, usual])

    with pytest.raises(DatasetError, match=r"episode 1 .* 20 fps .* --fps 10"):
        convert_to_lerobot(source(fps=20), tmp_path / "out")
    ragged = source(columns={"action": np.eye(4), "states": np.zeros((4, 9))}, fps=20)
    with pytest.raises(DatasetError, match=r"episode 1 .* float64\[9\].* --without"):
        convert_to_lerobot(ragged, tmp_path / "out", fps=10)
    assert list(tmp_path.iterdir()) == []
    convert_to_lerobot(ragged, tmp_path / "out", fps=10, without=["states"])
    assert open_dataset(tmp_path / "out").lengths.tolist() == [4, 4, 4]


KILLED = """
import os, signal, sys
from kinoloom.data_io.cli import main
from kinoloom.data_io.converting import job, parts, plan
from kinoloom.data_io.writers.lerobot import summary

plan._SHARD_FRAMES = (1, 1)
moments = {"part": (parts, "_row", 3), "join": (summary, "overall", 1), "end": (job, "_discard", 1)}
module, name, calls = moments[sys.argv.pop()]
original, seen = getattr(module, name), []

def fatal(*arguments):
    seen.append(1)
    return os.kill(os.getpid(), signal.SIGKILL) if len(seen) == calls else original(*arguments)

setattr(module, name, fatal)
main()
"""


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(plan, "_SHARD_FRAMES", (1, 1))


@pytest.mark.parametrize(
    ("moment", "told"), [("part", "2 episodes were taken"), ("join", "3 episodes were"), ("end", "already")]
)
def test_a_killed_run_resumes_to_the_same_bytes(v2, tmp_path, small_shards, capsys, moment, told):
    before, words = contents(v2), ["convert", str(v2), str(tmp_path / "new/out"), "--workers=1", "--reencode"]
    assert (
        subprocess.run([sys.executable, "-c", KILLED, *words, moment], capture_output=True).returncode == -9
    )
    assert moment == "end" or not list(tmp_path.glob("new/**/info.json"))
    assert main(words) == 0 and told in capsys.readouterr().err
    convert_to_lerobot(open_dataset(v2), tmp_path / "whole", reencode=True)
    assert contents(tmp_path / "new/out") == contents(tmp_path / "whole")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"] and contents(v2) == before


def test_workers_do_not_change_the_result(v3, tmp_path, small_shards):
    convert_to_lerobot(open_dataset(v3), tmp_path / "one")
    assert main(["convert", str(v3), str(tmp_path / "two"), "--to", "lerobot", "--workers", "2"]) == 0
    with ThreadPoolExecutor(1) as pool:
        convert_to_lerobot(open_dataset(v3), tmp_path / "pool", executor=pool)
    assert contents(tmp_path / "one") == contents(tmp_path / "two") == contents(tmp_path / "pool")


def test_a_bad_episode_stops_the_run_and_a_changed_one_is_redone(
    v2, tmp_path, numbered, small_shards, capsys
):
    next(v2.glob("videos/*/*/*2.mp4")).unlink()
    words = ["convert", str(v2), str(tmp_path / "out"), "--workers=1"]
    assert main(words) == 2 and not (tmp_path / "out").exists()
    said = capsys.readouterr().err
    assert all(part in said for part in ("episode 2", "is missing", "--skip-bad", ".out.converting"))

    numbered.encode(next(v2.glob("videos/*/*/*0.mp4")), range(200, 212), 10)
    table = pq.read_table(path := next(v2.glob("data/*/*1.parquet")))
    pq.write_table(table.set_column(0, "action", pa.array([[7, 7]] * 3, pa.list_(pa.float32()))), path)
    assert main([*words, "--skip-bad"]) == 0 and "episode 2 was left out" in capsys.readouterr().err
    first, second = open_dataset(tmp_path / "out")
    assert numbered.read(first.frames(first.cameras[0], [0])) == [200] and (second.actions == 7).all()


def test_nothing_is_written_into_the_source_or_over_other_work(v3, tmp_path, capsys):
    (tmp_path / "link").symlink_to(v3)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out, said in (
        ("v3", "within"),
        ("v3/a/b", "within"),
        ("link/a", "within"),
        ("full", "already exists"),
    ):
        assert main(["convert", str(v3), str(tmp_path / out)]) == 2 and said in capsys.readouterr().err
    assert contents(tmp_path) == before

    with locked(tmp_path / ".busy.converting/lock"):
        command = [sys.executable, "-m", "kinoloom.data_io", "convert", v3, tmp_path / "busy"]
        assert "another run" in subprocess.run(command, capture_output=True, text=True).stderr
