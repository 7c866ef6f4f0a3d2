"""Runs in one process."""

import base64
import json
import pickle
import re
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from kinoloom import norm_stats
from kinoloom.data_io import LeRobotWriter, open_dataset, tabletop
from kinoloom.train import load_config
from kinoloom.train.cli import main


def frames_of(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.fixture
def copy(finished, project):
    shutil.copytree(finished.run, project.run)
    return project


def test_a_run_learns_and_fills_its_folder(finished):
    assert list(finished.curve()) == list(range(1, 21))
    held_out = finished.curve("held_out_loss")
    assert list(held_out) == [1, 8, 16, 20] and held_out[1] > held_out[8] > held_out[20]
    rates = finished.curve("lr")
    assert [rates[step] for step in (1, 3, 10, 20)] == pytest.approx([1e-2 / 3, 1e-2, 1e-2, 1e-2 / 11])
    assert all(0 < share < 1 for share in finished.curve("data_wait").values())
    assert {"instruction_accuracy", "shuffled_accuracy", "psnr", "psnr_repeat_first"} < set(
        finished.figures()
    )
    assert [path.name[-2:] for path in sorted(finished.run.glob("checkpoints/*"))] == ["06", "12", "18", "20"]
    assert load_config(finished.run / "config.toml") == load_config(finished.config)


def test_the_report_holds_its_videos_and_names_no_other_file(finished):
    page = (finished.run / "report.html").read_text()
    assert all(target.startswith("data:") for target in re.findall(r'(?:src|href)="([^"]*)"', page))
    embedded = [base64.b64decode(text) for text in re.findall(r'data:video/mp4;base64,([^"]*)', page)]
    assert sorted(embedded) == sorted(path.read_bytes() for path in finished.run.glob("samples/**/*.mp4"))
    assert len(embedded) == 2 * 5 + 2 and page.count("<polyline") >= 6


def test_an_instruction_stays_text_in_the_report(project, tmp_path):
    with LeRobotWriter(tmp_path / "other", 10) as writer:
        for _ in range(2):
            writer.add_episode("<script>go()</script>", {}, {"top": np.zeros((5, 16, 16, 3), np.uint8)})
    assert main(project.words(f"data.path={tmp_path / 'other'}", "train.steps=1")) == 0
    page = (project.run / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;go()" in page
    assert "instruction_accuracy" not in project.figures()


@pytest.mark.parametrize("setting", ["train.accumulation=3", "data.workers=2", "cache.frames_gb=0"])
def test_how_the_batch_is_made_does_not_change_the_losses(finished, project, setting):
    assert main(project.words(setting)) == 0
    assert project.curve() == pytest.approx(finished.curve(), abs=1e-5)


def test_bfloat16_stays_close_and_another_seed_does_not(finished, project):
    assert main(project.words("train.precision=bfloat16")) == 0
    assert finished.curve() != project.curve() == pytest.approx(finished.curve(), abs=0.02)
    shutil.rmtree(project.run)
    assert main(project.words("run.seed=1")) == 0
    assert project.curve() != pytest.approx(finished.curve(), abs=0.02)


def test_resuming_repeats_the_lost_steps_exactly(finished, copy):
    shutil.rmtree(copy.run / "checkpoints/step-00000020")
    (copy.run / "checkpoints/step-00000018").rename(copy.run / "checkpoints/.step-00000018.partial")
    log = copy.run / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-25])
    assert main(copy.words("checkpoint.keep=2")) == 0
    assert [row["loss"] for row in copy.metrics()] == list(finished.curve().values())
    assert copy.metrics()[:12] == finished.metrics()[:12] and copy.figures() == finished.figures()
    assert sorted(path.name for path in (copy.run / "checkpoints").iterdir()) == [
        "step-00000018",
        "step-00000020",
    ]


def test_eval_repeats_the_figures_of_a_moved_run(finished, copy):
    (copy.run / "eval.json").unlink()
    assert main(["eval", "--run-dir", str(copy.run)]) == 0
    assert copy.figures() == finished.figures()
    assert main(["eval", *copy.words("sampling.solver=euler")]) == 0
    assert copy.figures()["psnr"] != finished.figures()["psnr"]


def test_sample_starts_from_the_image_and_needs_no_dataset(finished, dataset, tmp_path, refused):
    episode = open_dataset(dataset)[0]
    Image.fromarray(episode.frames(episode.cameras[0], [0])[0]).save(tmp_path / "scene.png")
    Image.new("RGBA", (90, 50), "white").save(tmp_path / "white.png")

    def words(image, seed=0):
        return [
            *["sample", "--run-dir", str(finished.run), "--set", "data.path=gone", "--seed", str(seed)],
            *[
                "--image",
                str(tmp_path / image),
                "--instruction",
                episode.task,
                "--out",
                str(tmp_path / "a.mp4"),
                "--overwrite",
            ],
        ]

    def sampled(*arguments):
        assert main(words(*arguments)) == 0
        return frames_of(tmp_path / "a.mp4")

    scene = sampled("scene.png")
    assert scene.shape == (5, 16, 16, 3)
    assert np.array_equal(scene, sampled("scene.png")) and not np.array_equal(scene, sampled("scene.png", 1))
    assert scene[0].mean() < 100 and sampled("white.png")[0].mean() > 200
    assert "a.mp4 cannot be read as an image" in refused(words("a.mp4"))


def test_the_tabletop_is_generated_once(project, capsys):
    words = project.words("data.path=none", "data.tabletop.episodes=3", "train.steps=1")
    for expected in (True, False):
        assert main(words) == 0
        assert ("generating" in capsys.readouterr().err) == expected


def test_every_checkpoint_holds_the_statistics_of_the_dataset(finished, dataset):
    actions = np.concatenate([episode.actions for episode in open_dataset(dataset)]).astype(np.float64)
    files = list(finished.run.glob("checkpoints/*/assets/norm_stats.json"))
    assert len(files) == 4
    for path in files:
        stats = norm_stats.load(path)
        assert set(stats) == {"action", "observation.state"} and stats["action"].count == len(actions)
        np.testing.assert_allclose(stats["action"].q99, np.quantile(actions, 0.99, axis=0), rtol=1e-12)
        np.testing.assert_allclose(stats["action"].std, actions.std(0), rtol=1e-9)


def test_statistics_are_computed_again_only_for_changed_data(project, tmp_path, capsys, refused):
    def rewrite(value):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        with LeRobotWriter(tmp_path / "data", 10) as writer:
            writer.add_episode("", {"action": np.full(5, value)}, {"top": np.zeros((5, 16, 16, 3), np.uint8)})

    def words(run, *more):
        return project.words(
            f"data.path={tmp_path / 'data'}", f"run.dir={tmp_path / run}", "train.steps=1", *more
        )

    def mean_and_whether_computed(run):
        assert main(words(run)) == 0
        stats = norm_stats.load(tmp_path / run / "checkpoints/step-00000001/assets/norm_stats.json")
        return stats["action"].mean.item(), "computing the statistics" in capsys.readouterr().err

    rewrite(1.0)
    assert [mean_and_whether_computed(run) for run in "ab"] == [(1, True), (1, False)]
    rewrite(2.0)
    assert mean_and_whether_computed("c") == (2, True)
    rewrite(np.nan)
    assert "episode 0" in refused(words("d"))
    assert main(words("d", "data.statistics=false")) == 0


def test_a_changed_run_is_refused_and_left_alone(finished, copy, refused):
    message = refused(copy.words("model.dim=48", "data.frames=7"))
    assert "model.dim was 24 and is now 48" in message and "data.frames was 5" in message
    assert copy.metrics() == finished.metrics()
    assert load_config(copy.run / "config.toml").model.dim == 24


def test_a_dataset_may_move_but_not_change(copy, dataset, tmp_path, refused):
    tabletop.generate(tmp_path / "other", 8, size=32, seed=1)
    assert "does not hold the episodes" in refused(copy.words(f"data.path={tmp_path / 'other'}"))
    assert "use at most 0.25" in refused(["eval", *copy.words("data.held_out=0.9")])
    assert (
        main(copy.words(f"data.path={shutil.copytree(dataset, tmp_path / 'moved')}", "train.steps=21")) == 0
    )
    assert list(copy.curve()) == list(range(1, 22))


def test_a_finished_run_keeps_its_record(copy, capsys):
    assert main(copy.words("optim.lr=0.5")) == 0
    assert "has finished" in capsys.readouterr().err
    assert load_config(copy.run / "config.toml").optim.lr == 0.01


def test_another_folders_files_are_not_replaced(project, refused):
    (project.run / "checkpoints").mkdir(parents=True)
    (project.run / "config.toml").write_text("mine")
    assert "would replace its config.toml" in refused(project.words())
    assert "holds no checkpoint" in refused(["eval", *project.words()])


def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(project, refused):
    diverging = project.words("optim.lr=1e6", "optim.weight_decay=1000", "checkpoint.every=5")
    assert "lower optim.lr" in refused(diverging, status=1)
    assert np.isfinite(list(project.curve().values())).all() and not list(project.run.glob("checkpoints/*"))


@pytest.mark.parametrize("part", ["tensors/*.distcp", "assets/codec.safetensors", "checkpoint.json"])
def test_a_cut_checkpoint_is_named(copy, refused, part):
    (path,) = copy.run.glob(f"checkpoints/step-00000020/{part}")
    path.write_bytes(path.read_bytes()[:50])
    assert "step-00000020 is damaged" in refused(["eval", *copy.words()])


def test_a_checkpoint_cannot_run_code(copy, tmp_path, refused):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    checkpoint = copy.run / "checkpoints/step-00000020"
    (checkpoint / "tensors/.metadata").write_bytes(pickle.dumps(Touch()))
    state = json.loads((checkpoint / "checkpoint.json").read_text())
    del state["files"], state["checksum"]  # Whoever makes such a file can do this too.
    (checkpoint / "checkpoint.json").write_text(json.dumps(state))
    assert "not plain data" in refused(["eval", "--run-dir", copy.run])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.path=/no/such/folder", "/no/such/folder does not exist"),
        ("data.path=.", "is not a dataset"),
        ("train.stpes=1", "did you mean train.steps?"),
        ("train.accumulation=4", "use at least 8"),
    ],
)
def test_mistakes_are_reported_before_torch_is_imported(project, setting, message):
    code = "import sys; sys.modules['torch'] = None; from kinoloom.train.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *project.words(setting), "--nproc", "2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=project.config.parent)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and message in line and not project.run.exists()
