"""The world model and the policy, and what uses a policy."""

import json
import re
import shutil
import signal
import threading
import urllib.request
from copy import copy

import gymnasium
import msgpack
import numpy as np
import pytest
import torch
from forker import until
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from kinoloom.data_io import LeRobotWriter, environments, open_dataset  # noqa: F401 - registers them
from kinoloom.train import TrainError, load_config, load_policy
from kinoloom.train.cli import main
from kinoloom.train.policy.server import open_server

WORLD = ("recipe=wan_world", "sampling={steps=2, history_guidance=0}", "train.steps=4")
POLICY = (*WORLD, "recipe=wan_policy", "actions.chunk=4", "rollout={episodes=3, together=2, max_steps=4}")


@pytest.fixture(scope="module")
def trained(finished, tmp_path_factory):
    project = copy(finished)
    project.run = tmp_path_factory.mktemp("policy") / "run"
    assert main(project.words(*POLICY, "actions.relative=[0, 1]", f"run.dir={project.run}")) == 0
    return project


@pytest.fixture(scope="module")
def policy(trained):
    return load_policy(trained.run)


@pytest.fixture
def observation():
    return gymnasium.make("kinoloom/TabletopReach-v0").reset(seed=0)[0]


def acted(policy, observation):
    policy.reset()
    return policy.act(observation)


def test_it_is_rolled_out_and_compared_with_holding_still(trained, dataset):
    figures = trained.figures()
    assert figures["success_rate"] == figures["success_rate_low"] == 0
    assert figures["success_rate_high"] == pytest.approx(0.5615, abs=1e-4)
    assert len(list(trained.run.glob("samples/*.mp4"))) == 2
    assert 0 < figures["action_error_hold_still"] < 0.3 and figures["action_error"] > 0
    last = trained.metrics()[-1]
    assert last["tokens_per_s"] * last["step_s"] == pytest.approx(7 * (3 * 4 + 4), rel=0.02)
    assert last["loss"] == pytest.approx(last["action_loss"] + last["video_loss"], abs=1e-5)


def test_ranks_give_the_same_run(trained, project, forker):
    forker.run(2, project.words(*POLICY, "actions.relative=[0, 1]"))
    project.assert_curves_of(trained)
    assert project.figures() == pytest.approx(trained.figures(), abs=1e-3)
    shutil.rmtree(project.run)
    ends_early = (
        "import kinoloom.train.policy.evaluation as module; whole = module.roll_out;"
        "module.roll_out = lambda *given, _whole=whole, **named: _whole(*given, **named | {'max_steps': 1})"
    )
    words = project.words(*POLICY, "actions.relative=[0, 1]", "parallel.context=2")
    ranks = forker.ranks(2, words, last_first=ends_early)  # Its environments differ from the other rank's.
    assert [each.wait() for each in ranks] == [0, 0], [each.output for each in ranks]
    project.assert_curves_of(trained)


def test_an_export_acts_alone_and_notices_damage(trained, policy, observation, tmp_path):
    out = tmp_path / "pølicy"
    assert main(["export", "--run-dir", str(trained.run), "--out", str(out)]) == 0
    assert len({each.stat().st_mode for each in out.glob("*.*")}) == 1
    assert load_config(out / "config.toml").cache.dir != load_config(trained.config).cache.dir
    alone = load_policy(out, [f"data.path={tmp_path / 'gone'}"])
    assert acted(alone, observation).shape == (4, 3)
    assert np.array_equal(acted(alone, observation), acted(policy, observation))
    (out / "assets" / "norm_stats.json").write_text("{}")
    with pytest.raises(TrainError, match=r"norm_stats\.json is missing or changed"):
        load_policy(out)
    (out / "policy.json").write_text('{"version": 3}')
    with pytest.raises(TrainError, match="format version 3; upgrade"):
        load_policy(out)


def test_observations_may_have_the_names_of_other_tools(policy, observation):
    image, state, text = observation["image"], observation["state"], observation["instruction"]
    other = np.zeros_like(image)
    for alike in (
        {
            "observation.images.top": image,
            "observation.images.side": other,
            "observation.state": state,
            "task": text,
        },
        {
            "observation/image": image,
            "observation/wrist_image": other,
            "observation/state": state,
            "prompt": text,
        },
        {
            "images": {"top": image.transpose(2, 0, 1) / 255, "side": other},
            "state": state.tolist(),
            "prompt": text.encode(),
        },
        {"pixels": image, "agent_pos": state.astype(float), "instruction": np.array(text)},
        {"image": Image.fromarray(image), "state": torch.from_numpy(state), "prompt": text},
    ):
        assert np.array_equal(acted(policy, alike), acted(policy, observation))
    assert acted(policy, observation | {"state": torch.from_numpy(state).bfloat16()}).shape == (4, 3)
    for change in ({"instruction": "wave"}, {"image": other}, {"state": state / 2}):
        assert not np.array_equal(acted(policy, observation | change), acted(policy, observation))


def write_robot(path, size, offset=0.0, fps=10, without=None, task="go"):
    """Its actions are its state plus 5, far from 0. With `size` 0 it is only video."""
    rng = np.random.default_rng(0)
    with LeRobotWriter(path, fps) as writer:
        for number in range(8):
            state = (offset + 30 * rng.random((6, size))).astype(np.float32)
            columns = {"observation.state": state, "action": state + 5} if size else {}
            columns.pop(without, None)
            writer.add_episode(
                task.format(number), columns, {"top": rng.integers(255, size=(6, 16, 16, 3), dtype=np.uint8)}
            )
    return path


def test_a_mixture_of_robots_and_video_acts_in_each_robots_units(project, dataset, tmp_path):
    arm = write_robot(tmp_path / "arm", 5, 1000, fps=20, task="go {}")
    film = write_robot(tmp_path / "film", 0)
    mix = ["data.path=none", "data.fps=10", "actions.chunk=1", "actions.mix.arm.relative=[0, 1, 2]"]
    mix += [f"data.mix.{key}.path={path}" for key, path in (("arm", arm), ("film", film), ("table", dataset))]
    assert main(project.words(*POLICY, *mix, "actions.normalize=mean_std", "eval.clips=9")) == 0
    assert project.figures()["action_error_hold_still_arm"] == pytest.approx(5, abs=1e-3)
    assert "action_error_table" in project.figures() and "success_rate" in project.figures()
    with pytest.raises(TrainError, match="one of: arm, table"):
        load_policy(project.run)
    seen = {"top": np.zeros((9, 9, 3), np.uint8), "state": np.array([900, 907, 897, 1000, 1000])}
    policy = load_policy(project.run, ["inputs.robot=arm"])
    (action,) = acted(policy, seen | {"prompt": ""})
    with pytest.raises(ValueError, match="no instruction"):
        acted(policy, seen)
    assert action[:3] == pytest.approx([905, 912, 902], abs=6)
    assert action[3:] == pytest.approx([1020, 1020], abs=60)

    recipe = load_config(project.run / "config.toml").build()
    recipe.open_data(slice(0, 0))
    recipe.load_assets(recipe.prepare(), torch.device("cpu"))
    sizes = {
        int(each["embodiment"]): each["action_mask"].sum() for each in recipe.samples().__getitems__(range(6))
    }
    assert sizes == {0: 5, 1: 0, 2: 3}


def test_a_robot_without_state(project, tmp_path, refused):
    blind = write_robot(tmp_path / "blind", 2, 1000, without="observation.state")
    settings = (*POLICY, f"data.path={blind}", "data.workers=1")
    assert "state" in refused(project.words(*settings, "actions.relative=[0]"))
    assert main(project.words(*settings)) == 0
    policy, seen = load_policy(project.run), {"image": np.zeros((9, 9, 3), np.uint8)}
    actions = acted(policy, seen)
    assert actions == pytest.approx(np.full((4, 2), 1020), abs=90)
    assert np.array_equal(actions, acted(policy, seen | {"prompt": "go"}))  # The only one that it knows.
    assert not np.array_equal(actions, acted(policy, seen | {"prompt": ""}))


@pytest.mark.parametrize("settings", [WORLD, POLICY, (*POLICY, "actions.video_weight=0")])
def test_a_plan_counts_the_frames_and_the_chunk(project, capsys, settings):
    assert main(["plan", *project.words(*settings), "--json"]) == 0
    frames = 3 if settings == WORLD else 4 if settings == POLICY else 2
    assert json.loads(capsys.readouterr().out)["tokens_per_sample"] == 4 * frames


class Counting(gymnasium.Env):
    """Shows only its state, renders on request, and succeeds on odd seeds."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 1, (3,))

    def __init__(self, size=3, render_mode=None):
        self.action_space, self.render_mode = gymnasium.spaces.Box(0, 0.01, (size,)), render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.odd = seed % 2
        return self.np_random.random(3, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        return np.zeros(3, np.float32), 0.0, True, False, {"success": self.odd}

    def render(self):
        return np.zeros((20, 30, 3), np.uint8)


def test_any_environment_serves(trained, tmp_path, refused, monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Counting-v0", gymnasium.envs.registration.EnvSpec("Counting-v0", Counting)
    )
    run = shutil.copytree(trained.run, tmp_path / "run")
    words = ["eval", "--run-dir", str(run), "--set", "rollout={env='Counting-v0', episodes=5, clip=true}"]
    assert "set inputs.instruction" in refused(words)
    words += ["--set", "inputs.instruction=go"]
    assert main(words) == 0
    assert json.loads((run / "eval.json").read_text())["success_rate"] == 0.4
    assert "takes actions of 2 numbers" in refused([*words, "--set", "rollout.options={size=2}"])
    assert "cannot be made" in refused([*words, "--set", "rollout.env=Nowhere-v0"])
    assert "takes a Box" in refused([*words, "--set", "rollout.env=kinoloom/Maze-v0"])


def test_without_the_video_loss_only_the_actions_count(project):
    assert main(project.words(*POLICY, "actions.video_weight=0", "rollout.episodes=0")) == 0
    assert project.curve() == pytest.approx(project.curve("action_loss"), abs=1e-5)
    assert "success_rate" not in project.figures()


def test_a_world_model_is_told_the_actions_between_its_frames(project, dataset, tmp_path, refused):
    assert main(project.words(*WORLD, "data.fps=5")) == 0
    assert project.figures()["psnr"] != project.figures()["psnr_other_actions"]
    episode = open_dataset(dataset)[0]
    Image.fromarray(episode.frames(episode.cameras[0], [0])[0]).save(tmp_path / "first.png")
    words = ["sample", "--run-dir", project.run, "--image", tmp_path / "first.png", "--instruction", "go"]
    words += ["--out", tmp_path / "out.mp4", "--actions", tmp_path / "actions.npy"]
    np.save(tmp_path / "actions.npy", episode.actions[:4])
    assert "(8, 3)" in refused(words)
    np.save(tmp_path / "actions.npy", episode.actions[:8])
    assert "leave out --robot" in refused([*words, "--robot", "arm"])
    assert main([str(word) for word in words]) == 0 and (tmp_path / "out.mp4").exists()


def test_a_world_model_spreads_its_few_sampled_clips_over_the_mixture(project, tmp_path):
    mix = [f"data.mix.{key}.path={write_robot(tmp_path / key, 2, task=f'move {key}')}" for key in ("a", "b")]
    few = "eval.clips=24", "sampling.clips=2", "train.steps=1"
    assert main(project.words(*WORLD, "data.path=none", *mix, *few)) == 0
    page = (project.run / "report.html").read_text()
    assert "move a" in page and "move b" in page


def test_data_without_actions_and_runs_without_a_policy_are_refused(project, finished, tmp_path, refused):
    assert "has no actions" in refused(
        project.words(*POLICY, f"data.path={write_robot(tmp_path / 'film', 0)}")
    )
    assert "wan_i2v, which is no policy" in refused(["serve", finished.run])


@pytest.fixture
def port(policy):
    with open_server(policy, "127.0.0.1", 0, 100_000) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.socket.getsockname()[1]


def test_bad_requests_get_an_error_and_the_server_goes_on(port, policy, observation):
    def array(dtype, shape, data=b"12345678"):
        return msgpack.packb(
            {"image": {b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data}}
        )

    changes = [
        {"state": np.zeros(4)},
        {"state": np.full(3, np.nan)},
        {"state": "abc"},
        {"state": [[1], [2, 3]]},
    ]
    changes += [{"image": np.zeros((8, 8))}, {"image": np.full((8, 8, 3), 9.0)}, {"instruction": 7}]
    changes += [{"instruction": "go " * 4000}, {"k" * 2000: {"a": 1}}]
    changes += [{"instruction": np.frombuffer(b"\xff" * 8, "<U2")}]
    requests = [msgpack_numpy.packb(observation | change) for change in changes]
    requests += [
        "text",
        b"",
        b"\xc1",
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        msgpack.packb([1]),
        msgpack.packb({}),
    ]
    requests += [
        array("O", [1]),
        array("u1", [2**40, 2**40, 3]),
        array(",(", [8]),
        array("u1", None),
        array("u1", {b"__ndarray__": True, b"dtype": "u1", b"shape": [], b"data": b"8"}),
        array("u1", [-1, -8]),
    ]
    with connect(f"ws://127.0.0.1:{port}", proxy=None) as raw:
        assert msgpack.unpackb(raw.recv())["action_horizon"] == 4
        for request in requests:
            raw.send(request)
            assert isinstance(raw.recv(), str), request[:40]
        with pytest.raises(ConnectionClosedError, match="1009"):
            raw.send(bytes(100_001))
            raw.recv()
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{port}", origin="http://page.example", proxy=None)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(f"http://127.0.0.1:{port}/healthz").read() == b"OK\n"
    with connect(f"ws://127.0.0.1:{port}", proxy=None) as raw:
        raw.recv()
        raw.send(msgpack_numpy.packb(observation))
        assert msgpack_numpy.unpackb(raw.recv())["actions"].shape == (4, 3)


def test_openpis_client_drives_the_tabletop_through_the_command(trained, policy, forker, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = forker.start(["serve", str(trained.run), "--port", "0"])
    until(lambda: "serving on" in server.output, server)
    client = WebsocketClientPolicy("127.0.0.1", int(re.search(r"ws://127.0.0.1:(\d+)", server.output)[1]))
    env = gymnasium.make("kinoloom/TabletopReach-v0")
    seen, _ = env.reset(seed=1)
    policy.reset()
    with pytest.raises(RuntimeError, match="no picture"):
        client.infer({"state": seen["state"]})
    for _ in range(3):
        request = {
            "observation/image": seen["image"],
            "observation/state": seen["state"],
            "prompt": seen["instruction"],
        }
        actions = client.infer(request)["actions"]
        np.testing.assert_allclose(actions, policy.act(seen), atol=1e-5)
        seen, *_ = env.step(actions[0])
    server.signal(signal.SIGTERM)
    assert server.wait() == 0 and "Traceback" not in server.output
