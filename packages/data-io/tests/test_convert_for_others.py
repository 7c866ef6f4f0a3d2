"""A conversion holds its source's episodes and nothing else, as LeRobot's and GR00T's tools need it."""

import json
from fractions import Fraction
from itertools import pairwise

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.data_io import DatasetError, LeRobotWriter, convert_to_lerobot, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.converting import job, plan
from kinoloom.norm_stats import load

CAMERA = "observation.images.video"
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def record(path, frames, codec="libx264", rate=10, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = frames.shape[1:3]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def played(root):
    """Every frame in the files, as a player shows them, with the codec and the pixel format of each file."""
    frames, kinds = [], []
    for path in sorted(root.rglob("*.mp4")):
        with av.open(str(path)) as container:
            context = container.streams.video[0].codec_context
            frames += [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            kinds.append((context.codec.canonical_name, context.pix_fmt))
    return np.stack(frames), kinds


def info_of(root):
    return json.loads((root / "meta/info.json").read_text())


@pytest.mark.parametrize("span", [(50, 130), (0, 42), (60, 90)])
def test_no_frame_outside_an_episode_leaves_the_source(tmp_path, numbered, span):
    options = {"g": "60", "x264-params": "scenecut=0:b-adapt=0"}
    record(tmp_path / "in/a.mp4", numbered.draw(range(150)), **options)
    rows = f"video_path,caption,start,end\na.mp4,wipe,{span[0] / 10},{span[1] / 10}\n"
    (tmp_path / "in/manifest.csv").write_text(rows)
    convert_to_lerobot(open_dataset(tmp_path / "in"), tmp_path / "out")
    assert numbered.read(played(tmp_path / "out")[0]) == list(range(*span))


@pytest.mark.parametrize("reencode", [False, True])
def test_a_video_with_damage_in_its_middle_is_left_out_whole(tmp_path, numbered, monkeypatch, reencode):
    monkeypatch.setattr("kinoloom.data_io.converting.video._DECODED_BYTES", 1)
    for number in range(3):
        path = record(tmp_path / f"in/{number}.mp4", numbered.draw(80 * number + np.arange(80)), g="2")
    with av.open(str(path := path.with_stem("1"))) as container:
        packet = list(container.demux(video=0))[40]  # None of the frames that the statistics count needs it.
    data = path.read_bytes()
    path.write_bytes(data[: packet.pos] + bytes(packet.size) + data[packet.pos + packet.size :])
    source = open_dataset(tmp_path / "in")
    with pytest.raises(DatasetError, match=r"episode 1 .*--skip-bad"):
        convert_to_lerobot(source, tmp_path / "out", reencode=reencode)
    notes = convert_to_lerobot(source, tmp_path / "out", skip_bad=True, reencode=reencode)
    assert any(note.startswith("episode 1 (1.mp4) was left out") for note in notes)
    assert numbered.read(played(tmp_path / "out")[0]) == [*range(80), *range(160, 240)]


def test_skip_bad_decodes_what_an_earlier_run_only_copied(tmp_path, numbered, monkeypatch):
    for number in range(2):
        path = record(tmp_path / f"in/{number}.mp4", numbered.draw(80 * number + np.arange(80)), g="2")
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[41]
    data = path.read_bytes()
    path.write_bytes(data[: packet.pos] + b"\xff" * packet.size + data[packet.pos + packet.size :])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(job, "join", None)
        convert_to_lerobot(open_dataset(tmp_path / "in"), tmp_path / "out")
    convert_to_lerobot(open_dataset(tmp_path / "in"), tmp_path / "out", skip_bad=True)
    assert numbered.read(played(tmp_path / "out")[0]) == list(range(80))


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "mpeg4"), ("a.mkv", "libx264"), ("a.mp4", "libx264")])
def test_colours_that_only_the_container_states_are_kept(tmp_path, name, codec):
    red = np.array([200, 60, 30])
    luma = red @ [0.2126, 0.7152, 0.0722]  # BT.709 at full range, in a stream that says neither.
    planes = [luma, 128 + (red[2] - luma) / 1.8556, 128 + (red[0] - luma) / 1.5748]
    frame = np.repeat(np.rint(planes).astype(np.uint8), [48 * 64, 24 * 32, 24 * 32]).reshape(72, 64)
    with av.open(str(tmp_path / "plain.mp4"), "w") as container:
        stream = container.add_stream(codec, rate=10, options={"qmax": "2"})
        stream.height, stream.width = 48, 64
        for each in (*(av.VideoFrame.from_ndarray(frame, format="yuv420p") for _ in range(6)), None):
            container.mux(stream.encode(each))
    (tmp_path / "in").mkdir()
    with av.open(str(tmp_path / "plain.mp4")) as plain, av.open(str(tmp_path / "in" / name), "w") as tagged:
        stream = tagged.add_stream_from_template(plain.streams.video[0])
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc, context.color_range = 1, 1, 1, 2
        for packet in plain.demux(video=0):
            if packet.size:
                packet.stream = stream
                tagged.mux(packet)
    convert_to_lerobot(open_dataset(tmp_path / "in"), tmp_path / "out")
    assert np.abs(played(tmp_path / "out")[0] - red).max() <= 3
    assert np.abs(open_dataset(tmp_path / "out")[0].frames(CAMERA, [3]) - red).max() <= 3


@pytest.mark.parametrize(
    ("codecs", "wanted"),
    [
        (["mpeg4"] * 3, ("h264", "yuv444p")),
        (["libvpx-vp9"] * 3, ("h264", "yuv444p")),
        (["libx264", "mpeg4", "libx264"], ("h264", "yuv420p")),
        (["libsvtav1", "libx264", "libsvtav1"], ("av1", "yuv420p")),
        (["libx265"] * 3, ("hevc", "yuv420p")),
    ],
)
def test_a_camera_has_one_codec_that_lerobot_can_write(tmp_path, numbered, codecs, wanted):
    for number, codec in enumerate(codecs):
        options = {"x265-params": "log-level=none:pools=none"} if codec == "libx265" else {}
        record(tmp_path / f"in/{number}.mp4", numbered.draw(9 * number + np.arange(9), 64), codec, **options)
    convert_to_lerobot(open_dataset(tmp_path / "in"), tmp_path / "out")
    frames, kinds = played(tmp_path / "out")
    details = info_of(tmp_path / "out")["features"][CAMERA]["info"]
    assert set(kinds) == {wanted} == {(details["video.codec"], details["video.pix_fmt"])}
    assert numbered.read(frames) == list(range(27))
    # LeRobot's `resume` writes over the file after the last episode's, and its merge needs one delay.
    files = pq.read_table(tmp_path / "out/meta/episodes")[f"videos/{CAMERA}/file_index"].to_pylist()
    assert all(first <= second for first, second in pairwise(files))
    delays = set()
    for path in (tmp_path / "out").rglob("*.mp4"):
        with av.open(str(path)) as container:
            packet = next(container.demux(video=0))
            delays.add((packet.pts - packet.dts) * packet.time_base)
    assert len(delays) == 1


def cut(path):
    path.write_bytes(path.read_bytes()[:-200])


def zero(path):
    path.write_bytes((data := path.read_bytes())[:-300] + bytes(100) + data[-200:])


def edit(path):
    path.write_text(path.read_text().replace('"task 1"', '"task 7"').replace(": [0, 0, [", ": [0, 1, ["))


@pytest.mark.parametrize(
    ("name", "damage"),
    [(name, damage) for name in ("0-0.mp4", "numbers.npz") for damage in (cut, zero, lambda p: p.unlink())]
    + [("part.json", cut), ("part.json", edit)],
)
def test_a_finished_part_that_was_damaged_is_done_again(v3, tmp_path, monkeypatch, name, damage):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    monkeypatch.setattr(plan, "_SHARD_FRAMES", (1, 1))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(job, "join", None)
        convert_to_lerobot(open_dataset(v3), tmp_path / "out")
    damage(sorted(tmp_path.glob(".out.converting/parts/*"))[1] / name)
    notes = convert_to_lerobot(open_dataset(v3), tmp_path / "out")
    convert_to_lerobot(open_dataset(v3), tmp_path / "whole")
    assert "2 episodes were taken over from an earlier run" in notes
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_gr00ts_annotations_and_modality_stay_true(v2, tmp_path):
    texts = ["valid", "task 2", "task 1", "task 0", "blurred", "lift the cup"]
    rows = "".join(json.dumps({"task_index": n, "task": text}) + "\n" for n, text in enumerate(texts))
    (v2 / "meta/tasks.jsonl").write_text(rows)
    for episode, path in enumerate(sorted(v2.glob("data/*/*"))):
        table = pq.read_table(path).drop_columns("task_index")
        steps = np.arange(len(table))
        table = table.append_column("task_index", pa.array(0 * steps + 3 - episode))
        pq.write_table(
            table.append_column("annotation.quality", pa.array(4 * (steps > 1) + episode % 2)), path
        )
    info = info_of(v2)
    info["features"]["annotation.quality"] = {"dtype": "int64", "shape": [1]}
    (v2 / "meta/info.json").write_text(json.dumps(info))
    modality = {
        "action": {"arm": {"start": 0, "end": 2}},
        "video": {"ego": {"original_key": "top"}, "absent": {}},
        "annotation": {"quality": {}, "task": {"original_key": "task_index"}},
    }
    (v2 / "meta/modality.json").write_text(json.dumps(modality))
    (v2 / "meta/relative_stats.json").write_text("{}")

    notes = "\n".join(convert_to_lerobot(open_dataset(v2), out := tmp_path / "out"))
    tasks = {row["task_index"]: row["task"] for row in pq.read_table(out / "meta/tasks.parquet").to_pylist()}
    assert list(tasks) == list(range(len(tasks)))  # LeRobot looks a task up by its position.
    for old, new in zip(open_dataset(v2), open_dataset(out), strict=True):
        said = [texts[number] for number in old.column("annotation.quality")]
        assert [tasks[number] for number in new.column("annotation.quality")] == said
        assert tasks[new.column("task_index")[0]] == new.task == f"task {new.index}"
    modality["video"] = {"ego": {"original_key": "observation.images.top"}}
    assert json.loads((out / "meta/modality.json").read_text()) == modality
    assert "video.absent" in notes and "meta/relative_stats.json was left out" in notes


def demos(path, actions, **masks):
    with h5py.File(path, "w") as file:
        for number, values in enumerate(actions):
            file[f"data/demo_{number}/actions"] = values
            file[f"data/demo_{number}"].attrs["success"] = number != 3
        for name, members in masks.items():
            file[f"mask/{name}"] = [f"demo_{number}".encode() for number in members]
    return open_dataset(path)


def test_splits_and_failures_follow_their_episodes(tmp_path):
    masks = {"train": [0, 1, 3, 5], "valid": [2, 4], "20_percent": [5]}
    actions = [np.full((4, 3 if number == 1 else 2), float(number)) for number in range(6)]
    convert_to_lerobot(demos(tmp_path / "a.hdf5", actions, **masks), tmp_path / "out", fps=20, skip_bad=True)
    convert_to_lerobot(open_dataset(tmp_path / "out"), tmp_path / "again")
    for result in map(open_dataset, (tmp_path / "out", tmp_path / "again")):
        numbers = np.array([episode.actions[0, 0] for episode in result])
        found = {name: numbers[members].tolist() for name, members in result.splits.items()}
        assert found == masks | {"train": [0, 3, 5]} and numbers[result.failed].tolist() == [3]
    assert info_of(tmp_path / "out")["splits"] == {"20_percent": "4:5"}


def test_a_rate_is_asked_for_and_never_assumed(tmp_path):
    source = demos(tmp_path / "a.hdf5", [np.eye(4)] * 2)
    with pytest.raises(DatasetError, match="give --fps"):
        convert_to_lerobot(source, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["a.hdf5"]


@pytest.mark.parametrize(("asked", "written"), [(None, 30), (29.97, 29.97)])
def test_ntsc_becomes_the_whole_rate_that_lerobot_records_at(tmp_path, numbered, asked, written):
    record(tmp_path / "in/a.mp4", numbered.draw(range(40)), rate=Fraction(30000, 1001))
    convert_to_lerobot(open_dataset(tmp_path / "in"), tmp_path / "out", fps=asked)
    assert info_of(tmp_path / "out")["fps"] == written
    assert numbered.read(played(tmp_path / "out")[0]) == list(range(40))


def test_floats_of_two_widths_share_the_wider(tmp_path):
    actions = [np.full((4, 2), 0.1, dtype) for dtype in ("f4", "f4", "f8")]
    convert_to_lerobot(demos(tmp_path / "a.hdf5", actions), tmp_path / "out", fps=20)
    for episode, wanted in zip(open_dataset(tmp_path / "out"), actions, strict=True):
        np.testing.assert_array_equal(episode.actions, wanted.astype("f8"), strict=True)


def test_each_episode_has_lerobots_statistics_for_every_feature(tmp_path):
    rng, episodes = np.random.default_rng(0), []
    with LeRobotWriter(tmp_path / "out", 10, quality="lossless") as writer:
        for length in (1, 2, 31):
            columns = {"action": rng.normal(size=(length, 3)), "pose": rng.integers(9, size=(length, 2, 4))}
            columns["action"][5:6, 1] = np.nan
            frames = rng.integers(256, size=(length, 8, 8, 3), dtype=np.uint8)
            writer.add_episode("", columns, {"top": frames})
            episodes.append(columns | {"top": frames / 255})
    listing = pq.read_table(tmp_path / "out/meta/episodes").to_pylist()
    keys = ("min", "max", "mean", "std", "count", *QUANTILES)
    wanted = {f"stats/{name}/{key}" for name in info_of(tmp_path / "out")["features"] for key in keys}
    assert {name for name in listing[0] if name.startswith("stats/")} == wanted
    for row, episode in zip(listing, episodes, strict=True):
        for name, values in episode.items():
            rows = values.reshape(-1, values.shape[-1])
            rows = rows[np.isfinite(rows).all(axis=1)]
            np.testing.assert_allclose(np.ravel(row[f"stats/{name}/std"]), rows.std(axis=0), atol=1e-12)
            for key, level in QUANTILES.items():
                np.testing.assert_allclose(np.ravel(row[f"stats/{name}/{key}"]), np.quantile(rows, level, 0))
    assert np.shape(json.loads((tmp_path / "out/meta/stats.json").read_text())["pose"]["q50"]) == (4,)


def test_a_lerobot_sources_features_keep_their_very_words(tmp_path, numbered):
    with LeRobotWriter(root := tmp_path / "in", 10) as writer:
        for episode in range(3):
            columns = {"action": np.eye(6, 2, episode), "image_delay": np.ones(6)}
            writer.add_episode(
                f"task {episode}", columns, {CAMERA: numbered.draw(6 * episode + np.arange(6))}
            )
    info = info_of(root)
    info["features"]["action"] |= {"names": {"motors": ["lift", "turn"]}, "fps": 10}
    info["features"][CAMERA] |= {"shape": [3, 32, 64], "names": ["channel", "height", "width"]}
    (root / "meta/info.json").write_text(json.dumps(info))
    edits = '[[source]]\npath = "in"\ndrop = [0]\nepisodes.2 = { start = 2 }\n'
    (tmp_path / "edits.toml").write_text(edits)
    notes = convert_to_lerobot(open_dataset(tmp_path / "edits.toml"), tmp_path / "out")
    features = info_of(tmp_path / "out")["features"]
    assert features.pop("img_delay") == info["features"].pop("image_delay")
    assert features == info["features"] and any("differ: image_delay, img_delay" in note for note in notes)
    assert numbered.read(played(tmp_path / "out")[0]) == [*range(6, 12), *range(14, 18)]


def test_a_column_of_several_axes_is_flat_for_lerobot_and_whole_for_us(tmp_path):
    points = np.arange(2 * 5 * 9 * 2.0).reshape(2, 5, 9, 2)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for number, values in enumerate(points):
            file[f"data/demo_{number}/actions"], file[f"data/demo_{number}/obs/points"] = values[:, 0], values
    convert_to_lerobot(open_dataset(tmp_path / "a.hdf5"), tmp_path / "out", fps=10)
    convert_to_lerobot(open_dataset(tmp_path / "out"), tmp_path / "again")
    assert info_of(tmp_path / "again") == info_of(tmp_path / "out")
    assert info_of(tmp_path / "out")["features"]["obs.points"]["shape"] == [18]
    result = open_dataset(tmp_path / "again")
    np.testing.assert_array_equal([each.column("obs.points") for each in result], points, strict=True)
    np.testing.assert_array_equal(next(result.read_columns([1], ["obs.points"]))[1]["obs.points"], points[1])
    assert main(["stats", str(result.path), "--layout=lerobot", "--out", str(tmp_path / "s.json")]) == 0
    assert load(tmp_path / "s.json")["obs.points"].max.tolist() == points[1, 4].ravel().tolist()
