"""What `train` makes of closed-loop episodes."""

import json
import re
import shutil
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from kinoloom.data_io import LeRobotWriter, tabletop
from kinoloom.envs import make_vector
from kinoloom.runtime.errors import UsageError
from kinoloom.train import load_config
from kinoloom.train.cli import main
from kinoloom.train.policy.config import Inputs
from kinoloom.train.policy.observations import Observation

CONFIG = """
recipe = "visuomotor"
run.dir = "run"
cache.dir = "cache"
data = { path = "data", size = [16, 16] }
history = { frames = [-3, 0], state = [-1, 0] }
actions.chunk = 4
train = { steps = 1, batch_size = 2, precision = "float32" }
eval = { clips = 2, videos = 4 }
rollout = { env = "Lamp-v0", episodes = 7, seed = 0, together = 3, options = { steps = 6 } }
"""


class Lamp(gymnasium.Env):
    """It shows only its state, and renders when asked. Seeds that 3 divides succeed, and end early."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    action_space = gymnasium.spaces.Box(0, 1, (3,))
    drawn = 0

    def __init__(self, steps=2, state=3, flag="is_success", seeded=True, render_mode=None):
        self.observation_space = gymnasium.spaces.Box(0, 1, (state,))
        self.length, self.flag, self.seeded, self.render_mode = steps, flag, seeded, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed * self.seeded)
        self.good, self.steps = seed % 3 == 0, 0
        return self._state(), {"instruction": f"<b>lamp {seed % 2 * self.seeded}"}

    def step(self, action):
        self.steps += 1
        over = self.steps == (1 if self.good else self.length)
        return self._state(), float(action[0]), over, False, {self.flag: self.good}

    def render(self):
        Lamp.drawn += 1
        return np.full((16, 16, 3), 20 * self.steps, np.uint8)

    def _state(self):
        return self.np_random.random(self.observation_space.shape, np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    tabletop.generate(folder / "data", 4, size=16)
    (folder / "lamp.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(gymnasium.registry, "Lamp-v0", gymnasium.envs.registration.EnvSpec("Lamp-v0", Lamp))
        assert main(words(folder)) == 0
        yield folder


def words(folder, *settings):
    return ["--config", str(folder / "lamp.toml"), *(word for each in settings for word in ("--set", each))]


def results(run):
    return [json.loads((run / name).read_text()) for name in ("eval.json", "eval_tables.json")]


def evaluated(folder, tmp_path, *settings):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    assert main(["eval", *words(folder, f"run.dir={run}", *settings)]) == 0
    return results(run)


def test_results_have_each_task_each_episode_and_videos_of_both_outcomes(folder):
    figures, tables = results(folder / "run")
    assert (figures["episodes"], figures["success_rate"]) == (7, 3 / 7) and "score" not in figures
    assert [(row["seed"], row["success"], row["steps"]) for row in tables["episodes"]] == [
        (seed, seed % 3 == 0, 6 if seed % 3 else 1) for seed in range(7)
    ]
    assert [(row["task"], row["episodes"], row["success_rate"]) for row in tables["tasks"]] == [
        ("<b>lamp 0", 4, 2 / 4),
        ("<b>lamp 1", 3, 1 / 3),
    ]
    videos = json.loads((folder / "run/samples/videos.json").read_text())["videos"]
    assert [(each["key"][-1], each["note"].split()[0]) for each in videos] == [
        ("0", "succeeded"),
        ("3", "succeeded"),
        ("1", "failed"),
        ("2", "failed"),
    ]
    page = (folder / "run/report.html").read_text()
    assert page.count("<td>&lt;b&gt;lamp 1</td>") == 1 + 3 and "<b>" not in page


def test_episodes_do_not_depend_on_how_many_run_together(folder, tmp_path):
    _, tables = evaluated(folder, tmp_path, "rollout.together=1", "eval.videos=0")
    for ours, theirs in zip(tables["episodes"], results(folder / "run")[1]["episodes"], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_without_a_flag_there_is_no_success_rate_and_only_looks_are_drawn(folder, tmp_path):
    Lamp.drawn, settings = 0, ("rollout={episodes=1, seed=1, execute=4}", "eval.videos=0")
    figures, _ = evaluated(folder, tmp_path, "rollout.options={flag='lit', steps=8}", *settings)
    assert "success_rate" not in figures and "mean_return" in figures
    assert Lamp.drawn == len([0, 1, 4, 5, 8])


@pytest.mark.parametrize(
    ("options", "message"),
    [("{state=2}", "must be 3 numbers, not 2 .* data.state"), ("{seeded=false}", "same first observation")],
)
def test_an_environment_that_will_not_do_is_refused_before_the_first_step(
    folder, tmp_path, refused, options, message
):
    assert re.search(message, refused(words(folder, f"run.dir={tmp_path}", f"rollout.options={options}")))
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_set_replaces_a_table_of_options_and_merges_a_section(folder):
    def options(*overrides):
        rollout = load_config(folder / "lamp.toml", overrides).rollout
        assert rollout.episodes == 7
        return rollout.options

    assert options("rollout.options={}") == options("rollout={options={}}") == {}
    assert options("rollout.options={a=1}", "rollout.options={b=2}", "rollout.options.a=[3]") == {
        "a": [3],
        "b": 2,
    }
    assert options("rollout={seed=4}") == {"steps": 6}


def test_a_state_of_slices_takes_the_whole_column_or_just_its_numbers():
    normalizer = SimpleNamespace(state_size=3, embodiment=SimpleNamespace(state_columns=["q[4:5]", "q[0:2]"]))
    for seen in (
        {"q": np.arange(6)},
        {"q": [4, 0, 1]},
        {"state": [4, 0, 1]},
        {"q[4:5]": 4, "q[0:2]": [0, 1]},
    ):
        assert list(Observation(seen, Inputs()).state(normalizer)) == [4, 0, 1]
    with pytest.raises(ValueError, match="must be 3 numbers, not 4"):
        Observation({"q": np.arange(4)}, Inputs()).state(normalizer)


def test_push_t_is_scored_alike_in_any_number_of_processes(folder, tmp_path):
    try:
        make_vector("pusht", 1).close()
    except UsageError as error:
        pytest.skip(str(error))
    rng = np.random.default_rng(0)
    with LeRobotWriter(tmp_path / "pushes", 10) as writer:
        for _ in range(3):
            columns = {
                "observation.state": rng.uniform(0, 512, (8, 5)),
                "action": rng.uniform(0, 512, (8, 2)),
            }
            writer.add_episode("", columns, {"image": np.zeros((8, 16, 16, 3), np.uint8)})
    settings = words(
        folder,
        f"data.path={tmp_path / 'pushes'}",
        "data.state=['observation.state[0:2]']",
        f"run.dir={tmp_path / 'run'}",
        "rollout={env='pusht', options={}, episodes=3, seed=2, max_steps=9, workers=0}",
        "eval.videos=0",
    )
    assert main(settings) == 0
    figures, tables = results(tmp_path / "run")
    assert 0 < figures["score"] == pytest.approx(np.mean([row["best_reward"] for row in tables["episodes"]]))
    assert main(["eval", *settings, "--set", "rollout.workers=2"]) == 0
    assert results(tmp_path / "run") == [figures, tables]
