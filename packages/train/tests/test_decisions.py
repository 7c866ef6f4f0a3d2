"""A run keeps the defaults, the episodes and the rules that it began with."""

import shutil
import tomllib
from dataclasses import replace

import pytest
import tomli_w

from kinoloom.data_io import catalogue
from kinoloom.train import TrainError, load_config
from kinoloom.train.cli import main
from kinoloom.train.config import loading, versions
from kinoloom.train.data import sources


def without_the_last_checkpoint(project):
    shutil.rmtree(max(project.run.glob("checkpoints/step-*")))


def test_a_run_keeps_a_default_that_a_later_release_changes(project, monkeypatch):
    assert main(project.words("train.steps=8", "optim.betas=[0.5, 0.6]")) == 0
    unbroken = project.curve()
    # As if those had been the defaults, and the next release had today's.
    monkeypatch.setitem(versions._EARLIER_DEFAULTS, versions.CONFIG_VERSION, {"optim.betas": [0.5, 0.6]})
    following = versions.CONFIG_VERSION + 1
    for module in (versions, loading):
        monkeypatch.setattr(module, "CONFIG_VERSION", following)
    for _ in range(2):
        without_the_last_checkpoint(project)
        assert main(project.words("train.steps=8")) == 0
        assert project.curve() == unbroken
    assert load_config(project.config, ["run.dir=new"]).optim.betas == (0.9, 0.95)
    assert load_config(project.config, ["optim.betas=[0.1, 0.2]"]).optim.betas == (0.1, 0.2)


def test_a_stored_config_that_states_no_version_has_the_first_defaults(finished, project, tmp_path):
    shutil.copytree(finished.run, project.run)
    for path in project.run.rglob("config.toml"):
        tree = tomllib.loads(path.read_text())
        del tree["version"], tree["data"]["tabletop"]["quality"]
        path.write_text(tomli_w.dumps(tree))
    for path in (project.config, project.run / "config.toml"):
        config = load_config(path)
        assert (config.version, config.data.tabletop.quality, config.eval.videos_every) == (1, "compact", 0)

    (tmp_path / "mine/checkpoints").mkdir(parents=True)
    mine = load_config(shutil.copy(project.config, tmp_path / "mine/config.toml"))
    assert (mine.version, mine.data.tabletop.quality) == (versions.CONFIG_VERSION, "lossless")


@pytest.mark.parametrize(
    ("version", "message"), [("99", "upgrade kinoloom-train"), ("0", "use 1 to"), ("x", "use 1 to")]
)
def test_a_version_that_does_not_exist_is_refused(project, version, message):
    with pytest.raises(TrainError, match=message):
        load_config(project.config, [f"version={version}"])


def test_the_sides_are_stored_and_not_derived_again(finished, project, monkeypatch):
    shutil.copytree(finished.run, project.run)
    without_the_last_checkpoint(project)
    monkeypatch.setattr(sources, "split_together", lambda *_, **__: [([0, 1, 2], [3, 4, 5, 6, 7])])
    assert main(project.words()) == 0
    assert project.curve() == finished.curve() and project.figures() == finished.figures()


def test_a_corrected_catalogue_entry_does_not_change_a_run(project, monkeypatch):
    entry = next(each for each in catalogue.entries() if each.source == "generated")
    words = project.words(f"data.name={entry.name}", "data.fps=5", "train.steps=8")
    assert main(words) == 0
    unbroken = project.curve()
    without_the_last_checkpoint(project)
    corrected = replace(entry, long="random_cut", task_fps=10, action=("observation.state",))
    monkeypatch.setattr(catalogue, "lookup", lambda name: corrected)
    assert main(words) == 0 and project.curve() == unbroken
    shutil.rmtree(project.run)
    assert main(words) == 0 and project.curve() != unbroken
