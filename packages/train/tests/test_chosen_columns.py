"""`data.state` and `data.action` choose what a run learns from; `data.demonstrations` records it."""

import json

import gymnasium
import numpy as np
import pytest

from kinoloom import norm_stats
from kinoloom.data_io import environments, open_dataset, tabletop
from kinoloom.train import TrainError, load_config, load_policy
from kinoloom.train.cli import main
from kinoloom.train.data.sources import Sources

POLICY = """
recipe = "visuomotor"
run.dir = "run"
cache.dir = "cache"
data = { path = %s, size = [16, 16] }
train = { steps = 6, batch_size = 4 }
eval = { clips = 2, videos = 0 }
rollout = { episodes = 1, max_steps = 4 }
"""
POSITION = 'data.state=["observation.state[:2]"]'


@pytest.fixture(scope="module")
def trained(dataset, tmp_path_factory):
    """The folder of a config and its run, which was told only the hand's position."""
    folder = tmp_path_factory.mktemp("sliced")
    (folder / "policy.toml").write_text(POLICY % json.dumps(str(dataset)))
    assert main(["--config", str(folder / "policy.toml"), "--set", POSITION]) == 0
    return folder


def test_a_policy_takes_the_chosen_numbers_or_their_whole_column(trained):
    policy = load_policy(trained / "run")
    observation = gymnasium.make("kinoloom/TabletopReach-v0").reset(seed=0)[0]
    x, y, grip = observation["state"]

    def acted(*state):
        policy.reset()
        return policy.act(observation | {"state": np.array(state)})

    assert np.array_equal(acted(x, y), acted(x, y, grip + 1))
    assert not np.array_equal(acted(x, y), acted(x + 0.1, y))


def test_a_run_stores_its_choice_and_is_judged_by_no_other(trained, refused):
    (stored,) = trained.glob("run/checkpoints/*/assets/data.json")
    assert json.loads(stored.read_text())["members"][""]["state_columns"] == ["observation.state[0:2]"]
    other = ["--config", trained / "policy.toml", "--set", "data.state=observation.state[1:3]"]
    assert "data.state" in refused(other) and "data.state" in refused(["eval", *other])
    sources = Sources(load_config(trained / "policy.toml"))
    assert sources.check_against({"data.json": stored.read_bytes()}, resuming=False)
    assert sources.named[""].dataset[0].state.shape[1] == 2


def test_each_choice_has_statistics_of_its_own(project, dataset):
    states = np.concatenate([episode.state for episode in open_dataset(dataset)]).astype(np.float64)
    for first in (0, 1):
        name = f"observation.state[{first}:{first + 1}]"
        assets = Sources(load_config(project.config, [f"data.state={name}"])).assets()
        stats = norm_stats.loads(assets["norm_stats.json"].decode())
        assert stats[name].mean == pytest.approx([states[:, first].mean()])


def test_a_member_has_its_own_choice_or_else_the_section_s(project, dataset):
    mix = [f"data.mix.{name}.path={dataset}" for name in "ab"]
    own = ["data.mix.b.state=[]", 'data.mix.b.action=["action[2]"]']
    named = Sources(load_config(project.config, ["data.path=none", POSITION, *mix, *own])).named
    assert [(each.dataset.state_columns, each.dataset.action_columns) for each in named.values()] == [
        (("observation.state[0:2]",), ("action",)),
        ((), ("action[2:3]",)),
    ]
    with pytest.raises(TrainError, match=r"data\.mix\.a: .* 'action' has 3 numbers"):
        Sources(load_config(project.config, ["data.path=none", *mix, "data.mix.a.action=action[0:4]"]))


def test_demonstrations_are_recorded_once_and_only_without_a_path(project, dataset, monkeypatch):
    asked = []

    def record(path, *settings, jolts, show_progress):
        asked.append((*settings, jolts))
        tabletop.generate(path, settings[1], size=16)

    monkeypatch.setattr(environments, "record_demonstrations", record)
    shown = "data.demonstrations={benchmark='metaworld-mt10', episodes=2}"

    def path(*settings):
        return Sources(load_config(project.config, [shown, *settings])).named[""].dataset.path

    assert path() == dataset and not asked
    first = path("data.path=none")
    assert first.parent == load_config(project.config).cache.dir and path("data.path=none") == first
    assert path("data.path=none", "data.demonstrations.seed=1") != first
    assert path("data.path=none", "data.demonstrations.jolts=0.5") != first
    assert asked == [("metaworld-mt10", 2, 96, *rest) for rest in [(0, 0), (1, 0), (0, 0.5)]]
    with pytest.raises(TrainError, match="is no name of a benchmark"):
        path("data.demonstrations.benchmark=../elsewhere")
    with pytest.raises(TrainError, match=r"does not go with data\.mix"):
        path("data.path=none", f"data.mix.a.path={dataset}")
