"""What `data.fps` makes of a dataset's own rate, and what else of a shipped config meets other data."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

from kinoloom.data_io import LeRobotWriter, write_video
from kinoloom.train import TrainError, load_config
from kinoloom.train.cli import main
from kinoloom.train.data.rates import action_steps, actions_per_frame
from kinoloom.train.recipes.base import Prompt

ROOT = Path(__file__).parents[3]


def write_counter(path, fps):
    """An action is its step's number, and has nothing to do with the state."""
    rng = np.random.default_rng(0)
    with LeRobotWriter(path, fps) as writer:
        for _ in range(4):
            columns = {"action": np.arange(30, dtype="f4")[:, None].repeat(3, 1)}
            columns["observation.state"] = rng.random((30, 3), "f4")
            writer.add_episode("count", columns, {"top": rng.integers(255, size=(30, 16, 16, 3), dtype="u1")})
    return path


def opened(config, tmp_path, *settings):
    settings = ("data.size=[16, 16]", f"cache.dir={tmp_path / 'cache'}", "codec.clips=2", *settings)
    recipe = load_config(ROOT / f"{config}.toml", settings).build()
    recipe.open_data(slice(0, 0))
    return recipe


def test_every_action_of_a_clip_reaches_a_world_model(tmp_path):
    path = write_counter(tmp_path / "counter", 12)
    actions = opened("configs/wan_world", tmp_path, f"data.path={path}").data.training[0].actions[:, 0]
    assert sorted(set(actions)) == list(range(19)) and actions.tolist() == action_steps(12 / 5, 8, 24)
    first = opened("configs/wan_world", tmp_path, f"data.path={path}", "version=1")
    assert len(first.data.training[0].actions) == 16
    with pytest.raises(TrainError, match=r"96,000 actions.*raise data\.fps"):
        opened("configs/wan_world", tmp_path, f"data.path={path}", "data.fps=0.001")


def test_a_world_model_is_sampled_with_each_action_once(tmp_path):
    recipe = opened("configs/wan_world", tmp_path, f"data.path={write_counter(tmp_path / 'counter', 12)}")
    recipe.load_assets(recipe.prepare(), torch.device("cpu"))
    recipe.videos.windows = lambda model, prompt: model.keywords["actions"][0]
    window = recipe.data.training[0]
    trained_on = recipe.embodiments.named[""].normalize_actions(window.actions, None, (24, 3))
    given, _ = recipe.sample(
        print, Prompt(["count"], actions=np.arange(19, dtype="f4")[:, None].repeat(3, 1))
    )
    assert np.array_equal(given, trained_on)


@pytest.mark.parametrize("intervals", [4, 8, 48])
def test_no_rate_loses_an_action(intervals):
    for stride in [*np.random.default_rng(0).uniform(1, 12, 200), 29.97 / 5, 30.001 / 5, 2.5]:
        steps = action_steps(stride, intervals, intervals * actions_per_frame(stride, intervals))
        assert set(steps) >= set(range(round(stride * intervals)))
    assert actions_per_frame(30.001 / 5, intervals) == actions_per_frame(29.97 / 5, intervals) == 6


@pytest.mark.parametrize("config", ["wan_i2v", "configs/wan_world"])
def test_a_rate_needs_that_of_the_files(tmp_path, config):
    def second_frame(*settings):
        sample = opened(config, tmp_path, f"data.path={path}", "data.held_out=0", *settings).data.training[0]
        return (sample.frames if config == "wan_i2v" else sample.frames["tiled"])[1, 0, 0, 0]

    group, steps = zarr.open_group(path := tmp_path / "unstated.zarr", mode="w"), np.arange(60)
    group["data/img"] = np.broadcast_to(steps.astype("u1")[:, None, None, None], (60, 16, 16, 3)).copy()
    group["data/action"], group["meta/episode_ends"] = steps.astype("f4")[:, None], np.array([30, 60])
    with pytest.raises(TrainError, match=r"states no frame rate, so data\.fps = 5 .* data\.source_fps"):
        second_frame()
    assert second_frame("data.source_fps=15") == 3
    assert second_frame("data.fps=none") == second_frame("version=1") == 1


def test_nothing_of_the_tabletop_reaches_other_data(tmp_path):
    recipe = opened("configs/wan_policy", tmp_path, f"data.path={write_counter(tmp_path / 'counter', 10)}")
    recipe.load_assets(recipe.prepare(), torch.device("cpu"))
    assert recipe.embodiments.named[""].layout.relative == () and recipe._environment is None


def test_a_caption_with_half_a_character_trains_and_reports(project, tmp_path):
    (folder := tmp_path / "films").mkdir()
    rows = [{"video": f"{side}.mp4", "caption": "cup \ud83d", "split": side} for side in ("train", "val")]
    for row, frames in zip(rows, np.random.default_rng(0).integers(255, size=(2, 6, 16, 16, 3)), strict=True):
        write_video(folder / row["video"], frames.astype("u1"), 10)
    (folder / "metadata.json").write_text(json.dumps(rows))
    assert main(project.words(f"data.path={folder}", "train.steps=1", "cache.latents=true")) == 0
    assert "cup" in (project.run / "report.html").read_text(encoding="utf-8")
