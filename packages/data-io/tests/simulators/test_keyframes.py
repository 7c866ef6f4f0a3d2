import itertools

import numpy as np
import pytest

from kinoloom.data_io import DatasetError, LeRobotWriter, episode_keyframes, find_keyframes, open_dataset


def slowly(arms, wrap):
    """The rule, a step at a time. Each arm is (gripper states, joint velocities)."""
    length = len(arms[0][0])

    def at_rest(grippers, velocities, i):
        if i > length - 3:
            return False
        around = [grippers[j if wrap else max(j, 0)] for j in (i - 2, i - 1, i, i + 1)]
        return len(set(around)) == 1 and all(abs(speed) <= 0.1 for speed in velocities[i])

    keyframes, blocked = [], 0
    for i in range(length):
        stop = blocked <= 0 and all(at_rest(*arm, i) for arm in arms)
        blocked = 4 if stop else blocked - 1
        if i and (stop or i == length - 1 or any(grippers[i] != grippers[i - 1] for grippers, _ in arms)):
            keyframes.append(i)
    if len(keyframes) > 1 and keyframes[-1] - keyframes[-2] == 1:
        keyframes.pop(-2)
    return keyframes


def agree(grippers, velocities):
    """[T, arms] and [T, arms, joints]."""
    arms = [(grippers[:, arm].tolist(), velocities[:, arm].tolist()) for arm in range(grippers.shape[1])]
    return all(
        find_keyframes(grippers, velocities, wrap=wrap) == slowly(arms, wrap) for wrap in (False, True)
    )


@pytest.mark.parametrize(("length", "arms"), [(1, 1), (2, 1), (3, 1), (5, 1), (1, 2), (2, 2), (3, 2)])
def test_every_short_episode(length, arms):
    for bits in itertools.product((0.0, 1.0), repeat=2 * length * arms):
        grippers, velocities = np.reshape(bits, (2, length, arms))
        assert agree(grippers, velocities[..., None]), bits


@pytest.mark.parametrize("changes", ["none", "at the last step", "together", "anywhere"])
def test_random_episodes(changes):
    rng = np.random.default_rng(0)
    for _ in range(200):
        length, arms = rng.integers(1, 60), rng.integers(1, 3)
        flips = rng.random((length, arms)) < (0.1 if changes in ("together", "anywhere") else 0)
        flips[-1] |= changes == "at the last step"
        grippers = np.cumsum(flips[:, [0] * arms] if changes == "together" else flips, axis=0) % 2
        speeds = [0, 0.1, -0.1, 0.1001, -0.5, np.nan]
        assert agree(grippers, rng.choice(speeds, (length, arms, 3), p=[0.7, 0.1, 0.1, 0.04, 0.04, 0.02]))


@pytest.mark.parametrize(
    ("length", "speed", "closed_from", "wrap", "expected"),
    [
        (20, 0, 99, False, [5, 10, 15, 19]),
        (16, 0, 8, False, [5, 8, 10, 15]),
        (16, 0, 8, True, [2, 8, 10, 15]),
        (10, 1, 8, False, [9]),
        (2, 0, 99, False, [1]),
        (1, 0, 99, False, []),
        (0, 0, 99, False, []),
    ],
)
def test_known_cases(length, speed, closed_from, wrap, expected):
    assert find_keyframes(np.arange(length) < closed_from, np.full((length, 7), speed), wrap=wrap) == expected


def test_one_moving_arm_keeps_both_from_stopping():
    grippers = np.column_stack([np.ones(20), np.arange(20) < 6])
    assert find_keyframes(grippers, np.tile([0, 1], (20, 1))) == [6, 19]


def test_an_episode_of_another_format(tmp_path):
    width = np.where(np.arange(12) < 4, 0.08, 0.01) + np.linspace(0, 1e-3, 12)
    with LeRobotWriter(tmp_path / "data", 10) as writer:
        writer.add_episode("grasp", {"width": width[:, None], "qvel": np.ones((12, 7))}, {})
    episode = open_dataset(tmp_path / "data")[0]
    assert episode_keyframes(episode, gripper="width", velocities="qvel", open_above=0.04) == [4, 11]
    with pytest.raises(DatasetError, match=r"pass gripper= with any of: .*width"):
        episode_keyframes(episode)
    with pytest.raises(ValueError, match="a row for each step"):
        find_keyframes([1, 1, 1], np.zeros((2, 7)))
