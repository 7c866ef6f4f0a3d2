"""A policy refuses what cannot be its robot's observation, and its server outlasts stalled clients."""

import socket
import threading
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from openpi_client import image_tools, msgpack_numpy
from websockets.sync.client import connect

from kinoloom.data_io import LeRobotWriter
from kinoloom.runtime import listening
from kinoloom.train import TrainError, load_config, load_policy
from kinoloom.train.cli import main
from kinoloom.train.data.embodiments import Embodiments
from kinoloom.train.policy import Policy
from kinoloom.train.policy.config import Inputs
from kinoloom.train.policy.environment import Environment
from kinoloom.train.policy.observations import Observation
from kinoloom.train.policy.server import open_server

CONFIG = """
recipe = "visuomotor"
run.dir = "run"
cache.dir = "cache"
data = { path = "arm", camera = "left.rgb", size = [48, 48], held_out = 0.25 }
actions = { chunk = 2, relative = [] }
encoder = { width = 4, keypoints = 2 }
head = { width = 8, depth = 1 }
train = { steps = 1, batch_size = 2 }
rollout.execute = 1
"""
STATE = [0.5, 1.569, 0.0, 0.02]


def scene(column=30):
    """A white bar on grey, at 4:3. A square model sees the columns from 8 to 56."""
    picture = np.full((48, 64, 3), 90, np.uint8)
    picture[:, column - 1 : column + 2] = 255
    return picture


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Its state is a joint, a still one, a constant and a gripper in metres."""
    folder, rng = tmp_path_factory.mktemp("arm"), np.random.default_rng(0)
    with LeRobotWriter(folder / "arm", 10) as writer:
        for number in range(8):
            state = rng.uniform([-1, 1.5689, 0, 0], [1, 1.5691, 0, 0.04], (6, 4)).astype("f4")
            cameras = {name: np.stack([scene()] * 6) for name in ("left.rgb", "right.rgb", "wrist")}
            task = f"open drawer {number}" if number > 1 else ""
            writer.add_episode(task, {"observation.state": state, "action": state[:, :1]}, cameras)
    (folder / "run.toml").write_text(CONFIG)
    assert main(["--config", str(folder / "run.toml")]) == 0
    assert main(["export", "--run-dir", str(folder / "run"), "--out", str(folder / "export")]) == 0
    return folder / "export"


@pytest.fixture(scope="module")
def robots(export):
    return Embodiments({each.name: each.read_bytes() for each in (export / "assets").iterdir()}, "quantile")


@pytest.fixture
def make(export, robots):
    """Policies whose action is the column of the bar in the model's picture."""

    def predict(batch, generators):
        rows = batch["frames"][:, 0, -1].float().mean((1, 3)) - 90
        column = (rows.clamp(min=0) * torch.arange(48)).sum(1) / rows.clamp(min=0).sum(1)
        transform = robots.named[""].transform
        return ((column - transform.action_centre[0, 0]) / transform.action_scale[0, 0]).expand(1, 2, 1)

    def policy(*settings):
        config = load_config(export / "config.toml", settings)
        return Policy(predict, config, config.build().layout, robots, None, torch.device("cpu"))

    return policy


def seen(**changes):
    return {"image": scene(), "state": STATE, "prompt": "open it"} | changes


@pytest.mark.parametrize("column", [10, 18, 46])
def test_a_padded_picture_gives_the_actions_of_the_whole_one(make, column):
    whole, policy = scene(column), make()
    for picture in (
        whole,
        whole.repeat(3, 0).repeat(3, 1),
        image_tools.resize_with_pad(whole, 224, 224),
        image_tools.resize_with_pad(whole, 48, 48),
        image_tools.resize_with_pad(whole, 91, 161).transpose(2, 0, 1),
        np.pad(whole, ((16, 0), (0, 0), (0, 0))),
    ):
        assert policy.act(seen(image=picture))[0, 0] == pytest.approx(column - 8, abs=0.6)


def test_a_picture_of_another_shape_is_refused_until_it_is_explained(make):
    cropped, stretched = scene(18)[:, 8:56], scene(18).repeat(4, 0).repeat(3, 1)
    for picture in (cropped, stretched, scene().transpose(1, 0, 2)):
        with pytest.raises(ValueError, match=r"not the shape of its camera's 48 x 64.*inputs\.fit"):
            make().act(seen(image=picture))
    for fit, picture in ("crop", cropped), ("stretch", stretched):
        assert make(f"inputs.fit={fit}").act(seen(image=picture))[0, 0] == pytest.approx(10, abs=0.6)
    assert list(make().metadata["camera_sizes"].values()) == [[48, 64]]


def test_another_camera_of_the_dataset_is_not_taken_for_the_policys(make):
    rest = {"state": STATE, "prompt": "open it"}
    for key in ("observation.images.right.rgb", "right/rgb", "wrist", "observation/wrist_image"):
        with pytest.raises(ValueError, match=r"no picture.*left\.rgb"):
            make().act({key: scene()} | rest)
        assert make(f"inputs.cameras=['{key}']").act({key: scene()} | rest)[0, 0] == pytest.approx(22)
        assert make().act({key: scene(10), "image": scene()} | rest)[0, 0] == pytest.approx(22)
    for key in ("left.rgb", "rgb", "pixels", "webcam"):
        assert make().act({key: scene()} | rest)[0, 0] == pytest.approx(22)


@pytest.mark.parametrize(
    "state", [np.multiply(STATE, 1000), np.degrees(STATE), [2000, *STATE[1:]], [*STATE[:3], 20]]
)
def test_a_state_in_other_units_is_refused(make, state):
    policy = make()
    for call in (policy.act, policy.observe):
        with pytest.raises(ValueError, match=r"in training; give the state in the dataset's units"):
            call(seen(state=state))
        policy.act(seen())


def test_a_still_joint_may_move_and_a_robot_may_drift(make):
    policy = make()
    policy.act(seen(state=[4, 2.5, -1, 0.5]))
    for position in range(10, 300, 10):
        assert policy.act(seen(state=[position, *STATE[1:]])).shape == (2, 1)


def test_a_rollout_checks_only_its_first_state(make):
    policy = make()
    episode, near, far = policy.new_episode(), *(Observation(seen(state=[x] * 4), Inputs()) for x in (0, 1e6))
    with pytest.raises(ValueError, match="in training"):
        policy.remember(episode, far)
    for observation in (near, far):
        policy.remember(episode, observation)
    assert episode.steps == 2


@pytest.mark.parametrize("prompt", [{}, {"prompt": None}, {"prompt": " "}])
def test_a_policy_of_several_instructions_needs_one(make, prompt):
    observation = {"image": scene(), "state": STATE} | prompt
    with pytest.raises(ValueError, match=r"no instruction.*inputs\.instruction"):
        make().act(observation)
    assert make("inputs.instruction=shut it").act(observation).shape == (2, 1)


@pytest.mark.parametrize(
    "state",
    [["x" * 5000, *[""] * 50_000], [[0] * 500, ["x" * 5000] * 500], ["1", "2", "3", "4"], range(10**10)],
    ids=["strings", "nested", "digits", "range"],
)
def test_a_state_that_is_no_numbers_is_refused_in_little_memory(make, state):
    policy = make()
    tracemalloc.start()
    with pytest.raises(ValueError, match="must be an array or a list of numbers"):
        policy.act(seen(state=state))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6


@pytest.mark.parametrize(
    "setting", ["actions.normalize=mean_std", "data.size=[96, 96]", "data.camera=wrist", "head.width=8192"]
)
def test_an_export_keeps_the_settings_that_it_was_trained_with(export, setting):
    with pytest.raises(TrainError, match=f"trained with other settings: {setting.partition('=')[0]} was"):
        load_policy(export, [setting])
    assert load_policy(export, ["actions.normalize=quantile", "inputs.fit=crop"]).act(seen()).shape == (2, 1)


@pytest.mark.parametrize(
    ("way_up", "seen_as", "mirrored"), [("mirrored", "mirrored", True), ("upside_down", "upright", False)]
)
def test_libero_shows_a_policy_the_way_up_of_its_dataset(export, robots, tmp_path, way_up, seen_as, mirrored):
    edits = tmp_path / "edits.toml"
    edits.write_text(f"[[source]]\npath = '{export.parent / 'arm'}'\nway_up = '{way_up}'")
    config = load_config(export.parent / "run.toml", [f"data.path={edits}", f"run.dir={tmp_path / 'run'}"])
    recipe = config.build()
    recipe.open_data(slice(0, 0))
    recipe.load_assets(recipe.prepare(), torch.device("cpu"))
    assert list(recipe.policy(None, None).metadata["way_up"].values()) == [seen_as]
    libero = Environment("libero-goal", None, config)
    assert libero.as_seen_by(recipe.embodiments).mirrored is mirrored
    with pytest.raises(TrainError, match=r"does not say; set rollout\.options\.mirrored"):
        libero.as_seen_by(robots)
    told = replace(libero, config=load_config(export / "config.toml", ["rollout.options.mirrored=true"]))
    assert told.as_seen_by(robots) is told


@pytest.mark.parametrize("greeted", [False, True])
def test_stalled_connections_neither_drop_a_robot_nor_keep_one_out(make, monkeypatch, capsys, greeted):
    def column(robot):
        robot.send(msgpack_numpy.packb(seen()))
        return msgpack_numpy.unpackb(robot.recv(10))["actions"][0, 0]

    def joined():
        robot = stack.enter_context(connect(f"ws://127.0.0.1:{port}", proxy=None))
        robot.recv(10)
        return robot

    monkeypatch.setattr(listening, "MOST_CONNECTIONS", 8)
    with open_server(make(), "127.0.0.1", 0, 100_000) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever).start()
        port = server.socket.getsockname()[1]
        working, waiting = joined(), joined()
        assert column(working) == pytest.approx(22)
        for _ in range(30):
            joined() if greeted else stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert [column(each) for each in (joined(), working, waiting)] == pytest.approx([22] * 3)
        assert len(server.connections) <= 8
    assert "Traceback" not in capsys.readouterr().err
