"""What a folder of videos or a manifest holds is read, or named. Nothing is passed over."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.data_io import DatasetError, check_dataset, convert_to_lerobot, open_dataset
from kinoloom.data_io.formats.videos import probing


@pytest.fixture
def folder(tmp_path, numbered):
    """Fills a folder with text files, and with a video of 30 frames for each name that has no text."""
    numbered.encode(video := tmp_path / "video.mp4", range(30), 10)

    def fill(*videos, **texts):
        for name, text in (dict.fromkeys(videos) | texts).items():
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            data = video.read_bytes() if text is None else text
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / "set"

    return fill


def captions(path, **stated):
    return {episode.name: episode.wordings for episode in open_dataset(path, stated=stated)}


def splits(dataset):
    return {name: [dataset[each].name for each in part] for name, part in dataset.splits.items()}


ROWS = [{"path": "a.mp4", "fps": 10.0, "cap": ["open it"]}, {"path": "b.mp4", "cap": ["shut it"]}]


@pytest.mark.parametrize(
    "files",
    [
        {"videos.txt": "videos/a.mp4\nvideos/b.mp4\n", "prompt.txt": "open it\nshut it\n"},
        {
            "Videos.TXT": "b.mp4\r\n\r\na.mp4\r\n",
            "captions.txt": "\ufeffshut it\r\nopen it",
            "validation.json": "{}",
        },
        {"videos2caption.json": json.dumps(ROWS)},
        {"metas/a.txt": "open it", "metas/b.txt": "shut it"},
        {"videos/a.caption": "open it", "videos/b.json": '{"Caption": "shut it"}'},
        {"m.csv": "video,caption\na.mp4,texts/1.txt\nb.mp4,shut it", "texts/1.txt": "open it"},
        {"m.jsonl": "".join(json.dumps({"poses": [0.5] * 40_000} | row) + "\n" for row in ROWS)},
        {"m.json": json.dumps([{"poses": [0.5] * 40_000} | row for row in ROWS])},
    ],
    ids=["finetrainers", "windows", "fastvideo", "cosmos", "suffixes", "named", "long lines", "long list"],
)
def test_captions_in_other_tools_layouts(folder, files):
    root = folder("videos/a.mp4", "videos/b.mp4", **files)
    assert captions(root) == {"videos/a.mp4": ["open it"], "videos/b.mp4": ["shut it"]}


def test_a_parquet_manifest_and_a_caption_for_a_whole_folder(folder):
    root = folder("1/left.mp4", "1/right.mp4", **{"1/prompt.txt": "open it\n"})
    assert captions(root) == {"1/left.mp4": ["open it"], "1/right.mp4": ["open it"]}
    pq.write_table(pa.table({"file_name": ["1/left.mp4"], "text": ["shut it"]}), root / "metadata.parquet")
    assert captions(root) == {"1/left.mp4": ["shut it"]}
    assert "no row names them: 1, starting with 1/right.mp4" in open_dataset(root).notes[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "возьми чашку".encode("cp1251")}, r"a\.txt is not UTF-8 text; save it as UTF-8"),
        ({"videos.txt": "a.mp4\nb.mp4", "prompt.txt": "open it"}, "1 captions for the 2 videos"),
        ({"prompt.txt": "open it\nshut it"}, r"which video each line of prompt\.txt is for"),
        ({"labels.json": '{"a.mp4": "open it"}'}, r"labels\.json has no column of videos"),
        ({"all.txt": "a.mp4\topen it\n"}, r"all\.txt is not read"),
        ({"all.json": '{"a": "open it", "b": ["shut it"]}'}, r"all\.json is not read"),
        ({"descriptions/a.txt": "a dog"}, r"descriptions/a\.txt is not read"),
        ({"a_caption.txt": "open it"}, r"a_caption\.txt is not read"),
        (
            {"m.jsonl": '{"video": "a.mp4", "timestamp": [1, 2]}'},
            'start = "timestamp", end = "timestamp"',
        ),
        ({"Captions.xlsx": "PK"}, r"Captions\.xlsx is not read"),
        ({"notes/all.csv": "a.mp4,open it\n"}, r"all\.csv has no column of videos"),
        ({"a.json": '{"dense_caption": "open it"}'}, "'dense_caption' is not read"),
        ({"m.csv": "video,dense_caption\na.mp4,opening"}, r'manifest = \{ caption = "dense_caption" \}'),
        ({"m.csv": "video,label,what\na.mp4,7,open it"}, "text in 'what'"),
        ({"m.csv": "video,text,long_caption\na.mp4,open it,\nb.mp4,,shut it"}, "line 3 has no caption"),
        ({"metadata.csv": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
        ({"m.csv": "video,caption,at,till\na.mp4,open,1,2\na.mp4,shut,2,3"}, "once more.*'at', 'till'"),
        ({"m.jsonl": '{"video": "a.mp4", "part": [1, 2]}\n{"video": "a.mp4", "part": [2, 3]}'}, "'part'"),
        ({"m.csv": "video,caption,in_point,out_point\na.mp4,open,1,2"}, "'in_point', 'out_point'"),
        ({"m.csv": "video,caption,start,length\na.mp4,open,1,0.5"}, "half of one, and 'length'"),
        ({"m.csv": "video,caption,start,end\na.mp4,open,NaN,2"}, "line 2: its start is 'NaN'"),
        ({"m.csv": "video,caption,start,end\na.mp4,open,n/a,n/a\na.mp4,shut,n/a,n/a"}, "start is 'n/a'"),
        ({"m.csv": "video,caption,start,end\na.mp4,open,1,2\na.mp4,shut,n/a,n/a"}, "line 3: its start"),
        ({"m.jsonl": '{"video": "a.mp4", "start": NaN, "duration": 1}'}, "its start is 'nan'"),
    ],
)
def test_captions_and_spans_that_would_be_lost_are_refused(folder, files, message):
    with pytest.raises(DatasetError, match=message):
        captions(folder("a.mp4", "b.mp4", **files))


def test_the_user_names_the_columns(folder, numbered):
    root = folder("a.mp4", **{"m.csv": "footage,what,at,till\na.mp4,open it,1,2\na.mp4,shut it,2,3\n"})

    def read(**names):
        dataset = open_dataset(root, stated={"manifest": {"video_path": "footage"} | names})
        return [(each.task, len(each), *numbered.read(each.frames("video", [0]))) for each in dataset]

    assert read(caption="what", start="at", end="till") == [("open it", 10, 10), ("shut it", 10, 20)]
    assert read(caption="", start_frame="at", end_frame="till") == [("", 1, 1), ("", 1, 2)]
    assert read(caption="what", start="") == [("open it", 30, 0)]
    assert read(video_path="") == [("", 30, 0)]
    with pytest.raises(DatasetError, match="has no column 'waht'"):
        read(caption="waht", start="")
    with pytest.raises(DatasetError, match="no column 'captoin' to name"):
        read(captoin="what")


def test_a_span_in_one_cell(folder):
    root = folder("a.mp4", **{"m.csv": 'video,when\na.mp4,"[1, 1.5]"\na.mp4,0:00-0:02\n'})
    assert open_dataset(root, stated={"manifest": {"start": "when", "end": "when"}}).lengths.tolist() == [
        5,
        20,
    ]


def test_from_and_to_are_a_span(folder):
    root = folder("a.mp4", **{"m.csv": "video,caption,from,to\na.mp4,open,0,2\na.mp4,shut,2,2.5\n"})
    assert open_dataset(root).lengths.tolist() == [20, 5]
    folder(**{"m.csv": "video,caption,from\na.mp4,open,YouTube\n"})
    assert open_dataset(root).lengths.tolist() == [30]


def test_wordings_and_cells_that_are_no_caption(folder, tmp_path):
    table = (
        "id,video,caption,gemini_caption,score\n"
        '1,a.mp4,"[""lift it"", ""raise it""]",,0.1\n2,a.mp4,pick it up,,0.2\n'
        "3,b.mp4,nan,push it,1\n4,c.mp4,N/A,turn it,1\n"
        "5,d.mp4,\"['it\\'s up' 'done']\",,1\n6,e.mp4,[music] a dog barks,,1\n"
    )
    root = folder(*(f"{name}.mp4" for name in "abcde"), **{"m.csv": table})
    assert list(captions(root).values()) == [
        *(["lift it", "raise it", "pick it up"], ["push it"], ["turn it"]),
        *(["it's up", "done"], ["[music] a dog barks"]),
    ]
    folder(**{"m.csv": json.dumps({"video": "a.mp4", "caption": "cafe\u0301\u00a0cup \ud83d"})})
    convert_to_lerobot(open_dataset(root), tmp_path / "out")
    assert open_dataset(tmp_path / "out")[0].task == "caf\u00e9 cup"


def test_every_file_of_a_folder_is_an_episode_or_is_named(folder):
    strays = {"deep/b.ts": b"G" * 376, "c.GIF": b"GIF89a", "d.png": "", "old/e.tar": "", "x.npy": ""}
    dataset = open_dataset(folder("a.mp4", "deep/er/f.3gp", **strays, **{"scores.parquet": ""}))
    assert [each.name for each in dataset] == ["a.mp4", "c.GIF", "deep/b.ts", "deep/er/f.3gp"]
    assert {fault.episode for fault in check_dataset(dataset).faults} == {1, 2} and len(dataset[3]) == 30
    assert dataset.notes[0].endswith("d.png, old/e.tar, scores.parquet, x.npy")
    texts = {
        "README.txt": "Watch a.mp4 first.",
        "boxes/a.txt": "0 0.5 0.5",
        "run.json": '{"note": "all done"}',
    }
    assert len(open_dataset(folder(**texts))) == 4


def test_folders_name_splits_at_any_depth(folder):
    paths = ["v/Eval_videos/a.mp4", "v/test_tube/b.mp4", "v/train/c.mp4"]
    expected = {"val": paths[:1], "train": paths[1:]}
    dataset = open_dataset(root := folder(*paths))
    assert splits(dataset) == expected and "count as train: 1" in dataset.notes[0]
    assert open_dataset(root, stated={"release": "0.2"}).splits == {}
    assert splits(open_dataset(folder(**{"m.csv": "\n".join(["video", *paths])}))) == expected

    shutil.rmtree(root)
    folder("train/a.mp4", "test/b.mp4", **{"train/metadata.csv": "video\na.mp4"})
    assert splits(open_dataset(root)) == {"train": ["train/a.mp4"], "test": ["test/b.mp4"]}


def test_the_scenes_of_a_take_are_one_recording(folder):
    takes = [
        ["a-Scene-001.mp4", "a-Scene-002.mp4"],
        ["b_scene-0.mp4", "b_scene-1.mp4"],
        ["clip_part1.mp4"],
        ["clip_part2.mp4"],
        ["other/a-Scene-001.mp4"],
        ["scene_1.mp4"],
        ["scene_2.mp4"],
        ["train/c-Scene-001.mp4", "val/c-Scene-002.mp4"],
    ]
    names = [name for take in takes for name in take]
    dataset = open_dataset(folder(*names))
    assert dataset.recordings.tolist() == [number for number, take in enumerate(takes) for _ in take]
    assert "share a recording" in next(dataset.problems())
    assert len(set(open_dataset(dataset.path, stated={"release": "0.2"}).recordings)) == len(names)
    assert open_dataset(folder(**{"m.csv": "\n".join(["video", *names[:3]])})).recordings.tolist() == [
        0,
        0,
        1,
    ]
    folder(**{"m.csv": f"video,recording\n{names[0]},x\n{names[1]},y\n"})
    assert open_dataset(dataset.path).recordings.tolist() == [0, 1]


def test_a_video_that_cannot_be_read_once_is_not_short_for_good(folder, monkeypatch):
    def forbidden(path):
        raise PermissionError(13, "Permission denied", path)

    root = folder("a.mp4")
    with monkeypatch.context() as patch:
        patch.setattr(probing, "open_video", forbidden)
        early = open_dataset(root)
    with pytest.raises(DatasetError, match=r"length of episode 0 is not known.*a\.mp4"):
        early[0].frames("video", [0])
    assert open_dataset(root).lengths.tolist() == [30]


def test_timestamps_are_those_of_the_frames(tmp_path, numbered):
    ticks = np.array([0, 1, 2, 3, 5, 7, 9, 11])
    with av.open(str(tmp_path / "phone.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=32, options={"bf": "0"})
        for tick, pixels in zip(ticks.tolist(), numbered.draw(ticks), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    numbered.encode(tmp_path / "slow.mp4", range(4), 10)
    (tmp_path / "m.csv").write_text("video,trim_start,fps\nphone.mp4,2,\nphone.mp4,0,10\nslow.mp4,0,50\n")
    expected = [(ticks[2:] - 2) / 10, ticks / 10, np.arange(4) / 50]
    for episode, times in zip(open_dataset(tmp_path), expected, strict=True):
        assert episode.timestamps_s == pytest.approx(times)
