import json
import os
import pickle
import shutil
from fractions import Fraction

import av
import pytest

from kinoloom.data_io import DatasetError, cli, open_dataset
from kinoloom.data_io.formats.videos import probing

MANIFEST = [
    ("video_path", "caption", "start", "end"),
    ("clips/a.mp4", "lift the café cup, slowly", "0.5", "1.2"),
    ("clips/a.mp4", "put it down", "2", ""),
    ("clips/b.mp4", "wave", "", ""),
]
EXPECTED = [
    ("lift the café cup, slowly", list(range(5, 12))),
    ("put it down", list(range(20, 30))),
    ("wave", list(range(100, 108))),
]


@pytest.fixture
def root(tmp_path, numbered):
    numbered.encode(tmp_path / "set/clips/a.mp4", range(30), 10)
    numbered.encode(tmp_path / "set/clips/b.mp4", range(100, 108), 10)
    return tmp_path / "set"


@pytest.fixture
def contents(numbered):
    return lambda dataset: [(e.task, numbered.read(e.frames("video", range(len(e))))) for e in dataset]


def table(rows=MANIFEST, separator=","):
    return "".join(separator.join(f'"{c}"' if separator in c else c for c in row) + "\n" for row in rows)


def test_a_folder_with_captions_beside_its_videos(root, contents):
    shutil.copy(root / "clips/b.mp4", root / "clips/b10.MP4")
    shutil.copy(root / "clips/b.mp4", root / "clips/b2.mp4")
    (root / "clips/._a.mp4").write_text("left by macOS")
    (root / "clips/a.txt").write_text("two\r\nlines\r\n", "utf-8-sig")
    (root / "clips/b2.mp4.txt").write_text("café", "utf-16")
    (root / "clips/b10.TXT").write_text("café", "utf-8")
    (root / "clips/loop").symlink_to(root)
    dataset = pickle.loads(pickle.dumps(open_dataset(root)))
    assert (dataset.format, dataset.fps, dataset.lengths.tolist()) == ("videos", 10, [30, 8, 8, 8])
    assert [(e.name[6:], e.task) for e in dataset] == [
        *(("a.mp4", "two lines"), ("b.mp4", ""), ("b2.mp4", "café"), ("b10.MP4", "café"))
    ]
    assert dataset[0].actions is None and dataset[0].frame_size("video") == (32, 64)
    assert contents(open_dataset(root / "clips/a.mp4")) == [("two lines", list(range(30)))]


def test_a_manifest_reads_the_same_however_it_was_saved(root, contents):
    clock = table().replace("0.5,1.2", "00:00:00.500,0:01.2").replace(",2,", ",00:00:02,")
    records = [dict(zip(MANIFEST[0], row, strict=True)) for row in MANIFEST[1:]]
    saved = [
        ("m.csv", table(), "utf-8"),
        ("m.CSV", table().replace("\n", "\r\n"), "utf-8-sig"),
        ("m.csv", table().replace("\n", "\r"), "utf-8"),
        ("m.tsv", table(separator="\t"), "utf-16"),
        ("m.csv", "sep=;\n" + table(separator=";").replace("0.5;1.2", "0,5;1,2"), "utf-8"),
        (
            "m.csv",
            "Video,,,\nOur clips, week 3\n\n" + table().replace("down,2,\n", "down,2\n\n,,,\n"),
            "utf-8",
        ),
        ("m.csv", "File Name, Text, Start Time (s), END\n" + table(MANIFEST[1:]), "utf-8"),
        ("m.csv", clock, "utf-8"),
        ("m.csv", table() + "# checked, twice\nTotal,,2.5,9\n", "utf-8"),
        ("m.csv", table().replace("clips/a.mp4", "Clips\\A.MP4", 1).replace("clips/b.mp4", "b"), "utf-8"),
        ("m.csv", table().replace("clips/", f"{root}/clips/"), "utf-8"),
        ("m.jsonl", "\r\n\r\n".join(map(json.dumps, records)), "utf-8-sig"),
        ("m.json", json.dumps(records, indent=1), "utf-8"),
    ]
    for name, text, encoding in saved:
        (root / name).write_bytes(text.encode(encoding))
        dataset = open_dataset(root)
        assert contents(dataset) == EXPECTED, text
        assert dataset.recordings.tolist() == [0, 0, 1]
        (root / name).unlink()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("m.csv", table()), ("m.jsonl", '{"video": "clips/a.mp4", "text": "café"}'), ("clips/a.txt", "café")],
    ids=["csv", "jsonl", "caption"],
)
def test_text_in_an_encoding_that_only_a_guess_could_read_is_refused(root, name, text, encoding):
    (root / name).write_text(text, encoding)
    with pytest.raises(DatasetError, match=f"{name} is not UTF-8 text; save it as UTF-8"):
        open_dataset(root)[0].task  # noqa: B018


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table().replace("1.2", "soon"), r"line 2: its end, 'soon', is not a time"),
        (table().replace("1.2", "0.2"), "line 2: it ends at 0.2"),
        (table().replace("put it", "put, it"), "line 3: it has 5 cells under 4"),
        (table().replace("put it", '"put it'), "line 3: a quotation mark is never closed"),
        (table().replace("clips/b.mp4", ""), "line 4: it has no video"),
        (table().replace("video_path", "footage"), "no column of videos"),
        ("video;trim_end\nclips/a.mp4;1.200\nclips/a.mp4;2.000\n", "line 3.*could be 2 or 2000"),
        ("", "no column of videos"),
        (table(MANIFEST[:1]), "lists no episode"),
        ('{"video": "clips/a.mp4"}\n{"video": \n', "line 2, is not valid JSON"),
    ],
)
def test_a_bad_manifest_names_its_line(root, text, message):
    (root / "metadata.csv").write_text(text.replace("down,2,", "down,2,3"))
    with pytest.raises(DatasetError, match=message):
        open_dataset(root)


def test_trims_crops_rates_splits_and_filters(root, contents):
    (root / "unfiltered.csv").write_text(table())
    (root / "merged_metadata.csv").write_text(
        "video_path,fps,n_frames,trim_start,trim_end,crop_left,crop_right,original_caption,gemini_caption,"
        "caption,split,stable_background,stable_brightess\n"
        "clips/a.mp4,75,30,3.0,7.0,,,old,new,,training,1.0,\n"
        "clips/a.mp4,75,30,0,9,,,shaky,,,training,1.0,0.0\n"
        "clips/b.mp4,,9,,,32,64,old,,,validation,,1.0\n"
        "clips/a.mp4,75,30,8,9,,,old,,best,validation,,\n"
    )
    dataset = open_dataset(root, name="droid")
    assert [(e.task, len(e), e.fps) for e in dataset] == [("new", 4, 75), ("old", 8, 10), ("best", 1, 75)]
    assert dataset.fps is None and dataset.rates().tolist() == [75, 10, 75]
    assert {name: part.tolist() for name, part in dataset.splits.items()} == {"train": [0], "val": [1, 2]}
    assert contents(dataset[:1]) == [("new", [3, 4, 5, 6])] and dataset[0].video("video").first_frame == 3

    cropped, whole = dataset[1], open_dataset(root / "clips/b.mp4")[0].frames("video", [5])
    assert cropped.frame_size("video") == (32, 32) and cropped.video("video") is None
    assert (cropped.frames("video", [5], crop=(2, 4, 8, 20)) == whole[:, 2:10, 36:56]).all()
    assert "has 8 frames, but" in next(cropped.problems())
    assert "1 of the episodes in split val share a recording" in next(dataset.problems())
    assert len({episode.fingerprint("video") for episode in dataset}) == 3


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("start_ms,end_ms", "500,1200"),
        ("Start (ms),End (ms)", '500.000,"1,200"'),
        ("clip_start,clip_end", ".5,1.2"),
    ],
)
def test_other_names_and_units_of_times(root, contents, header, times):
    (root / "metadata.csv").write_text(f"video,{header}\nclips/a.mp4,{times}\n")
    assert contents(open_dataset(root)) == [("", list(range(5, 12)))]


def test_a_manifest_for_each_split(root):
    for split in ("train", "test"):
        shutil.copytree(root / "clips", root / split)
        (root / split / "metadata.jsonl").write_text('{"file_name": "a.mp4", "text": ["one", "two"]}')
    dataset = open_dataset(root)
    assert [(dataset[i].name, dataset[i].wordings) for i in dataset.splits["test"]] == [
        ("test/a.mp4", ["one", "two"])
    ]
    for name in ("old.csv", "new.csv"):
        (root / name).write_text(table())
    with pytest.raises(DatasetError, match=r"several manifests \(new\.csv, old\.csv\)"):
        open_dataset(root)


def test_times_follow_a_variable_rate(tmp_path, numbered, contents):
    with av.open(str(tmp_path / "phone.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=32, options={"bf": "0"})
        for tick in (0, 1, 2, 3, 20, 30, 31, 32):
            frame = av.VideoFrame.from_ndarray(numbered.draw([tick])[0], format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    (tmp_path / "m.csv").write_text("video,start,end\nphone.mp4,2,3.1\nphone.mp4,3.1,3.7\n")
    assert contents(open_dataset(tmp_path)) == [("", [20, 30]), ("", [31, 32])]


def test_a_bad_video_is_only_its_own_episodes_fault(root, contents):
    whole = (root / "clips/b.mp4").read_bytes()
    (root / "clips/b.mp4").write_bytes(whole[:-40])
    os.mkfifo(root / "clips/pipe.mp4")
    rows = [(f"clips/{name}.mp4", "x", "2", "9") for name in ("gone", "a", "pipe")]
    (root / "m.csv").write_text(table(MANIFEST + rows))
    dataset = open_dataset(root)
    assert contents(dataset[:2]) == EXPECTED[:2] and "unreadable videos: 3" in dataset.notes[0]
    causes = (r"b\.mp4", r"gone\.mp4.*is missing", "has 30 frames, but episode 4 runs", r"pipe\.mp4")
    for episode, cause in zip(dataset[2:], causes, strict=True):
        with pytest.raises(DatasetError, match=cause):
            episode.frames("video", [0])
    (root / "clips/b.mp4").write_bytes(whole)
    assert contents(open_dataset(root)[:3]) == EXPECTED


def test_only_changed_videos_are_opened_again(root, monkeypatch):
    opened, probe = [], probing._probe
    monkeypatch.setattr(probing, "_FILES_PER_INDEX", 1)
    monkeypatch.setattr(probing, "_probe", lambda p, *a, **k: opened.append(p[-5:]) or probe(p, *a, **k))
    assert open_dataset(root).lengths.tolist() == open_dataset(root).lengths.tolist() == [30, 8]
    shutil.copy(root / "clips/a.mp4", root / "clips/b.mp4")
    assert open_dataset(root).lengths.tolist() == [30, 30] and opened == ["a.mp4", "b.mp4", "b.mp4"]


def test_paths_stay_inside_unless_allowed(root):
    (root / "inner").mkdir()
    for path in ("../clips/a.mp4", "x/../../clips/a.mp4", "..\\clips\\a.mp4", f"{root}/inner/../clips/a.mp4"):
        (root / "inner/m.csv").write_text(f"video\n{path}\n")
        assert open_dataset(root / "inner", allow_outside=True).lengths.tolist() == [30]
        with pytest.raises(DatasetError, match=r"line 2 names .* outside the dataset"):
            open_dataset(root / "inner")


def test_files_that_are_links_as_in_the_hubs_cache(root, tmp_path, contents):
    (root / "m.csv").write_text(table())
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([root / "m.csv", *root.glob("clips/*")]):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    assert contents(open_dataset(root)) == contents(open_dataset(root / "m.csv")) == EXPECTED
    assert len(open_dataset(root / "clips/a.mp4")[0]) == 30


def test_other_datasets_are_not_taken_for_plain_videos(root, v3, tmp_path, capsys):
    (root / "m.csv").write_text(table())
    (tmp_path / "several").mkdir()
    root.rename(tmp_path / "several/set")
    assert cli.main(["inspect", str(tmp_path / "several")]) == 2
    assert f"did you mean {tmp_path}/several/set?" in capsys.readouterr().err
    shutil.rmtree(v3 / "meta")
    shutil.rmtree(v3 / "data")
    with pytest.raises(DatasetError, match="is not a dataset"):
        open_dataset(v3)
