"""`train init` fits a policy's config to a robot."""

from pathlib import Path

import numpy as np
import pytest

from kinoloom.data_io import LeRobotWriter
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.recipes.visuomotor import filling

SAMPLES = Path(__file__).parents[4] / "shared" / "samples"
NAMES = {"observation.state": ["elbow", "shoulder", "base"], "action": ["shoulder", "elbow", "base"]}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def record(*, fps=30, names=NAMES, others=0, cameras=("top",)):
    """The first two actions say where two joints go next, and the third is a speed."""
    rng = np.random.default_rng(0)
    with LeRobotWriter("robot", fps, names=names) as writer:
        for _ in range(3):
            places = rng.normal(size=(41, 3 + others)).cumsum(0) + rng.normal(0, 20, 3 + others)
            targets = places[1:, [1, 0] if names else [0, 1]]
            actions = np.column_stack([targets, np.diff(places[:, 2])])
            pictures = rng.integers(256, size=(40, 18, 32, 3), dtype=np.uint8)
            writer.add_episode(
                "wave",
                {"observation.state": places[:-1], "action": actions},
                dict.fromkeys(cameras, pictures),
            )
    return "robot"


def fitted(path, template="visuomotor"):
    assert main(["init", str(path), "--from", template, "--out", "mine.toml", "--overwrite"]) == 0
    return load_config("mine.toml"), Path("mine.toml").read_text()


@pytest.mark.parametrize(
    ("fps", "chunk", "stride"), [(5, 8, 1), (10, 16, 1), (15, 16, 2), (30, 30, 3), (100, 50, 10)]
)
def test_the_chunk_and_the_history_follow_the_rate(fps, chunk, stride):
    assert main(["init", "--from", "visuomotor"]) == 0
    shipped, (config, _) = load_config("visuomotor.toml"), fitted(record(fps=fps))
    assert config.actions.chunk == chunk
    assert config.history.state == tuple(stride * offset for offset in shipped.history.state)


@pytest.mark.parametrize("template", ["visuomotor", "wan_policy"])
@pytest.mark.parametrize(("names", "relative"), [(NAMES, ("shoulder", "elbow")), (None, (0, 1))])
def test_relative_actions_are_written_out(template, names, relative):
    config, text = fitted(record(names=names), template)
    assert config.actions.relative == relative and config.data.state is None
    assert "tabletop" not in text


def test_a_state_that_may_hold_more_than_the_robot_is_pointed_out():
    config, text = fitted(record(names=None, others=4))
    assert config.data.state == ("observation.state",)
    assert 'slice data.state, as in ["observation.state[0:3]"]' in text


def test_steps_and_cache_grow_with_the_data_within_bounds(monkeypatch):
    path = record()
    assert fitted(path)[0].train.steps == filling._FEWEST_STEPS
    monkeypatch.setattr(filling, "_PASSES", 8000)
    monkeypatch.setattr(filling, "_CACHE_MARGIN", 1e9)
    config, _ = fitted(path)
    assert config.train.steps * config.train.batch_size == pytest.approx(8000 * 120, rel=0.01)
    assert config.cache.frames_gb == filling._MOST_CACHE_GB


def test_positions_are_blurred_only_for_few_episodes(monkeypatch):
    few, _ = fitted(path := record())
    monkeypatch.setattr(filling, "_FEW_EPISODES", 2)
    enough, _ = fitted(path)
    assert few.augment.state_blur > 0.1 and few.augment.keypoint_noise > enough.augment.keypoint_noise
    assert (enough.augment.state_blur, enough.head.proposals, few.head.proposals) == (0, 4, 1)


def test_the_fitted_config_trains_on_every_camera():
    config, _ = fitted(record(cameras=("top", "wrist")))
    height, width = config.data.size
    assert config.data.camera == ("top", "wrist")
    assert height % 8 == width % 8 == 0 and width / height == pytest.approx(32 / 18, rel=0.05)
    short = ["train.steps=2", "train.batch_size=2", "eval.clips=2"]
    assert main(["--config", "mine.toml", *(f"--set={each}" for each in short)]) == 0
    assert (config.run.dir / "eval.json").is_file()


def test_a_shipped_choice_of_columns_must_fit_the_dataset(refused):
    assert "no column 'state[0:2]' for the state" in refused(["init", record(), "--from", "pusht"])


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the real samples")
def test_real_robots():
    config, text = fitted(SAMPLES / "zarr2-pusht")
    assert config.actions.relative == (0, 1) and '["state[0:2]"]' in text
    config, _ = fitted(SAMPLES / "lerobot-v21-g1-real")
    assert "kRightElbow" in config.actions.relative and config.actions.chunk == 30
