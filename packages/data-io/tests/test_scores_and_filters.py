"""`episodes score`, and choosing episodes by any column."""

import csv
import json

import av
import numpy as np
import pytest
from takes import write_demos, write_videos

import fastdecode
from kinoloom.data_io import DatasetError, filter_episodes, open_dataset, score_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.identity import episode_names, recording_keys


def shot(seed, count, speed=1):
    """A pan over coloured blocks."""
    scene = (
        np.random.default_rng(seed).integers(256, size=(4, 40, 3), dtype=np.uint8).repeat(12, 0).repeat(12, 1)
    )
    return np.stack([scene[:, speed * step :][:, :64] for step in range(count)])


def encode(path, frames, settings="scenecut=0:b-adapt=0"):
    with av.open(str(path), "w") as out:
        stream = out.add_stream("libx264", rate=20, options={"x264-params": settings})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        out.mux(stream.encode())
    return path


def names(dataset):
    return [episode.name.removesuffix(".mp4") for episode in dataset]


def listed(folder, text):
    (path := folder / "list.toml").write_text(f"[[source]]\n{text}")
    return open_dataset(path)


@pytest.mark.parametrize("settings", ["scenecut=0:b-adapt=0", "bframes=0", "min-keyint=2"])
def test_cuts_are_found_to_the_frame_and_flashes_are_none(tmp_path, settings):
    frames = np.concatenate([shot(0, 21), shot(1, 18, 3), shot(2, 23, 0), shot(3, 210, 1)])
    frames[[100, 132, 133]] = 255
    (score,) = score_dataset(open_dataset(encode(tmp_path / "a.mp4", frames, settings)))
    assert score.cuts == (21, 39, 62)


def test_skimming_saves_frames_and_spoils_no_later_reading(tmp_path):
    video = fastdecode.VideoReader(path := encode(tmp_path / "a.mp4", shot(0, 40), "b-adapt=0:crf=35"))
    with av.open(str(path)) as file:
        true = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode()])
    with av.open(str(path)) as file:
        file.streams.video[0].codec_context.skip_frame = "NONREF"
        needed = [round(frame.time * 20) for frame in file.decode()]
    assert np.flatnonzero(~np.array(video.disposable(range(40)))).tolist() == needed and len(needed) < 25
    assert 0 < abs(video.frames(range(20), rough=True).astype(int) - true[:20]).mean() < 8
    assert np.array_equal(video.frames(range(20, 40)), true[20:])


def test_scores_filter_still_cut_and_dark_clips(tmp_path, capsys):
    (root := tmp_path / "clips").mkdir()
    clips = {"cut": np.concatenate([shot(0, 15), shot(1, 15)]), "dark": shot(2, 30) // 8, "pan": shot(3, 30)}
    for name, frames in (clips | {"still": shot(4, 30, 0)}).items():
        encode(root / f"{name}.mp4", frames)
    (root / "torn.mp4").write_bytes(b"no video")
    assert main(["score", str(root), "--out", str(root / "scores.csv")]) == 2
    table = tmp_path / "scores.csv"
    assert main(["score", str(root), "--out", str(table), "--workers", "1"]) == 0
    assert "torn.mp4" in capsys.readouterr().err
    cut, _, pan, still, torn = csv.DictReader(table.read_text().splitlines())
    assert (cut["cuts"], cut["cut_steps"], pan["cuts"], torn["motion"]) == ("1", "15", "0", "")
    true = clips["pan"].astype(float)
    assert float(pan["brightness"]) == pytest.approx((true @ [0.299, 0.587, 0.114]).mean(), abs=2)
    assert float(pan["motion"]) == pytest.approx(abs(true[5:] - true[:-5]).mean(), rel=0.2)
    assert float(still["motion"]) < 0.3

    text = 'path = "clips"\nscores = "scores.csv"\nwhere = ["motion > 0.5", "cuts == 0", "brightness >= 40"]'
    kept = listed(tmp_path, text)
    assert names(kept) == ["pan"] and "4 of 5" in kept.notes[-1]
    assert recording_keys(kept)[0] == recording_keys(open_dataset(root))[2]
    encode(root / "pan.mp4", shot(5, 30, 0))
    with pytest.raises(DatasetError, match="score that again"):
        listed(tmp_path, text)


ROWS = [
    {"video_path": "000.mp4", "caption": "a Red cup", "Aesthetic Score": 5.5, "source": "web", "ok": True},
    {"video_path": "001.mp4", "caption": "a dog", "Aesthetic Score": -1, "source": "lab", "ok": False},
    {"video_path": "002.mp4", "caption": "a cat", "Aesthetic Score": None, "source": "Lab 2", "ok": True},
    {"video_path": "003.mp4", "caption": "red sky", "Aesthetic Score": 7, "source": "", "ok": True},
]


@pytest.fixture(params=["jsonl", "csv"])
def manifest(request, tmp_path):
    root = write_videos(tmp_path / "clips", range(4))
    lines = [json.dumps(row) for row in ROWS]
    if request.param == "csv":  # As a spreadsheet in Germany saves it.
        cells = [
            [str(cell).replace("5.5", "5,5").replace("None", "") for cell in row.values()] for row in ROWS
        ]
        lines = ["\ufeffMy clips", *(";".join(each) + "\r" for each in (ROWS[0], *cells))]
    (root / f"metadata.{request.param}").write_text("\n".join(lines))
    return open_dataset(root)


def test_any_column_of_a_manifest_filters(manifest):
    for condition, kept in {
        "aesthetic_score>=5.5": [0, 3],
        "Aesthetic Score != 7": [0, 1],
        "aesthetic_score < 0": [1],
        "source = LAB": [1],
        "source not in [web, 'lab 2']": [1, 3],
        'source != ""': [0, 1, 2],
        "ok == true": [0, 2, 3],
        "task contains red": [0, 3],
        "caption not contains 'red c'": [1, 2, 3],
        "episode in [1, 2]": [1, 2],
        "seconds < 1": [0, 1, 2, 3],
        "height == 16": [0, 1, 2, 3],
    }.items():
        assert episode_names(filter_episodes(manifest, [condition])) == [f"00{n}.mp4" for n in kept], (
            condition
        )


def test_a_wrong_condition_gets_one_clear_message(manifest, tmp_path):
    for condition, message in {
        "aestetic score > 1": "did you mean Aesthetic Score",
        "motion > 1": "run `episodes score`",
        "source > 1": "episode 0 has 'web', which is no number",
        "steps == many": "with a number",
        "ok == true and steps > 1": "is no condition",
        f"__import__('os').mkdir('{tmp_path}/ran') == 0": "has no column",
        "steps > 100": "none of the 4 episodes",
    }.items():
        with pytest.raises(DatasetError, match=message):
            filter_episodes(manifest, [condition])
    assert not (tmp_path / "ran").exists()


def test_a_list_filters_by_its_source_s_numbers_and_can_be_filtered_again(manifest, tmp_path):
    (tmp_path / "mine.csv").write_text("name,rank\n003.mp4,1\n000.mp4,2\n002.mp4,3\n")
    text = 'path = "clips"\nscores = "mine.csv"\nwhere = "rank < 9"\ndrop = [2]\nepisodes.3 = { stop = 4 }'
    kept = listed(tmp_path, text)
    assert (names(kept), kept.lengths.tolist()) == (["000", "003"], [6, 4])
    assert names(filter_episodes(kept, ["aesthetic_score > 6"])) == ["003"]


def test_columns_of_steps_filter_by_a_summary(tmp_path):
    dataset = open_dataset(write_demos(tmp_path / "demos.hdf5", range(5)))
    assert names(filter_episodes(dataset, ["max(actions) >= 3"])) == ["demo_3", "demo_4"]
    with pytest.raises(DatasetError, match=r"such as max\(actions\)"):
        filter_episodes(dataset, ["actions > 3"])


def test_each_clip_of_panda_has_its_own_entry_of_a_row(tmp_path):
    with (table := tmp_path / "panda70m_testing.csv").open("w") as file:
        times = [["0:00:01.000", "0:00:02.000"], ["0:00:03.000", "0:00:04.000"]]
        header = ["videoID", "url", "timestamp", "caption", "matching_score"]
        csv.writer(file).writerows([header, ["x", "u", times, ["a", "b"], [0.4, 0.5]]])
    assert [each.task for each in filter_episodes(open_dataset(table), ["matching_score > 0.43"])] == ["b"]


def test_wordings_that_differ_in_a_column_must_be_taken_apart(tmp_path):
    root = write_videos(tmp_path / "clips", range(2))
    (root / "metadata.csv").write_text(
        "video,caption,score\n000.mp4,a cup,9\n000.mp4,a dog,1\n001.mp4,a cat,8\n"
    )
    assert names(filter_episodes(open_dataset(root), ["task != 'a dog'"])) == ["001"]
    with pytest.raises(DatasetError, match='wordings = "apart"'):
        filter_episodes(open_dataset(root), ["score > 5"])
    kept = listed(tmp_path, 'path = "clips"\nwordings = "apart"\nwhere = ["score > 5"]')
    assert [episode.wordings for episode in kept] == [["a cup"], ["a cat"]]
