"""Each figure, and each rate, says or follows what was really done."""

import html
import json

import pytest

from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.loop.optim import learning_rate


def records(run):
    return [json.loads(line) for line in (run / "evaluations.jsonl").read_text().splitlines()]


def page(run):
    return html.unescape((run / "report.html").read_text())


def test_a_later_evaluation_leaves_the_earlier_one(project, tmp_path):
    settings = "encoder={width=8, dilations=[1], stride=4, keypoints=2}", "head={width=8, depth=1}"
    settings += (
        "rollout={episodes=3, max_steps=2}",
        "eval={clips=4, videos=0}",
        "train={steps=1, batch_size=2}",
    )
    dataset = json.dumps(str(load_config(project.config).data.path))
    project.config.write_text(f'recipe="visuomotor"\nrun.dir="run"\ndata={{path={dataset}, size=[16, 16]}}')
    assert main(project.words(*settings, f"cache.dir={tmp_path / 'cache'}")) == 0
    before = project.figures()
    assert main(["eval", "--run-dir", str(project.run), "--set=rollout.episodes=1"]) == 0

    first, second = records(project.run)
    assert {"step": 1, **first["figures"]} == before and {"step": 1, **second["figures"]} == project.figures()
    for record, episodes in ((first, 3), (second, 1)):
        assert record["step"] == 1 and record["counts"]["held_out_samples"] == 4
        assert record["counts"]["episodes"] == record["settings"]["rollout.episodes"] == episodes
        assert len(record["tables"]["episodes"]) == episodes
    assert (first["changed"], second["changed"]) == ({}, {"rollout.episodes": 1})
    table = page(project.run).partition('id="evaluations"')[2].partition("</table>")[0]
    assert table.count("<tr>") == 3 and "rollout.episodes = 1" in table
    assert main(["compare", str(project.run), "--out", str(tmp_path / "compare.html")]) == 0


def test_the_result_of_a_run_without_records_is_kept_and_a_damaged_record_is_not_shown(toys):
    toy = toys("a")
    assert main(toy.words("train.steps=1")) == 0
    (log := toy.run / "evaluations.jsonl").unlink()
    (toy.run / "eval.json").write_text('{"step": 1, "again": 0.7812}')
    assert main(["eval", *toy.words()]) == 0
    assert [each["figures"]["again"] for each in records(toy.run)] == [0.7812, toy.figures()["again"]]
    assert "0.7812" in page(toy.run)
    log.write_text(log.read_text().replace("0.7812", "0.9812") + '{"version": 1, "st')
    assert main(["eval", *toy.words("ema.decay=0")]) == 0
    assert "0.9812" not in page(toy.run) and "<td>ema.decay = 0.0</td>" in page(toy.run)


def test_the_report_states_the_settings_that_were_used(toys, tmp_path):
    toy, other = toys("a"), toys("b")
    assert main(toy.words("train.steps=4")) == main(other.words("train.steps=4")) == 0
    for command in ([], ["eval"]):
        assert main([*command, *toy.words("train.steps=4", "optim.lr=0.125")]) == 0
        assert "\nlr = 0.03\n" in page(toy.run) and "lr = 0.125" not in page(toy.run)
    assert "0.125" not in json.dumps([each["settings"] for each in records(toy.run)])

    assert main(toy.words("train.steps=8", "optim.lr=0.125")) == main(toy.words("optim.lr=0.125")) == 0
    assert main(["compare", str(toy.run), str(other.run), "--out", str(tmp_path / "report.html")]) == 0
    assert "\nlr = 0.125\n" in page(toy.run)
    for folder in (toy.run, tmp_path):
        assert "after step 4, optim.lr was 0.03 and is now 0.125" in page(folder)


def test_the_rate_follows_the_samples_seen_when_the_batch_changes(toys, monkeypatch):
    monkeypatch.setattr("toy_recipe.Samples.__len__", lambda _: 20, raising=False)
    toy, schedule = toys("a"), ("optim={lr=0.01, decay_epochs=1}", "checkpoint.every=0")
    assert main(toy.words(*schedule, "train={steps=3, batch_size=10}")) == 0
    assert main(toy.words(*schedule, "train={steps=9, batch_size=2}")) == 0
    assert list(toy.curve("lr").values()) == pytest.approx([1e-2] * 2 + [1e-3] * 6 + [1e-4])


def test_a_warm_up_by_epochs_neither_begins_again_nor_jumps(toys):
    config = load_config(toys("a").config, ["optim={lr=1, warmup_epochs=2}", "train.batch_size=2"])
    rates = [learning_rate(config, step, 20, seen) for step, seen in ((3, 20), (4, 22), (12, 38), (5, 40))]
    assert rates == pytest.approx([22 / 40, 24 / 40, 1, 1])
