"""Videos from before the first step on, a report that is current, and several runs on one page."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
from forker import until
from PIL import Image

import fastdecode
from kinoloom.data_io import open_dataset, tabletop
from kinoloom.train.cli import main
from kinoloom.train.report import charts, videos

MARKUP = "<img src=x onerror=alert(1)> & go"


def steps_of(project):
    return videos.steps_with_videos(project.run)


def frames_of(path):
    video = fastdecode.VideoReader(path)
    return video.frames(range(len(video))).astype(int)


@pytest.fixture
def prompt(dataset, tmp_path):
    episode = open_dataset(dataset)[0]
    Image.fromarray(episode.frames(episode.cameras[0], [0])[0]).save(tmp_path / "scene.png")
    return f"eval.prompts.mine={{instruction='{MARKUP}', image='{tmp_path / 'scene.png'}'}}"


def playing(page, path):
    """How many videos each row of clips has, once all of them can play."""
    page.goto(path.as_uri())
    until(lambda: page.locator("video").evaluate_all("all => all.every(each => each.readyState >= 2)"))
    assert not page.locator("img[src=x]").count()
    return [count for row in page.locator(".clips tr").all() if (count := row.locator("video").count())]


def test_the_same_clips_are_sampled_from_step_0_on(finished):
    assert steps_of(finished) == [0, 5, 10, 15, 20]
    columns = [videos.read_videos(videos.step_folder(finished.run, step)) for step in (0, 20)]
    for (before, after), final in zip(
        zip(*columns, strict=True), videos.read_videos(finished.run / "samples"), strict=True
    ):
        assert before.key == after.key == final.key and after.note.split(",")[0] == final.note.split(",")[0]
        (early, true), (late, again) = (np.split(frames_of(each.path), 2, axis=2) for each in (before, after))
        assert np.abs(true - again).mean() < 2 < np.abs(early - late).mean()


def test_watching_does_not_change_the_run(finished, project):
    assert main(project.words("eval.videos_every=0")) == 0
    assert (
        not steps_of(project)
        and project.curve() == finished.curve()
        and project.figures() == finished.figures()
    )


@pytest.mark.parametrize("cached", ["true", "false"])
def test_a_prompt_gets_the_video_that_train_sample_makes(project, prompt, tmp_path, monkeypatch, cached):
    written = {}
    for module in ("report.videos", "jobs"):
        monkeypatch.setattr(
            f"kinoloom.train.{module}.write_video",
            lambda path, frames, fps, write=videos.write_video: (
                written.update({path.name: frames}) or write(path, frames, fps)
            ),
        )
    assert main(project.words(prompt, "train.steps=4", f"cache.latents={cached}", "eval.videos=0")) == 0
    assert [path.parent.name[-1] for path in sorted(project.run.glob("samples/*/prompt-mine.mp4"))] == list(
        "01234"
    )
    words = [
        "--image",
        str(tmp_path / "scene.png"),
        "--instruction",
        MARKUP,
        "--out",
        str(tmp_path / "a.mp4"),
    ]
    assert main(["sample", "--run-dir", str(project.run), *words]) == 0
    assert np.abs(written["prompt-mine.mp4"][:, ::12, ::12].astype(int) - written["a.mp4"]).max() <= 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eval.prompts.mine.image=none", "give one with eval.prompts.mine.image"),
        ("eval.prompts.mine.image=gone.png", "gone.png cannot be read as an image"),
        ("eval.prompts.a/b.instruction=go", "cannot name a prompt"),
        ("eval.prompts.mine.instruction=none", "eval.prompts.mine.instruction"),
        ("recipe=wan_world", "remove eval.prompts"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_training(project, prompt, refused, setting, message):
    assert message in refused(project.words(prompt, setting)) and not project.logged()


def test_ranks_make_the_same_videos_and_send_none(finished, project, forker):
    small = """
from kinoloom.train.distributed.world import World
import pickle

def gather(world, value, gather=World.gather):
    assert len(pickle.dumps(value)) < 5 * 16 * 16 * 3
    return gather(world, value)

World.gather = gather
"""
    ranks = forker.ranks(3, project.words(), last_first=small)
    assert [each.wait() for each in ranks] == [0] * 3, [each.output for each in ranks]
    paths = sorted(path.relative_to(finished.run) for path in finished.run.rglob("*.mp4"))
    assert len(paths) == 12 and not list(project.run.glob(".video*"))
    for path in paths:
        assert np.abs(frames_of(project.run / path) - frames_of(finished.run / path)).mean() < 0.5


def test_the_report_is_current_while_the_run_goes_on(project, forker):
    report = project.run / "report.html"
    words = project.words("train.steps=100000", "eval.videos_every=0", "checkpoint.every=0")
    run = forker.start(
        words, first="from kinoloom.train.report import run; run._REFRESH_S, run._REFRESH_SHARE = 0.6, 1"
    )

    def step():
        return int(re.search(r"after ([\d,]+) steps", report.read_text())[1].replace(",", ""))

    until(lambda: report.exists() and step() > 2, run)
    seen = step()
    assert 'http-equiv="refresh"' in report.read_text() and "<polyline" in report.read_text()
    until(lambda: step() > seen, run)
    run.signal(signal.SIGTERM)
    assert run.wait() == 0 and [step()] == project.saved()
    assert 'http-equiv="refresh"' not in report.read_text() and "Stopped" in report.read_text()


def test_a_resume_forgets_the_videos_of_steps_that_it_takes_again(finished, project):
    shutil.copytree(finished.run, project.run)
    for step in (18, 20):
        shutil.rmtree(project.run / f"checkpoints/step-{step:08d}")
    assert main(project.words("eval.videos_every=7")) == 0
    assert steps_of(project) == [0, 5, 10, 14, 20]


def test_the_pages_play_in_a_browser(finished, project, prompt, page, tmp_path):
    assert main(project.words(prompt, "train.steps=2")) == 0
    assert playing(page, project.run / "report.html") == [3, 3, 3]
    assert MARKUP in page.inner_text(".clips") and "step 0" in page.inner_text(".clips")
    assert main(["compare", str(finished.run), str(project.run), "--out", str(tmp_path / "both.html")]) == 0
    assert playing(page, tmp_path / "both.html") == [2, 2, 1]


def test_compare_shows_what_differs_and_pairs_only_the_same_clips(finished, project, tmp_path):
    tabletop.generate(tmp_path / "other", 8, size=32, seed=1)
    runs = {"wide": ["data.size=[16, 32]", "optim.lr=0.02"], "other": [f"data.path={tmp_path / 'other'}"]}
    for name, settings in runs.items():
        assert main(project.words(f"run.dir={tmp_path / name}", "train.steps=2", *settings)) == 0
    shutil.copytree(finished.run, tmp_path / "first")
    folders = [str(tmp_path / name) for name in ("first", *runs)]
    assert main(["compare", *folders, "--out", str(tmp_path / "all.html")]) == 0
    text = (tmp_path / "all.html").read_text()
    settings, figures, curves, clips = text.split("<h2>")[1:]
    assert set(re.findall("<code>(.*?)</code>", settings)) == {
        "cache.dir",
        "data.path",
        "data.size",
        "train.steps",
        "optim.lr",
    }
    assert "<td>0.01</td><td>0.02</td><td>0.01</td>" in settings
    psnr = [json.loads((tmp_path / name / "eval.json").read_text())["psnr"] for name in ("first", *runs)]
    assert "".join(f"<td>{each:.4g}</td>" for each in psnr) in figures
    assert curves.split("</svg>")[0].count("<polyline") == 3
    assert [row.count("<video") for row in clips.split("<tr>") if "<video" in row] == [2, 2, 1, 1]


def test_compare_replaces_only_its_own_page(finished, tmp_path, refused):
    words = ["compare", str(finished.run), "--out", str(tmp_path / "page.html")]
    assert main(words) == main(words) == 0
    (tmp_path / "page.html").write_text("mine")
    assert "--overwrite" in refused(words) and (tmp_path / "page.html").read_text() == "mine"
    assert main([*words, "--overwrite"]) == 0
    assert "given twice" in refused([*words[:2], *words[1:]])
    assert "is not a run folder" in refused(["compare", tmp_path])


@pytest.mark.parametrize("values", [[-3.0, -1.0], [-3.0, 2.0], [-3.0, 0.0], [0.0, 0.0], [1.0, 2.0]])
def test_a_measure_of_any_sign_is_drawn_inside_its_chart(values):
    rows = [{"step": step, "reward": value} for step, value in enumerate(values, 1)]
    ((_, points),) = charts.chart("Reward", {"": (rows, "reward")}).lines
    assert len(points) == 2
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in points)
