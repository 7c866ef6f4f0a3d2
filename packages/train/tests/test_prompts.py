"""`train sample --prompts`: a video for each row of a table."""

import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

from kinoloom.train import TrainError, sample_prompts
from kinoloom.train.cli import main
from kinoloom.train.prompts import folder, job
from kinoloom.train.prompts.table import read_table
from kinoloom.train.recipes.wan import videos

MARKUP = '<img src=x onerror="document.title=1"> & </figcaption>'
PROMPTS = ["go left", "reach the red block, slowly", MARKUP, "go left", "stop", "go left", "go up"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Rows 0 and 3 are equal. The batches hold three rows each, and the last is not full."""
    monkeypatch.setattr(videos, "_LARGEST_BATCH", 3)
    (tmp_path / "pictures").mkdir()
    for number, size in enumerate([(16, 16), (40, 20), (21, 33)]):
        pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "pictures" / f"{number}.png")
    quoted = [prompt.replace('"', '""') for prompt in PROMPTS]
    rows = [f'"{prompt}",pictures/{number % 3}.png\n' for number, prompt in enumerate(quoted)]
    (path := tmp_path / "prompts.csv").write_text("".join(["prompt,image\n", *rows]))
    return path


def words(run, table, out, *more):
    return [str(word) for word in ("sample", "--run-dir", run, "--prompts", table, "--out", out, *more)]


def contents(out):
    return {path.name: path.read_bytes() for path in sorted(out.glob("*.mp4"))}


def test_each_row_gets_the_video_of_its_own_command(finished, table, tmp_path, monkeypatch):
    made = {}
    for module in ("kinoloom.train.jobs", job.__name__):
        monkeypatch.setattr(f"{module}.write_video", lambda path, video, fps: made.update({path.stem: video}))
    assert main(words(finished.run, table, tmp_path / "out", "--seed=5", "--step=6")) == 0
    for number, seed in ((1, 5), (3, 6), (6, 5)):
        single = ["sample", f"--run-dir={finished.run}", f"--out={tmp_path / 'one.mp4'}", "--step=6"]
        single += [f"--instruction={PROMPTS[number]}", f"--image={tmp_path}/pictures/{number % 3}.png"]
        assert main([*single, f"--seed={seed}"]) == 0
        differences = np.abs(made[f"{number:05d}"] - made["one"].astype(int))
        assert differences.max() <= 1 and differences.mean() < 0.001
    assert np.abs(made["00000"] - made["00003"].astype(int)).mean() > 1


def test_ranks_a_resume_and_python_give_the_same_files(finished, table, tmp_path, forker, monkeypatch):
    monkeypatch.undo()  # Other processes have batches of the usual size.
    forker.run(2, words(finished.run, many := repeated(table, 5), tmp_path / "ranks"))
    assert main(words(finished.run, many, alone := tmp_path / "alone")) == 0
    assert contents(tmp_path / "ranks") == contents(alone) and len(set(contents(alone).values())) == 35

    rows = [{"prompt": it, "image": tmp_path / f"pictures/{n % 3}.png"} for n, it in enumerate(PROMPTS)] * 5
    paths = sample_prompts(finished.run, rows[:18], out := tmp_path / "python")
    paths[4].unlink(), paths[17].write_bytes(b""), (out / ".00018.partial-0a.mp4").write_bytes(b"half")
    kept = paths[5].stat()
    assert sample_prompts(finished.run, rows, out) == sorted(out.glob("*.mp4"))
    assert contents(out) == contents(alone) and paths[5].stat().st_ino == kept.st_ino


def repeated(table, times):
    header, *rows = table.read_text().splitlines(keepends=True)
    (path := table.with_name("many.csv")).write_text("".join([header, *rows * times]))
    return path


def test_no_video_is_replaced_or_mixed_with_others_unasked(finished, table, tmp_path, refused):
    command = words(finished.run, table, out := tmp_path / "out")
    out.mkdir(), (out / "index.html").write_text("mine")
    assert "index.html exists" in refused(command) and (out / "index.html").read_text() == "mine"
    assert main([*command, "--overwrite"]) == 0
    before = contents(out)
    assert "--step was 20 and is now 6" in refused([*command, "--step=6"])
    assert "sampling.steps was 3 and is now 2" in refused([*command, "--set=sampling.steps=2"])
    shutil.copy(tmp_path / "pictures/0.png", tmp_path / "pictures/2.png")
    assert "00002.mp4 has changed" in refused(command)
    (tmp_path / "pictures/2.png").write_text("no picture")
    assert "prompts.csv, line 4" in refused([*command, "--overwrite"]) and contents(out) == before
    shutil.copy(tmp_path / "pictures/0.png", tmp_path / "pictures/2.png")
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:5]))
    assert main([*command, "--overwrite"]) == 0
    assert [before[name] == video for name, video in contents(out).items()] == [True, True, False, True]
    with av.open(str(out / "00002.mp4")) as container:
        assert sum(1 for _ in container.decode(video=0)) == 5
    listed = json.loads((out / "sampled.json").read_text())["videos"]
    assert [(each["prompt"], each["seed"]) for each in listed] == list(
        zip(PROMPTS, (0, 0, 0, 1), strict=False)
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("prompt,image\n", "holds no prompt"),
        ("words,image\ngo,pictures/0.png\n", "no column named prompt"),
        ("prompt\ngo\n", "line 2: this run needs its image"),
        ("prompt,image\ngo,pictures/0.png\ngo,lost.png\n", "line 3: its image"),
        ("prompt,image,seed\ngo,pictures/0.png,1.000\n", "line 2: its seed"),
        ("prompt,image\ngo, then stop,pictures/0.png\n", "quotation marks"),
    ],
)
def test_a_bad_table_is_refused_before_any_video(finished, table, tmp_path, refused, rows, message):
    table.write_text(rows)
    assert message in refused(words(finished.run, table, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_tables_as_people_save_them(tmp_path):
    forms = {
        "excel.csv": "\ufeffMy prompts;\r\n\r\nPrompt ;SEED\r\ngo, left;7.0\r\n;\r\nstop;\r\n",
        "lines.jsonl": '{"caption": "go, left", "seed": 7}\n{"caption": "stop", "seed": null}\n',
        "tabs.txt": "prompt\tseed\ngo, left\t7\nstop\t\n",
    }
    for name, text in forms.items():
        (tmp_path / name).write_text(text, newline="")
        rows = read_table(tmp_path / name, 3).rows
        assert [(row.prompt, row.seed) for row in rows] == [("go, left", 7), ("stop", 3)], name
    (tmp_path / "lines.txt").write_text('go, left\r\n\r\n"stop" it\r\n', "utf-16", newline="")
    assert [row.prompt for row in read_table(tmp_path / "lines.txt", 0).rows] == ["go, left", '"stop" it']
    assert read_table([{"prompt": "go", "image": "a.png", "style": "x"}], 0).given(()).unused == [
        "style",
        "image",
    ]
    with pytest.raises(TrainError, match="list of rows"):
        read_table({"prompt": "go"}, 0)
    with pytest.raises(TrainError, match="more than 100,000 rows"):
        read_table(iter(lambda: "go", None), 0)


def test_the_page_plays_the_videos_and_shows_text_as_text(finished, table, tmp_path, page, monkeypatch):
    monkeypatch.setattr(folder, "_PER_PAGE", 4)
    assert main(words(finished.run, table, tmp_path / "out")) == 0
    page.goto((tmp_path / "out" / "index.html").as_uri())
    assert page.locator("figcaption").all_text_contents() == PROMPTS[:4] and not page.locator("img").count()
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(v => v.videoWidth === 16)")
    page.get_by_role("link", name="2", exact=True).click()
    page.wait_for_url("**/page-2.html")
    assert page.locator("figcaption").all_text_contents() == PROMPTS[4:]
