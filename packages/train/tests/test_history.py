"""What a policy takes for its past when it is asked only once for each chunk."""

import threading

import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from kinoloom.norm_stats import ActionLayout, ActionTransform
from kinoloom.norm_stats.rotations import Angle
from kinoloom.train import load_config
from kinoloom.train.data.embodiments import Embodiment, Embodiments, embodiments_asset
from kinoloom.train.policy import Policy, WindowLayout
from kinoloom.train.policy.server import open_server

CHUNK, SPEED = 16, 0.125


@pytest.fixture
def make(tmp_path):
    """A policy that moves on at `SPEED`, and a list of the states and the pictures' values that it saw."""

    def policy(*settings, layout=ActionLayout((0,), (0,)), frames=(-2, 0)):  # noqa: B008
        def predict(batch, generators):
            given.append((batch["state"].flatten().tolist(), batch["frames"][0, 0, :, 0, 0, 0].tolist()))
            return SPEED * torch.arange(1, CHUNK + 1).view(1, CHUNK, 1)

        (tmp_path / "run.toml").write_text('recipe = "visuomotor"\ndata.size = [8, 8]')
        size, given = sum(each is not None for each in layout.partners), []
        transform = ActionTransform(layout, np.zeros(size), np.ones(size), np.zeros((1, 1)), np.ones((1, 1)))
        robot = Embodiment("", ["image"], ["state"] * size, ["action"], 10)
        robots = Embodiments(embodiments_asset([(robot, transform)], CHUNK, {}), "quantile")
        config, window = load_config(tmp_path / "run.toml", settings), WindowLayout(frames, (-1, 0))
        return Policy(predict, config, window, robots, None, torch.device("cpu")), given

    return policy


def at(step):
    return {"image": np.full((8, 8, 3), step, np.uint8), "state": np.array([SPEED * step])}


def last_two(step):
    return pytest.approx([SPEED * (step - 1), SPEED * step])


@pytest.mark.parametrize("gap", [1, 2, 8, 15])
def test_the_steps_between_two_calls_follow_from_the_movement(make, capsys, gap):
    policy, given = make()
    for step in range(0, 3 * gap, gap):
        policy.act(at(step))
    assert given[-1] == (last_two(step), [{1: 0, 2: 2}.get(gap, step), step])
    assert capsys.readouterr().err.count("rollout.execute") == 1
    policy.reset()
    policy.act(at(40))
    assert given[-1] == ([5, 5], [40, 40])


def test_with_absolute_actions_the_caller_says_it_or_it_is_half_a_chunk(make, capsys):
    for gap, settings, left in (5, ["rollout.execute=5"], 0), (3, [], CHUNK - 3), (8, [], 0):
        assert not capsys.readouterr().err
        policy, given = make(*settings, layout=ActionLayout((0,)))
        policy.act(at(0))
        policy.act(at(gap), previous_actions=np.zeros((left, 1)))
        assert given[-1][0] == last_two(gap)


def test_an_angle_goes_the_short_way_round(make):
    angle = Angle.fitted([0], np.array([[3.0], [3.1], [-3.1], [-3.0]]))
    policy, given = make("rollout.execute=2", layout=ActionLayout((0,), state_rotations=(angle,)))
    for state in (3.0, -3.0):
        policy.act(at(0) | {"state": [state]})
    assert np.diff(given[-1][0]) == pytest.approx([np.pi - 3], abs=1e-5)


def test_a_policy_without_a_state_has_no_history_of_it(make):
    assert make(layout=ActionLayout((None,)), frames=(0,))[0].history_steps == 0


def test_a_request_may_bring_its_past(make, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    policy, given = make()
    with open_server(policy, "127.0.0.1", 0, 100_000) as server:
        threading.Thread(target=server.serve_forever).start()
        client = WebsocketClientPolicy("127.0.0.1", server.socket.getsockname()[1])
        client.infer(at(0))
        client.infer(at(9) | {"past": [at(1), at(2), {"state": [0.5]}]})
        assert given[-1] == ([0.5, 9 * SPEED], [2, 9]) and "warning" not in capsys.readouterr().err
        with pytest.raises(RuntimeError, match="list of observations"):
            client.infer(at(9) | {"past": 3})
        client._ws.close()
