"""What earlier releases wrote must open, be used as it is, and give the values that it gave then."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import stored_files as stored

from kinoloom.data_io import convert_to_lerobot, open_dataset
from kinoloom.train.cli import main as train

ROUNDING = 3
"""Levels by which another processor or FFmpeg may convert a video's colours differently."""


@pytest.fixture(params=sorted(Path(__file__).parent.glob("stored-*.tar.xz")), ids=lambda path: path.name)
def same(request, tmp_path):
    """Works in a copy of an archive, and checks values against those stored in it."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")

    def check(subject, values, *, levels=0):
        with np.load(tmp_path / "values.npz") as then:
            wanted = {key.partition(":")[2]: then[key] for key in then if key.startswith(f"{subject}:")}
        assert wanted and values.keys() == wanted.keys()
        for name, value in wanted.items():
            if value.dtype.kind == "U":
                np.testing.assert_array_equal(values[name], value, name)
            else:
                tolerance = levels if name == "frames" and levels else 1e-4
                np.testing.assert_allclose(np.float64(values[name]), value, 0, tolerance, err_msg=name)

    with stored.anywhere(tmp_path.resolve()):
        yield check


@pytest.mark.parametrize("name", stored.SOURCES + stored.WRITTEN)
def test_a_dataset_reads_the_same(name, same):
    same(name, stored.dataset_values(name), levels=ROUNDING)


def test_an_unfinished_conversion_goes_on(same):
    notes = convert_to_lerobot(open_dataset("videos"), "unfinished")
    assert "2 episodes were taken over from an earlier run" in notes
    same("converted", stored.dataset_values("unfinished"), levels=ROUNDING)


@pytest.mark.parametrize("layout", stored.LAYOUTS)
def test_statistics_load(layout, same):
    same(layout, stored.statistics_values(layout))


def resume(recipe, capsys):
    assert train(["--config", f"{recipe}.toml"]) == 0
    assert "resuming after step 2" in capsys.readouterr().err
    return stored.run_values(recipe)


@pytest.mark.parametrize("recipe", stored.RECIPES)
def test_a_run_resumes(recipe, same, capsys):
    same(recipe, resume(recipe, capsys))


def test_an_exported_policy_acts_the_same(same):
    for folder in ("tabletop", "runs", "cache"):
        shutil.rmtree(folder)
    same("policy", stored.policy_values())


@pytest.mark.parametrize("layout", ["diffusers", "official"])
def test_an_exported_transformer_loads(layout, same):
    same(layout, stored.export_values(layout))


def test_a_new_run_starts_from_an_exported_policy(same):
    still = ("train.from=exports/policy", "run.dir=runs/new", "version=1", "optim.lr=1e-20", "train.steps=1")
    assert train(["--config", "wan_policy.toml", *(f"--set={each}" for each in still)]) == 0
    shutil.rmtree("exports/policy")
    assert train(["export", "--run-dir", "runs/new", "--out", "exports/policy"]) == 0
    same("policy", stored.policy_values())
