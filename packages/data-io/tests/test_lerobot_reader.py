import io
import json
import pickle
import re
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from kinoloom.data_io import Clips, DatasetError, LeRobotWriter, open_dataset

LISTING = "meta/episodes/chunk-000/file-000.parquet"
V2_VIDEO = "videos/chunk-000/top/episode_000000.mp4"
V2_TABLE = "data/chunk-000/episode_000000.parquet"


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, drop=(), **columns):
    table = pq.read_table(path)
    kept = {name: table[name] for name in table.column_names if not name.endswith(tuple(drop))}
    pq.write_table(pa.table(kept | columns), path, row_group_size=5)


@pytest.fixture
def check(numbered):
    def reads_right(root):
        dataset = pickle.loads(pickle.dumps(open_dataset(root)))
        assert [len(episode) for episode in dataset] == [12, 3, 20]
        for number, episode in enumerate(dataset):
            expected = (50 * number + np.arange(len(episode))).tolist()
            assert episode.task == f"task {number}"
            assert episode.actions.tolist() == [[n, -n] for n in expected]
            assert numbered.read(episode.frames("top", range(len(episode)))) == expected

    return reads_right


@pytest.mark.parametrize("layout", ["v2", "v3"])
def test_reads_and_indexes(layout, request, check, numbered):
    root = request.getfixturevalue(layout)
    check(root)
    episode = open_dataset(str(root))[-1]
    assert (episode.state, episode.cameras, episode.fps) == (None, ["top"], 10)
    assert numbered.read(episode.frames("top", [-1, 3, 3, 0], size=(16, 32))) == [119, 103, 103, 100]
    assert episode.frames("top", []).shape == (0, 32, 64, 3)
    episode.column("action")[:] = 0
    assert episode.actions[0, 0] == 100
    with pytest.raises(IndexError, match="no frame 20"):
        episode.frames("top", [20])
    with pytest.raises(DatasetError, match=r"no camera 'side'.*top"):
        episode.frames("side", [0])
    with pytest.raises(DatasetError, match="no column 'force'"):
        episode.column("force")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_saved_on_windows(v2, check, encoding):
    for path in (v2 / "meta").iterdir():
        path.write_bytes((path.read_text().replace("\n", "\r\n") + "\r\n\r\n").encode(encoding))
    check(v2)


def test_linked_files_as_in_the_hub_cache(v3, tmp_path, check):
    for number, path in enumerate([path for path in v3.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    check(v3)


def test_wrong_file_and_row_indices_are_not_trusted(v3, check):
    edit_table(v3 / LISTING, **{"data/file_index": [0, 7, 0], "dataset_from_index": [9, 0, 2]})
    edit_table(v3 / "data/chunk-000/file-000.parquet")
    check(v3)


def test_listing_without_file_or_time_columns(v3, check):
    edit_table(v3 / LISTING, drop=["/chunk_index", "/file_index", "_timestamp", "tasks"])
    check(v3)


def test_unlisted_video_files_are_found_or_refused(tmp_path, numbered):
    with LeRobotWriter(tmp_path / "set", 10, video_file_mb=1e-6) as writer:
        for number in range(3):
            writer.add_episode("", {}, {"top": numbered.draw(60 * number + np.arange(60))})
    videos = sorted(tmp_path.glob("set/videos/top/*/*"))
    assert len(videos) == 3
    for dropped in (["/chunk_index", "/file_index"], ["_timestamp"]):
        edit_table(tmp_path / "set" / LISTING, drop=dropped)
        assert [numbered.read(e.frames("top", [1])) for e in open_dataset(tmp_path / "set")] == [
            [1],
            [61],
            [121],
        ]
    videos[0].unlink()
    with pytest.raises(DatasetError, match="does not say which video"):
        open_dataset(tmp_path / "set")[1].frames("top", [0])


def test_leftovers_of_a_broken_recording_do_no_harm(v3, check):
    edit_table(v3 / LISTING, **{"data/file_index": [0, 7, 0], "videos/wrist/file_index": [None] * 3})
    (v3 / "data/chunk-000/file-001.parquet").write_bytes(b"PAR1 and no footer")
    check(v3)


def test_a_clip_has_the_instruction_of_its_own_step(v2):
    path = v2 / "meta/episodes.jsonl"
    path.write_text(path.read_text().replace('["task 0"]', '["task 2", "task 0"]'))
    edit_table(v2 / V2_TABLE, task_index=[0] * 6 + [2] * 6)
    clips = Clips(open_dataset(v2), 2)
    assert (clips[5].task, clips[6].task) == ("task 0", "task 2")


def test_pictures_inside_the_table(v2, numbered):
    def png(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    pictures = numbered.draw(range(12))
    edit_info(v2, features={"top": {"dtype": "image"}})
    edit_table(v2 / V2_TABLE, top=[png(pixels) for pixels in pictures])
    dataset = open_dataset(v2)
    assert np.array_equal(dataset[0].frames("top", [11, 2]), pictures[[11, 2]])
    assert np.array_equal(dataset[0].frames("top", [5], crop=(1, 40, 9, 20)), pictures[5:6, 1:10, 40:60])
    assert numbered.read(Clips(dataset, 2, size=(8, 32))[6].frames) == [6, 7]


@pytest.mark.parametrize("stored", ["nested", "flat", "channels first", "paths"])
def test_pictures_that_are_plain_arrays_or_paths(v2, numbered, stored):
    pictures, feature = numbered.draw(range(12), height=8), {"dtype": "uint8", "shape": [8, 64, 3]}
    if stored == "paths":
        for step, pixels in enumerate(pictures):
            Image.fromarray(pixels).save(v2 / f"{step}.png")
        cells = [{"bytes": None, "path": "../" * (step == 0) + f"{step}.png"} for step in range(12)]
        feature["dtype"] = "image"
    else:
        layouts = {"flat": pictures.reshape(12, -1), "channels first": pictures.transpose(0, 3, 1, 2)}
        cells = layouts.get(stored, pictures).tolist()
    edit_info(v2, features={"top": feature})
    edit_table(v2 / V2_TABLE, top=cells)
    episode = open_dataset(v2)[0]
    assert (episode.cameras, episode.columns) == (["top"], [])
    assert np.array_equal(episode.frames("top", [11, 2]), pictures[[11, 2]])
    if stored == "paths":
        with pytest.raises(DatasetError, match="outside the dataset"):
            episode.frames("top", [0])
    else:
        assert episode.column("top").tolist() == cells


def test_a_picture_in_a_file_of_its_own_changes_the_fingerprint(v2, numbered):
    for step, pixels in enumerate(pictures := numbered.draw(range(12))):
        Image.fromarray(pixels).save(v2 / f"{step}.png")
    edit_info(v2, features={"top": {"dtype": "image"}})
    edit_table(v2 / V2_TABLE, top=[{"bytes": None, "path": f"{step}.png"} for step in range(12)])
    episode = open_dataset(v2)[0]
    before = episode.fingerprint("top")
    assert before == open_dataset(v2)[0].fingerprint("top")
    Image.fromarray(pictures[0]).save(v2 / "new.png")
    (v2 / "new.png").replace(v2 / "7.png")
    assert episode.fingerprint("top") not in (before, None)


def test_depth_in_files_and_in_video(v2):
    def tiff(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "TIFF")
        return {"bytes": buffer.getvalue()}

    codes = np.broadcast_to(np.arange(0, 4096, 372, dtype=np.uint16)[:, None, None], (12, 64, 64)).copy()
    edit_table(v2 / V2_TABLE, near=[tiff(pixels) for pixels in codes])
    with av.open(str(v2 / V2_VIDEO), "w") as container:
        stream = container.add_stream("libx265", 10, {"x265-params": "lossless=1:log-level=none:pools=none"})
        stream.height, stream.width, stream.pix_fmt = 64, 64, "gray12le"
        for pixels in codes:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="gray12le")))
        container.mux(stream.encode(None))
    scale = {"is_depth_map": True, "video.depth_min": 0.5, "video.depth_max": 7.5, "video.shift": 0.5}
    edit_info(
        v2, features={"near": {"dtype": "image", "info": scale}, "top": {"dtype": "video", "info": scale}}
    )
    episode, steps = open_dataset(v2)[0], [11, 0, 7]
    assert (episode.cameras, episode.depth_cameras) == ([], ["near", "top"])
    assert episode.depth("near", steps) == pytest.approx(codes[steps] / 1000)
    assert np.allclose(episode.depth("top", steps), np.exp(codes[steps] / 4095 * np.log(8)) - 0.5)


def test_splits(v2):
    edit_info(v2, splits={"train": "0:2", "val": "2:100", "odd": "80%"})
    dataset = open_dataset(v2)
    assert {name: part.tolist() for name, part in dataset.splits.items()} == {"train": [0, 1], "val": [2]}
    assert len(dataset.notes) == 2
    edit_info(v2, splits={"train": "0:1"})
    dataset = open_dataset(v2)
    assert dataset.splits["train"].tolist() == [0] and "lacks 2 of the episodes" in dataset.notes[0]


def test_recordings_of_our_own(v2):
    (path := v2 / "meta/recordings.json").write_text('{"version": 1, "recordings": [0, 0]}')
    assert open_dataset(v2).recordings.tolist() == [0, 0, 2]
    path.write_text('{"version": 3, "recordings": [0, 0]}')
    with pytest.raises(DatasetError, match=r"recordings\.json.*version 1 or 2"):
        open_dataset(v2)


V3_TABLE = "data/chunk-000/file-000.parquet"


def edit_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("v3", lambda root: edit_info(root, total_frames=36), '"total_frames" is 36, but 35'),
        ("v3", lambda root: edit_table(root / LISTING, **{"data/file_index": [0, 7, 0]}), "1: .*file-007"),
        (
            "v3",
            lambda root: edit_table(root / LISTING, dataset_from_index=[0, 12, None]),
            "2: .*are 15 to 35",
        ),
        ("v3", lambda root: edit_table(root / LISTING, tasks=[["task 0"], ["task 0"], []]), "1: .*rows say"),
        ("v3", lambda root: edit_table(root / LISTING, episode_index=[5, 6, 7]), "only unlisted"),
        (
            "v3",
            lambda root: edit_table(root / V3_TABLE, frame_index=[*range(34), 0]),
            "2: .*jumps at step 19",
        ),
        ("v3", lambda root: (root / V3_TABLE).with_stem("file-001").write_text("PAR1"), "file-001.* cut off"),
        (
            "v3",
            lambda root: shutil.copy(root / V3_TABLE, (root / V3_TABLE).with_stem("file-001")),
            "both have",
        ),
        ("v3", lambda root: (root / "meta/tasks.parquet").unlink(), "no list of tasks"),
        (
            "v3",
            lambda root: edit_table(root / LISTING, **{"videos/top/from_timestamp": [0, 1.1, 1.5]}),
            "episodes 0 and 1 the same frames",
        ),
        (
            "v2",
            lambda root: shutil.copy(root / V2_TABLE, (root / V2_TABLE).with_stem("episode_9")),
            "not listed",
        ),
        ("v2", lambda root: edit_text(root / "meta/episodes.jsonl", "task 1", "task 2"), "1: .*rows say"),
        ("v2", lambda root: edit_table(root / V2_TABLE, task_index=[9] * 12), '0: .*"task_index" 9 is not'),
        (
            "v2",
            lambda root: edit_text(root / "meta/info.json", '"video"', '"video", "shape": [9, 9, 3]'),
            "32 high",
        ),
        (
            "v2",
            lambda root: edit_text(root / "meta/info.json", '"action": {', '"action": {"shape": [5],'),
            r"have \[2",
        ),
        (
            "v2",
            lambda root: shutil.copy(root / "videos/chunk-001/top/episode_000002.mp4", root / V2_VIDEO),
            "20 frames",
        ),
    ],
)
def test_what_reading_works_around_is_a_problem(request, layout, damage, message):
    def problems():
        dataset = open_dataset(root)
        return [
            *dataset.problems(),
            *(f"{each.index}: {text}" for each in dataset for text in each.problems()),
        ]

    root = request.getfixturevalue(layout)
    assert not problems()
    damage(root)
    assert any(re.search(message, text) for text in problems()), problems()


def test_v2_with_the_field_names_of_v3_and_a_stray_file(v2, check):
    edit_info(v2, data_path="data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet")
    shutil.copy(v2 / V2_TABLE, v2 / "data/chunk-000/episode_000099.parquet")
    check(v2)


def test_the_first_step_decides_among_several_tasks(v2, check):
    path = v2 / "meta/episodes.jsonl"
    path.write_text(path.read_text().replace('["task', '["valid", "task'))
    check(v2)


def test_late_timestamps_do_not_shift_frames(v2, check):
    edit_table(v2 / V2_TABLE, timestamp=np.arange(1, 13) / 10)
    check(v2)


def test_video_at_another_rate_is_matched_by_time(v2, numbered):
    numbered.encode(v2 / V2_VIDEO, range(36), 30)
    assert numbered.read(open_dataset(v2)[0].frames("top", [0, 1, 11])) == [0, 3, 33]


def test_action_parts_are_joined(v2):
    features = {
        "action.arm": {"dtype": "float32"},
        "action.grip": {"dtype": "int64"},
        "ghost": {"dtype": "int8"},
    }
    edit_info(v2, features=features)
    edit_table(v2 / V2_TABLE, **{"action.arm": [[0.5, 2.0]] * 12, "action.grip": [1] * 12})
    episode = open_dataset(v2)[0]
    assert episode.columns == ["action.arm", "action.grip"]
    assert episode.actions.tolist() == [[0.5, 2, 1]] * 12


def test_numbers_are_readable_without_the_videos(v2):
    shutil.rmtree(v2 / "videos")
    episode = open_dataset(v2)[0]
    assert episode.actions.shape == (12, 2)
    with pytest.raises(DatasetError, match=r"episode_000000\.mp4.*missing"):
        episode.frames("top", [0])


def cut(path):
    path.write_bytes(path.read_bytes()[:-60])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: cut(root / V2_VIDEO), r"episode_000000\.mp4"),
        (lambda root: cut(root / V2_TABLE), r"episode_000000\.parquet is cut off"),
        (lambda root: (root / V2_TABLE).unlink(), r"episode_000000\.parquet"),
        (lambda root: cut(root / "meta/info.json"), r"info\.json is not valid JSON"),
        (lambda root: cut(root / "meta/episodes.jsonl"), r"episodes\.jsonl: line 2"),
        (lambda root: (root / "meta/episodes.jsonl").unlink(), r"episodes\.jsonl is missing"),
        (
            lambda root: (root / "meta/episodes.jsonl").write_text('{"episode_index": 0}'),
            '"length" is missing',
        ),
        (lambda root: edit_info(root, fps=0), '"fps" is 0'),
        (lambda root: edit_info(root, codebase_version="v1.6"), "v1.6 is not supported"),
        (lambda root: edit_info(root, data_path="../{episode_index}.parquet"), "outside the dataset"),
        (lambda root: edit_info(root, data_path="{episode_index.__class__}"), "bad path template"),
        (lambda root: edit_table(root / V2_TABLE, action=[[1.0]] * 11 + [[1.0, 2.0]]), "different lengths"),
        (lambda root: edit_table(root / V2_TABLE, action=[[1.0]] * 11 + [None]), "empty values"),
        (lambda root: pq.write_table(pa.table({"action": [1.0]}), root / V2_TABLE), "has 1 rows.*says 12"),
    ],
)
def test_damage_is_named(v2, damage, message):
    damage(v2)
    with pytest.raises(DatasetError, match=message):
        episode = open_dataset(v2)[0]
        episode.frame_size("top")
        episode.column("action")


def test_missing_frames_are_never_replaced_by_neighbours(v2, v3, numbered):
    numbered.encode(v2 / V2_VIDEO, range(11), 10)
    with pytest.raises(DatasetError, match=r"step 11 of episode 0.*11 frames for 12 rows"):
        open_dataset(v2)[0].frame_size("top")
    edit_table(v3 / LISTING, **{"videos/top/from_timestamp": [0, 1.2, 400.0]})
    with pytest.raises(DatasetError, match=r"no frame at 400\.000 s"):
        open_dataset(v3)[2].frames("top", [0])


def test_paths_that_are_no_dataset(v3, tmp_path):
    with pytest.raises(DatasetError, match="nowhere does not exist"):
        open_dataset(tmp_path / "nowhere")
    for near in (tmp_path, v3 / "meta/info.json"):
        with pytest.raises(DatasetError, match=r"did you mean .*v3"):
            open_dataset(near)
    (tmp_path / "empty").mkdir()
    with pytest.raises(DatasetError, match="empty is not a dataset; the folder is empty"):
        open_dataset(tmp_path / "empty")
    (tmp_path / "empty/notes.txt").touch()
    with pytest.raises(DatasetError, match=r"empty is not a dataset.*meta/info\.json"):
        open_dataset(tmp_path / "empty")
