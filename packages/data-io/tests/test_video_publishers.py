"""The publishers' layouts, built from their descriptions with made-up rows."""

import csv
import json
import pickle
import shutil
from datetime import datetime

import av
import h5py
import numpy as np
import pytest

from kinoloom.data_io import DatasetError, check_dataset, compute_statistics, convert_to_lerobot, open_dataset


@pytest.fixture
def shown(numbered):
    """The first and last number that an episode shows."""
    return lambda episode, camera="video": numbered.read(episode.frames(camera, [0, -1]))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_numbers(path, widths, rows):
    """Each column holds its row's number, plus a thousand times its position among the columns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for position, (name, width) in enumerate(widths.items()):
            values = 1000.0 * position + np.arange(rows)
            file[name] = np.tile(values[:, None], width) if width else values


def splits(dataset):
    return {name: episodes.tolist() for name, episodes in dataset.splits.items()}


def test_something_something(tmp_path, numbered, shown):
    (folder := tmp_path / "20bn-something-something-v2").mkdir()
    for clip in (7, 12):
        with av.open(str(folder / f"{clip}.webm"), "w") as container:
            stream = container.add_stream("libvpx-vp9", rate=12, width=64, height=32)
            for pixels in numbered.draw(range(clip, 2 * clip)):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))
    labels = [
        {"id": clip, "label": f"pretending to lift cup {clip}", "template": "Lifting [something]"}
        for clip in ("12", "99", "7")
    ]
    write(tmp_path / "labels/train.json", labels[:2])
    write(tmp_path / "labels/validation.json", labels[2:])
    write(tmp_path / "labels/test.json", [{"id": "5"}])
    dataset = open_dataset(tmp_path)
    assert (dataset.entry.name, dataset.fps) == ("something_something", 12)
    assert splits(dataset) == {"train": [0, 1], "val": [2]}
    assert (dataset[0].task, shown(dataset[0]), shown(dataset[2])) == (labels[0]["label"], [12, 23], [7, 13])
    with pytest.raises(DatasetError, match=r"99\.webm.*is missing"):
        shown(dataset[1])
    write(tmp_path / "labels/validation.json", [{"id": "../../secret"}])
    with pytest.raises(DatasetError, match="outside the dataset"):
        open_dataset(tmp_path)


def test_epic_kitchens_goes_by_times_not_frame_numbers(tmp_path, numbered, shown):
    header = (
        "narration_id,video_id,start_timestamp,stop_timestamp,start_frame,stop_frame,narration,all_nouns\n"
    )
    row = "{0}_{1},{0},00:00:0{1}.50,00:00:0{2}.00,30,60,stir {1},\"['a', 'b']\"\n".format
    write(tmp_path / "EPIC_100_train.csv", header + row("P40_01", 0, 1) + row("P40_01", 1, 3))
    write(tmp_path / "EPIC_100_validation.csv", header + row("P41_01", 0, 1) + row("P42_101", 0, 2))
    write(tmp_path / "EPIC_100_test_timestamps.csv", "narration_id,video_id,start_timestamp,stop_timestamp\n")
    write(tmp_path / "EPIC_100_video_info.csv", "video_id,fps\nP40_01,20\nP41_01,20\nP42_101,50\n")
    dataset = open_dataset(tmp_path, name="epic_kitchen")
    assert dataset.lengths.tolist() == [10, 30, 10, 75] and dataset.recordings.tolist() == [0, 0, 1, 2]
    assert splits(dataset) == {"train": [0, 1], "val": [2, 3]}

    numbered.encode(tmp_path / "EPIC-KITCHENS/P40/videos/P40_01.MP4", range(70), 20)
    dataset = open_dataset(tmp_path)
    assert [(e.name, e.task, shown(e)) for e in dataset] == [
        *(("P40_01_0", "stir 0", [10, 19]), ("P40_01_1", "stir 1", [30, 59]))
    ]
    assert "1 of the 3 annotated videos are here" in dataset.notes[0]
    with pytest.raises(DatasetError, match="say that it is epic_kitchen"):
        open_dataset(tmp_path, name="ego4d")


def test_the_publishers_epic_kitchens_annotations(samples):
    folder = samples / "annotations/epic-kitchens-100"

    def rows(pattern):
        return [
            r for file in sorted(folder.glob(pattern)) for r in csv.DictReader(file.read_text().splitlines())
        ]

    def frame(row, column):
        elapsed = datetime.strptime(row[column], "%H:%M:%S.%f") - datetime(1900, 1, 1)
        return round(elapsed.total_seconds() * rates[row["video_id"]])

    rates = {row["video_id"]: float(row["fps"]) for row in rows("*_info.csv")}
    expected = [
        (r["narration_id"], r["narration"], frame(r, "stop_timestamp") - frame(r, "start_timestamp"))
        for r in rows("*_validation*.csv")
    ]
    dataset = open_dataset(folder)
    assert [(episode.name, episode.task, len(episode)) for episode in dataset] == expected
    assert len(dataset) == 36 and dataset[-1].fps == 90


def test_panda_as_whole_videos_and_as_cut_clips(tmp_path, numbered, shown):
    spans = "\"[['0:00:00.200', '0:00:01.000'], ['0:00:01.500', '0:00:02.100']]\""
    row = f'{{}},https://example.org,{spans},"[\'A dog, running.\', ""It\'s wet.""]","[0.4, 0.5]"\n'.format
    header = "videoID,url,timestamp,caption,matching_score\n"
    write(tmp_path / "panda70m_training_2m.csv", header + row("-a_b"))
    write(tmp_path / "panda70m_training_10m.csv", header + row("-a_b") + row("removed"))
    numbered.encode(tmp_path / "videos/-a_b.mp4", range(20), 10)
    dataset = open_dataset(tmp_path)
    assert [(e.task, shown(e)) for e in dataset] == [("A dog, running.", [2, 9]), ("It's wet.", [15, 19])]
    assert dataset.entry.long == "random_cut" and splits(dataset) == {"train": [0, 1]}
    write(tmp_path / "panda70m_testing.csv", header + '-a_b,,"[exit()]",[],[]\n')
    with pytest.raises(DatasetError, match=r"line 2: its timestamp.*is not a list"):
        open_dataset(tmp_path)

    for clip in ("0000000_00000", "0000000_00001", "0000001_00000"):
        write(tmp_path / f"cut/00000/{clip}.txt", f"caption {clip}")
        shutil.copy(tmp_path / "videos/-a_b.mp4", tmp_path / f"cut/00000/{clip}.mp4")
    write(tmp_path / "cut/00000.parquet", "")
    for dataset in map(open_dataset, (tmp_path / "cut", tmp_path)):
        assert (dataset.format, dataset.recordings.tolist()) == ("panda", [0, 0, 1])
        assert dataset[1].task == "caption 0000000_00001"


def test_ego4d(tmp_path, numbered, shown):
    def action(text, pre, pnr, post, **flags):
        frames = {"pre_frame": pre, "contact_frame": None, "pnr_frame": pnr, "post_frame": post}
        return {"narration_text": text, "is_valid_action": True, "clip_critical_frames": frames, **flags}

    actions = [
        action("#C C opens the door", 10, 100, 130),
        action("#c  c Cuts #unsure bread", 20, 30, 50),
        action("# C - C closes it", 100, 110, 220),
        action("#C C is cut short", 1, 2, 3, is_partial=True),
        action("#C C is unmarked", 1, 2, 3, clip_critical_frames=None),
    ]
    intervals = [{"clip_uid": clip, "narrated_actions": actions} for clip in ("clip-1", None)]
    video = {"video_uid": "v", "video_metadata": {"fps": 30.0}, "annotated_intervals": intervals}
    write(file := tmp_path / "v2/annotations/fho_main.json", {"version": "2", "videos": [video]})
    numbered.encode(tmp_path / "v2/clips/clip-1.mp4", range(150), 30)
    for path, encoding in ((tmp_path, "utf-8"), (tmp_path / "v2", "utf-8-sig")):
        file.write_text(file.read_text(), encoding)
        assert [(e.task, shown(e)) for e in open_dataset(path)] == [
            *(("opens the door", [10, 102]), ("Cuts bread", [5, 49]), ("closes it", [100, 149]))
        ]
    for text, message in (
        (json.dumps({"videos": [video]})[:-9], "not valid JSON"),
        ('{"videos": [{}]}', "lacks"),
    ):
        write(file, text)
        with pytest.raises(DatasetError, match=message):
            open_dataset(tmp_path)


def test_raw_droid(tmp_path, tmp_path_factory, numbered, shown):
    top = tmp_path / "1.0.1"
    widths = {"action/cartesian_position": 6, "action/gripper_position": 0}
    widths |= {f"observation/robot_state/{name[7:]}": width for name, width in widths.items()}
    for uuid, outcome, frames in (
        ("L+a+1", "success", 9),
        ("L+a+2", "success", 10),
        ("L+a+3", "failure", 10),
    ):
        folder = top / f"LAB/{outcome}/2023-01-02/Mon_10_00_0{uuid[-1]}"
        fields = {"uuid": uuid, "current_task": "any task", "trajectory_length": 10}
        for serial, camera in enumerate(("ext1", "ext2", "wrist")):
            fields[f"{camera}_mp4_path"] = (
                f"{outcome}/2023-01-02/Mon_10:00:0{uuid[-1]}/recordings/MP4/{serial}.mp4"
            )
            numbered.encode(folder / f"recordings/MP4/{serial}.mp4", 50 * serial + np.arange(frames), 60)
        write(folder / f"metadata_{uuid}.json", fields)
        write_numbers(folder / "trajectory.h5", widths, 10)
    said = {"L+a+1": {"language_instruction1": "open it", "language_instruction2": "pull"}}
    write(top / "aggregated-annotations-030724.json", said)
    write(top / "LAB/success/2023-01-02/cut off/metadata_L+a+4.json", '{"uuid')

    for path in (tmp_path, top, top / "LAB", top / "LAB/success", top / "LAB/success/2023-01-02"):
        dataset = pickle.loads(pickle.dumps(open_dataset(path)))
        assert [(e.wordings, len(e)) for e in dataset[:2]] == [(["open it", "pull"], 9), (["any task"], 10)]
    assert [e.task for e in open_dataset(top, stated={"release": "0.2"})] == [
        "open it",
        "pull",
        "any task",
    ]
    assert (dataset.fps, dataset.entry.task_fps, dataset.recordings.tolist()) == (15, 75, [0, 1, 2])
    assert dataset.cameras == ("ext1", "ext2", "wrist") and shown(dataset[0], "wrist") == [100, 108]
    assert dataset[0].actions[-1].tolist() == [8] * 6 + [1008] and dataset[1].state[9, -1] == 3009
    with pytest.raises(DatasetError, match=r"metadata_L\+a\+4.json is not valid JSON"):
        dataset[2].frames("wrist", [0])
    assert [e.name for e in open_dataset(folder)] == ["L+a+3"]
    assert {each.count for each in compute_statistics(dataset, episodes=[0, 1]).values()} == {9 + 10}
    assert {each.count for each in compute_statistics(dataset, episodes=[0]).values()} == {9}

    repeats = [note.episode for note in check_dataset(dataset).notes if note.kind == "duplicate"]
    assert not repeats  # A second instruction is no copy.

    notes = convert_to_lerobot(dataset, out := tmp_path_factory.mktemp("converted"), skip_bad=True)
    assert any("episode 2 (L+a+4) was left out" in note for note in notes)
    converted = open_dataset(out)
    assert (converted.fps, [e.wordings for e in converted]) == (15, [["open it", "pull"], ["any task"]])
    assert shown(converted[0], "observation.images.wrist") == [100, 108]
    assert np.array_equal(converted[1].actions, dataset[1].actions)

    for video in list(top.rglob("*.mp4")):
        video.unlink()
    assert open_dataset(top)[0].actions.shape == (10, 7)


def test_agibot_world(tmp_path, numbered, shown):
    parts = {"joint": 14, "effector": 2, "head": 2, "waist": 2}
    widths = {f"{side}/{part}/position": n for side in ("action", "state") for part, n in parts.items()}
    steps = [
        {"start_frame": 2, "end_frame": 10, "action_text": "Pick up the pear.", "skill": "Pick"},
        {"start_frame": 10, "end_frame": 20, "action_text": "Bag it.", "skill": "Place"},
    ]
    recordings = [
        {"episode_id": number, "task_name": "Shopping", "label_info": {"action_config": config}}
        for number, config in ((61, steps), (62, []))
    ]
    write(tmp_path / "task_info/task_3.json", recordings)
    for number in (61, 62):
        for offset, camera in ((0, "head"), (100, "hand_left")):
            path = tmp_path / f"observations/3/{number}/videos/{camera}_color.mp4"
            numbered.encode(path, offset + np.arange(20), 30)
        numbers = tmp_path / f"proprio_stats/3/{number}/proprio_stats.h5"
        write_numbers(numbers, widths | {"action/robot/velocity": 2}, 20)
    dataset = open_dataset(tmp_path, name="agibot_world")
    assert [(e.task, shown(e, "hand_left")) for e in dataset] == [
        *(("Pick up the pear.", [102, 109]), ("Bag it.", [110, 119]), ("Shopping", [100, 119]))
    ]
    assert dataset.cameras == ("head", "hand_left") and dataset.recordings.tolist() == [0, 0, 1]
    assert dataset[1].actions.shape == (10, 22) and dataset[1].state[0, [0, -1]].tolist() == [4010, 7010]

    assert not check_dataset(dataset).faults
    write_numbers(tmp_path / "proprio_stats/3/61/proprio_stats.h5", widths, 25)
    assert "has 20 frames for the 25 rows" in next(dataset[0].problems())

    with h5py.File(numbers, "a") as file:
        del file["action/joint/position"], file["state/head"]
        file["action/joint/position"] = np.zeros((25, 14))
        file["state/head"] = h5py.ExternalLink("../61/proprio_stats.h5", "state/head")
    for name, message in (
        ("action/joint/position", "25 rows of .* for 20"),
        ("state/head/position", "has no"),
    ):
        with pytest.raises(DatasetError, match=message):
            dataset[2].column(name)
