"""ROS 2 bags that `rosbags` and `mcap` wrote, against the messages that went into them."""

import builtins
import json
import pickle
import sqlite3
import struct
import threading
from contextlib import closing
from urllib.request import urlopen

import av
import bags
import numpy as np
import pytest
from bags import CAMERA, JOINTS, array, compressed, joints, new, picture, pose_of, raw, take, write

from kinoloom.data_io import DatasetError, Windows, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.viewing.server import Server

WRITERS = {
    "rosbags-mcap": {"storage": "mcap"},
    "rosbags-sqlite3": {"storage": "sqlite3"},
    "rosbags-messages": {"storage": "sqlite3", "mode": "MESSAGE"},
    "mcap-zstd": {"storage": "zstd", "chunk_size": 30_000},
    "mcap-lz4": {"storage": "lz4", "chunk_size": 30_000, "big_endian": True},
    "mcap-plain": {"storage": "none", "enable_crcs": False},
    "mcap-unchunked": {"storage": "none", "use_chunking": False},
}


def numbers_of(episode):
    return episode.frames(episode.cameras[0], range(len(episode)))[:, 0, 0, 0].tolist()


def untidy(seed):
    """Every number is its message's time of arrival, plus the place of its joint."""
    random, messages = np.random.default_rng(seed), []

    def arrivals(first, rate):
        times = np.arange(first, 3, 1 / rate)
        return (times + random.uniform(0, 0.3 / rate, len(times))).round(6)

    for time in arrivals(0, 50):  # The gripper has its own publisher, on the same topic.
        names = random.permutation(JOINTS[:2]).tolist() if time > 0.1 else JOINTS[:2]
        messages.append(
            (time, "/joint_states", joints({n: time + JOINTS.index(n) for n in names}, [np.nan] * 2))
        )
    messages += [(time, "/joint_states", joints({"grip": time + 2})) for time in arrivals(0.2, 20)]
    for time in random.uniform(0.6, 2.5, 8).round(6):
        order = random.permutation(JOINTS).tolist()
        messages.append(
            (time, "/arm/joint_trajectory", bags.trajectory({n: time + JOINTS.index(n) for n in order}))
        )
    for number, time in enumerate(arrivals(0.4, 15)):
        pixels = random.integers(256, size=(32, 48, 3), dtype=np.uint8)
        pixels[0, 0] = number
        if number not in (20, 21):
            messages.append((time, CAMERA, raw(pixels)))
    return sorted(messages, key=lambda each: each[0])


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_step_holds_the_last_of_what_had_arrived(tmp_path, writer, is_cut):
    messages = untidy(len(writer))
    path = write(
        tmp_path / ("take.mcap" if writer.startswith("mcap") else "take"), messages, **WRITERS[writer]
    )
    if is_cut:
        file = next(path.glob("take*"), path) if path.is_dir() else path
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 4 // 5])
    before = sorted(tmp_path.rglob("*"))
    dataset = pickle.loads(pickle.dumps(open_dataset(path)))
    [episode] = dataset
    times = episode.timestamps_s + messages[0][0]

    def last(topic, time, joint=None):
        sent = [it for at, name, it in messages if name == topic and at <= time + 1e-8]
        return next(it for it in reversed(sent) if joint is None or joint in it.name)

    def state_at(time):
        return [(it := last("/joint_states", time, n)).position[it.name.index(n)] for n in JOINTS]

    assert dataset.fps == 15 and dataset.columns == ("/arm/joint_trajectory", "/joint_states")
    assert dataset.labels == dict.fromkeys(dataset.columns, JOINTS)
    assert episode.state.tolist() == list(map(state_at, times))
    assert episode.actions.tolist() == [
        sorted(last("/arm/joint_trajectory", t).points[0].positions) for t in times
    ]
    shown = episode.frames(CAMERA, range(len(episode)))
    assert (shown.reshape(len(times), -1) == [last(CAMERA, time).data for time in times]).all()
    # It begins with the first command, and lost pictures do not shorten it.
    assert 0 <= times[0] - episode.actions[0, 0] < 0.1 and abs(np.diff(times) * 15 - 1).max() < 0.35
    assert (1.8 < times[-1] < 2.7) if is_cut else times[-1] > 2.85
    assert any("cut off" in note for note in dataset.notes) == is_cut
    assert sorted(tmp_path.rglob("*")) == before


def test_a_gap_has_no_steps_and_no_window_crosses_it(tmp_path):
    messages = [it for it in take(40) if not (it[1] == "/joint_states" and 1.45 < it[0] < 2.45)]
    dataset = open_dataset(path := write(tmp_path / "take", messages))
    assert numbers_of(dataset[0]) == [*range(15), *range(25, 40)] == (dataset[0].state[:, 0] - 1).tolist()
    assert "take: /joint_states is silent from 1.40 to 2.50 s" in dataset.notes[0]
    for window in Windows(dataset, frames=(), actions=range(4)):
        assert np.ptp(window.actions[:, 0]) <= 3
    held = open_dataset(path, stated={"hold": 2})[0]
    assert numbers_of(held) == list(range(40)) and (held.state[14:25, 0] == 15).all()
    assert numbers_of(open_dataset(path, stated={"hold": 2, "fps": 4})[0]) == [
        int(2.5 * n) for n in range(16)
    ]


def test_a_late_picture_is_neither_lost_nor_shown_twice(tmp_path):
    late = {5: 0.07, 11: -0.06, 12: 0.01, 20: 0.06, 21: 0.03}
    messages = [(n / 10 + late.get(n, 0), CAMERA, raw(picture(n))) for n in range(30) if n != 15]
    path = write(tmp_path / "take", messages)
    assert numbers_of(open_dataset(path)[0]) == [*range(15), 14, *range(16, 30)]
    assert main(["check", str(path)]) == 0


def test_a_split_bag_is_one_episode_and_a_jump_of_the_clock_costs_nothing(tmp_path):
    messages = take(20)
    path = write(tmp_path / "bags/take", messages[:30], custom={"task": "wave"})
    write(
        path / "take_1.mcap", [(time + 1e8 * (time > 1.45), *rest) for time, *rest in messages[30:]], "zstd"
    )
    metadata = path / "metadata.yaml"
    metadata.write_text(metadata.read_text().replace("  - take.mcap\n", "  - take.mcap\n  - take_1.mcap\n"))
    [episode] = open_dataset(path.parent)
    assert (episode.name, episode.task, numbers_of(episode)) == ("take", "wave", list(range(20)))
    (path / "take_1.mcap").unlink()
    with pytest.raises(DatasetError, match=r"lacks take_1\.mcap"):
        open_dataset(path)


def test_odd_bags_spoil_no_other_and_all_that_is_left_out_is_named(tmp_path, capsys):
    extra = [(0.0, "/status", new("std_msgs/String", "ok")), (0.0, "/tf", new("tf2_msgs/TFMessage", []))]
    for number in (1, 2, 10):
        write(tmp_path / f"take{number}", take(6, number) + extra, "sqlite3")
    turned = [
        (t, n, joints(dict(reversed(pose_of(t * 10).items())) | {"wheel": 0.0})) for t, n, _ in take(6)[::3]
    ]
    write(tmp_path / "take0.mcap", turned + [it for it in take(6) if it[1] != "/joint_states"], "lz4")
    write(tmp_path / "take3", [it for it in take(6) if it[1] != "/arm/command"] + [(0, "/extra", array(1))])
    write(
        tmp_path / "take4",
        [(t, n, joints({"elbow": 1.0}) if n == "/joint_states" else m) for t, n, m in take(6)],
    )
    (tmp_path / "take5.mcap").write_bytes(b"")
    (tmp_path / "old.bag").touch()
    dataset = open_dataset(tmp_path)
    assert [it.name for it in dataset] == [
        "take0.mcap",
        *["take1", "take2", "take3", "take4", "take5.mcap", "take10"],
    ]
    for index, first in ((0, 0), (1, 1), (2, 2), (6, 10)):
        np.testing.assert_allclose(dataset[index].state, [[*pose_of(first + t).values()] for t in range(6)])
    notes = "\n".join(dataset.notes)
    assert all(
        it in notes for it in ("/status", "/tf", "/extra", "wheel", "old.bag", "no joint shoulder, grip")
    )
    assert main(["check", str(tmp_path), "--json"]) == 1
    assert {fault["episode"] for fault in json.loads(capsys.readouterr().out)["faults"]} == {3, 4, 5}


def test_inspect_writes_the_table_for_a_bag_that_is_not_plain(tmp_path, capsys):
    messages = take(8, state="/follower/joint_states", command="/leader/joint_states")
    messages += [(time, "/gripper/command", array(time)) for time in (0, 0.3)]
    messages += [(time, "/cmd_vel", array(time, 1)) for time in (0, 0.3)]
    messages += [(t, "/task", new("std_msgs/String", text)) for t, text in ((0.2, "lift"), (0.45, "drop"))]
    path, out = write(tmp_path / "take", messages), tmp_path / "lists/take.toml"
    with pytest.raises(DatasetError, match=r"commands; open it through an edit list.* action = "):
        open_dataset(path)[0].actions  # noqa: B018
    assert main(["inspect", str(path), "--out", str(out)]) == 0
    assert f'[[source]]\npath = "{path}"\nstate = ["/follower/joint_states"]\n' in capsys.readouterr().out
    text = out.read_text()
    assert 'path = "../take"' in text and "/leader/joint_states" in text
    assert open_dataset(out).action_columns == ("/cmd_vel", "/gripper/command")
    out.write_text(text.replace('action = ["/cmd_vel"', 'action = ["/leader/joint_states[0:2]"'))
    [episode] = open_dataset(out)
    assert episode.actions[3].tolist() == [5, 5.25, 0.3] and episode.tasks_by_step() == [
        (0, "lift"),
        (5, "drop"),
    ]
    assert main(["inspect", str(path), "--out", str(out)]) != 0
    assert open_dataset(path, stated={"joints": ["grip", "elbow"]})[0].state[0].tolist() == [1.5, 1.25]
    for key, value in (("topics", "/top/image_rw"), ("joints", "elbw"), ("task", "/tsk")):
        with pytest.raises(DatasetError, match=f"{key} names .* did you mean"):
            open_dataset(path, stated={key: value})


def test_two_days_are_joined_by_the_names_of_their_joints(tmp_path):
    write(tmp_path / "monday", take(4))
    write(tmp_path / "tuesday", take(4, 10))
    edits = tmp_path / "both.toml"
    edits.write_text(f'[[source]]\npath = "monday"\n[[source]]\npath = "tuesday"\njoints = {JOINTS[::-1]}')
    dataset = open_dataset(edits)
    assert dataset.labels["/arm/command"] == JOINTS and dataset[1].actions[0].tolist() == [12, 12.25, 12.5]
    assert dict(dataset.read_columns([1], ["/joint_states"]))[1]["/joint_states"][0, 2] == 11.5


def test_settings_of_bags_are_refused_elsewhere(v3):
    with pytest.raises(DatasetError, match="only ros2 takes joints"):
        open_dataset(v3, stated={"joints": ["elbow"]})


def test_pictures_and_depth_in_every_encoding(tmp_path):
    rgb = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    flat, grey = np.full_like(rgb, (200, 60, 30)), rgb[..., [0, 0, 0]]
    red, green, blue = flat[0, 0] / 255  # As BT.601 has it, in the range of video.
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    y, u, v = (
        round(16 + 219 * luma),
        round(128 + 224 * (blue - luma) / 1.772),
        round(128 + 224 * (red - luma) / 1.402),
    )
    millimetres = rgb[..., 0].astype(np.uint16) * 10 + 500
    metres, inverse = (millimetres / 1000).astype(np.float32), np.rint(10100 / (millimetres / 1000) - 1009)
    exact = {
        "/rgb": (raw(rgb, padding=5), rgb),
        "/bgr": (raw(rgb[..., ::-1], "bgr8"), rgb),
        "/bgra": (raw(rgb[..., [2, 1, 0, 0]], "bgra8"), rgb),
        "/deep": (raw((rgb.astype(np.uint16) * 257 ^ 5).astype(">u2"), "rgb16"), rgb),
        "/mono": (raw(rgb[..., 0], "mono8", 3), grey),
        "/png": (compressed(rgb, "rgb8; png compressed bgr8"), rgb),
        "/swapped": (compressed(rgb[..., ::-1], "bgr8; png compressed rgb8"), rgb),
    }
    near = {
        "/jpeg": compressed(flat, "jpeg"),
        "/yuyv": raw(np.tile(np.uint8([[y, u], [y, v]]), (16, 12, 1)), "yuv422_yuy2"),
        "/uyvy": raw(np.tile(np.uint8([[u, y], [v, y]]), (16, 12, 1)), "yuv422"),
        "/nv12": raw(np.uint8([[y] * 24] * 16 + [[u, v] * 12] * 8), "nv12", height=16),
        "/bayer": raw(np.tile(np.uint8([[60, 200], [30, 60]]), (8, 12)), "bayer_grbg8"),
    }
    depths = {
        "/d16": raw(millimetres.astype(">u2"), "16UC1", 2),
        "/d32": raw(metres, "32FC1"),
        "/png16": compressed(millimetres, "16UC1; compressedDepth png", bytes(12)),
        "/png32": compressed(
            inverse.astype(np.uint16), "32FC1; compressedDepth", struct.pack("<iff", 0, 10100, -1009)
        ),
    }
    untold = {
        "/cv": raw(rgb[..., ::-1], "8UC3"),
        "/depth": raw(millimetres, "mono16"),
        "/odd": raw(rgb, "8SC3"),
    }
    sent = {name: pair[0] for name, pair in exact.items()} | near | depths | untold
    path = write(tmp_path / "take", [(t / 10, name, it) for t in range(3) for name, it in sent.items()])
    [episode] = dataset = open_dataset(path)
    for name, (_, expected) in exact.items():
        assert (episode.frames(name, [1]) == expected).all(), name
    for name in near:
        assert abs(episode.frames(name, [1], (8, 8)).astype(int) - flat[0, 0]).max() <= 3, name
    assert (episode.frames("/bgr", [2, 0, 2], crop=(2, 3, 4, 5)) == rgb[2:6, 3:8]).all()
    for name in depths:
        np.testing.assert_allclose(episode.depth(name, [1])[0], metres, atol=1e-3)
    assert "/odd (the encoding '8sc3' is not read)" in dataset.notes[0]
    with pytest.raises(DatasetError, match="channels = "):
        episode.frames("/cv", [0])
    with pytest.raises(DatasetError, match="depth = "):
        episode.depth("/depth", [0])
    [told] = open_dataset(path, stated={"channels": {"/cv": "bgr"}, "depth": {"/depth": 0.001}})
    assert (told.frames("/cv", [0]) == rgb).all() and np.allclose(told.depth("/depth", [0]), metres)


@pytest.mark.parametrize(("codec", "b_frames"), [("h264", 0), ("h264", 2), ("h265", 0)])
def test_video_begins_at_a_keyframe_and_shows_what_a_live_decoder_would(tmp_path, numbered, codec, b_frames):
    encoder = av.CodecContext.create(f"libx{codec[1:]}", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.framerate = 64, 32, "yuv420p", 10
    settings = f"keyint=8:min-keyint=8:scenecut=0:open-gop=0:b-adapt=0:bframes={b_frames}"
    encoder.options = {f"x{codec[1:]}-params": settings + ":log-level=none:pools=none" * (codec == "h265")}
    frames = [av.VideoFrame.from_ndarray(each, "rgb24") for each in numbered.draw(range(40))]
    for number, frame in enumerate(frames):
        frame.pts = number
    packets = [bytes(packet) for frame in (*frames, None) for packet in encoder.encode(frame)]
    live = av.CodecContext.create(encoder.codec.canonical_name, "r")
    live.thread_count = 1
    shown = [
        (number / 10, frame.to_ndarray(format="rgb24"))
        for number in range(8, 40)
        for frame in live.decode(av.Packet(packets[number]))
    ]
    messages = [(number / 10, "/video", bags.video(packets[number], codec)) for number in range(3, 40)]
    [episode] = open_dataset(write(tmp_path / "take.mcap", messages, "zstd"))
    np.testing.assert_allclose(episode.timestamps_s + 0.3, [time for time, _ in shown])
    assert numbered.read(episode.frames("/video", range(len(episode)))) == list(range(8, 8 + len(shown)))
    for step in np.random.default_rng(0).permutation(len(episode)):
        assert (episode.frames("/video", [step])[0] == shown[step][1]).all()


def grips():
    push = new("geometry_msgs/Vector3", 1.0, 2.0, 3.0)
    pose = new(
        "geometry_msgs/Pose", new("geometry_msgs/Point", 1, 2, 3), new("geometry_msgs/Quaternion", 0, 0, 0, 1)
    )
    return [
        *((t / 10, "/grip", new(bags.GRIP, t > 1, ["x"] * t, np.float32([t, -t]), push)) for t in range(4)),
        *((t / 10, "/tool", new("geometry_msgs/PoseStamped", bags.header(), pose)) for t in range(4)),
    ]


def test_a_labs_own_type_is_read_as_data(tmp_path, monkeypatch):
    path = write(tmp_path / "take", take(4) + grips(), "sqlite3")
    open_dataset(write(tmp_path / "first", take(4), "sqlite3"))  # For the imports.
    with monkeypatch.context() as patch:
        for name in ("exec", "eval"):
            patch.setattr(builtins, name, None)
        [episode] = dataset = open_dataset(path)
    assert episode.column("/grip.closed").tolist() == [[False], [False], [True], [True]]
    assert episode.column("/grip.fingers")[3].tolist() == [3, -3]
    assert episode.column("/tool")[0].tolist() == [1, 2, 3, 0, 0, 0, 1]
    assert dataset.labels["/tool"][2:4] == ["position.z", "orientation.x"]
    with closing(sqlite3.connect(path / "take.db3")) as database:  # As before Iron.
        database.executescript("DROP TABLE message_definitions")
    old = open_dataset(path)
    assert "/tool" in old.columns and "/grip (nothing defines lab/msg/Grip" in old.notes[0]
    told = open_dataset(path, stated={"definitions": {"lab/Grip": bags.GRIP_TEXT}})
    assert told[0].column("/grip.push")[0].tolist() == [1, 2, 3]
    fields = "boolean closed; sequence<string> notes; float fingers[2]; geometry_msgs::msg::Vector3 push;"
    idl = f'{"=" * 80}\nIDL: lab/msg/Grip\n#include "geometry_msgs/msg/Vector3.idl"\n'
    idl += "module lab { module msg { struct Grip { " + fields + " }; }; };"
    [other] = open_dataset(write(tmp_path / "idl.mcap", grips(), "zstd", definitions={bags.GRIP: idl}))
    assert other.column("/grip.fingers")[3].tolist() == [3, -3]


@pytest.mark.parametrize(
    "text",
    ["Grip again", "Grip[99999999999] many", "float64[99999999999] x", "bool closed", 'bool x"""\nimport os'],
)
def test_a_wrong_definition_loses_only_its_topic(tmp_path, text):
    dataset = open_dataset(
        write(tmp_path / "take.mcap", take(4) + grips(), "zstd", definitions={bags.GRIP: text})
    )
    assert dataset.columns == ("/arm/command", "/joint_states", "/tool") and "/grip (" in dataset.notes[0]


@pytest.mark.parametrize("writer", ["rosbags-sqlite3", "mcap-zstd", "mcap-lz4", "mcap-plain"])
def test_random_damage_gives_a_message_or_steps(tmp_path, writer):
    path = write(tmp_path / ("a.mcap" if writer.startswith("mcap") else "a"), take(4), **WRITERS[writer])
    file, random = next(path.glob("a*")) if path.is_dir() else path, np.random.default_rng(0)
    sound = np.frombuffer(file.read_bytes(), np.uint8)
    for number in range(12):
        data = sound.copy()
        data[random.choice(np.flatnonzero(sound), 3)] = random.integers(256, size=3)
        (copy := tmp_path / f"{number}{file.suffix}").write_bytes(
            data[: None if number % 3 else len(data) // 2]
        )
        try:
            [episode] = open_dataset(copy)
            assert all(len(episode.column(name)) == len(episode) for name in episode.columns)
            assert all(len(episode.frames(name, [0, -1])) == 2 for name in episode.cameras)
        except DatasetError as error:
            assert copy.name in str(error)


def test_the_commands_take_a_folder_of_bags(tmp_path, capsys):
    for number in range(3):
        write(tmp_path / f"bags/monday/take{number}", take(12, 20 * number), custom={"task": "wave"})
    root, out = str(tmp_path / "bags"), tmp_path / "out"
    assert main(["inspect", root]) == 0 and "[[source]]" not in capsys.readouterr().out
    assert main(["check", root]) == 0
    assert main(["stats", root, "--out", str(tmp_path / "stats.json")]) == 0
    means = json.loads((tmp_path / "stats.json").read_text())["norm_stats"]["/arm/command"]["mean"]
    assert means == pytest.approx([27.5, 27.75, 28])
    with Server(open_dataset(root)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        with urlopen(f"{server.url}episodes/2/streams/0/0") as answer:
            assert answer.status == 200 and answer.read()
        server.shutdown()
    assert main(["convert", root, str(out)]) == 0
    copy = open_dataset(out)
    assert copy.cameras == ("observation.images.top.image_raw",) and list(copy.labels["action"]) == JOINTS
    assert copy[2].task == "wave" and (copy[2].state == open_dataset(root)[2].state).all()
    assert abs(copy[2].frames(copy.cameras[0], [3]).astype(int) - picture(43)).max() <= 3
