import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from kinoloom.norm_stats import ActionLayout, ActionTransform, Normalizer, RunningStats, infer_layout

STEPS = 8
seeds = given(st.integers(0, 2**32 - 1))
few = settings(derandomize=True, max_examples=12, deadline=None)


def walk(seed, size, step=0.05, length=401):
    return np.cumsum(np.random.default_rng(seed).normal(0, step, (length, size)), axis=0)


def turning(seed):
    rotations = [Rotation.random(random_state=seed)]
    for change in Rotation.from_rotvec(np.diff(walk(seed, 3, length=402), axis=0))[:400]:
        rotations.append(rotations[-1] * change)
    return Rotation.concatenate(rotations)


def chunks_of(state, actions):
    starts = np.arange(len(actions) - STEPS + 1)
    return actions[starts[:, None] + np.arange(STEPS)], state[starts]


def fitted(state, actions, mode="quantile", bound=5, **options):
    """A transform, after a way through JSON."""
    layout = infer_layout([(state, actions)], **options)
    chunks, first = chunks_of(state, actions)
    of_state, of_targets = RunningStats(), RunningStats(per_step=True)
    of_state.update(layout.continuous_state(state))
    of_targets.update(layout.targets(chunks, layout.origin(first)[:, None]))
    transform = ActionTransform.fit(layout, of_state.statistics(), of_targets.statistics(), mode, bound=bound)
    stored = ActionTransform.from_dict(json.loads(json.dumps(transform.to_dict())))
    assert stored.layout == layout
    return stored


def test_dimensions_pair_by_name_and_else_by_position():
    path = walk(0, 3) + np.array([0, 40, -70])
    state = np.stack([path[:-1], np.diff(path, axis=0)], -1).reshape(-1, 6)
    names = {"state_names": [j + kind for j in "abc" for kind in "pv"], "action_names": ["ap", "bp", "cp"]}
    layout = infer_layout([(state, path[1:])], **names)
    assert (layout.partners, layout.relative) == ((0, 2, 4), (0, 1, 2))
    assert np.array_equal(layout.held(state), path[:-1])
    assert infer_layout([(state, path[1:])], **names, relative=["cp", 0]).relative == (0, 2)
    unrelated = infer_layout([(state, path[1:])], **names | {"action_names": ["x", "y", "z"]})
    assert (unrelated.partners, unrelated.relative) == ((0, 1, 2), (0,))
    twice = infer_layout([(path, path)], state_names="xxg", action_names="xox")
    assert twice.partners == (0, None, 1)


def test_only_targets_are_relative():
    path = walk(1, 3)
    grip = (np.arange(401) // 50 % 2 * 6.0)[:, None]
    state = np.hstack([path, grip, np.ones((401, 1))])[:-1]
    actions = np.hstack([path[1:, :1] + 5, np.diff(path[:, 1:], axis=0) * [1, 30], grip[1:], state[:, 4:]])
    layout = infer_layout([(state, actions)])
    assert (layout.relative, layout.rotations, layout.state_rotations) == ((0, 4), (), ())
    assert infer_layout([(None, actions)]).partners == (None,) * 5


def test_an_idle_joint_is_relative_so_that_it_is_left_wherever_it_rests():
    noise = 0.003 * np.random.default_rng(0).standard_normal((2, 400, 2))
    state, actions = noise + np.array([[[0.8, 0.8]], [[0.81, 0.0]]])  # A target, and a velocity.
    assert infer_layout([(state, actions)]).relative == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relative": [9]}, "dimension 9 cannot be relative.*below 3"),
        ({"relative": ["z"]}, r"2 \(z\) cannot be relative.*no partner.*x, y"),
        ({"relative": ["w"]}, "'w'.*one of: x, y, z"),
        ({"angles": ["x"]}, "within one turn"),
        ({"quaternions": [0]}, "four dimensions of length 1"),
    ],
)
def test_choices_that_do_not_fit_are_refused(options, message):
    path = walk(2, 3, step=100)
    with pytest.raises(ValueError, match=message):
        infer_layout([(path[:, :2], path)], state_names="xy", action_names="xyz", **options)


def test_each_step_of_a_relative_dimension_has_its_own_scale():
    path = walk(3, 2)
    transform = fitted(path[:-1], path[1:], relative=[0])
    chunks, first = chunks_of(path[:-1], path[1:])
    normalized = transform.normalize(chunks, first)
    assert np.allclose(np.quantile(normalized[..., 0], [0.01, 0.99], axis=0), [[-1], [1]])
    assert np.array_equal(normalized[1:, 0, 1], normalized[:-1, 1, 1])
    assert np.array_equal(transform.normalize(chunks[7, :3], first[7]), normalized[7, :3])
    assert transform.normalize(chunks.astype("f4"), first.astype("f4")).dtype == np.float32


@pytest.mark.parametrize("mode", ["quantile", "mean_std", "min_max"])
def test_a_joint_that_seldom_moves_stays_bounded_and_comes_back(mode):
    path = walk(4, 3)
    path[:, 1], path[:, 2] = 1.569 + 1e-4 * path[:, 1], 2
    path[200, 1] = 0
    transform = fitted(path[:-1], path[1:], mode)
    chunks, first = chunks_of(path[:-1], path[1:])
    assert np.abs(transform.normalize(chunks, first)).max() <= 5 + 1e-9
    assert np.abs(transform.normalize_state(1000 * path)).max() == 5
    for each in (chunks, 1000 * chunks):
        assert np.allclose(transform.unnormalize(transform.normalize(each, first), first), each, 1e-12, 1e-12)


@pytest.mark.parametrize("mode", ["quantile", "mean_std", "min_max"])
def test_without_a_bound_it_scales_as_a_normalizer(mode):
    values, running = walk(5, 3) * [1, 1e-6, 0] + 3, RunningStats()
    running.update(values)
    stats = running.statistics()
    transform = ActionTransform.fit(ActionLayout((0, 1, 2)), stats, stats, mode, bound=None)
    wanted = Normalizer(stats, mode).normalize(values + 1)
    assert np.allclose(transform.normalize(values + 1, None), wanted, 1e-12)
    assert np.allclose(transform.normalize_state(values + 1), wanted, 1e-12)


@few
@given(st.integers(0, 2**32 - 1), st.sampled_from([2 * np.pi, 360]), st.booleans(), st.booleans())
def test_angles_that_wrap_are_unwrapped_and_come_back(seed, turn, from_zero, relative):
    low, swing = 0 if from_zero else -turn / 2, np.sin(np.arange(401)[:, None] / 20) + walk(seed, 1, 0.002)
    true = low + swing * turn / 10
    given = (true - low) % turn + low
    transform = fitted(given[:-1], given[1:], relative=[0] * relative)
    layout, (chunks, first) = transform.layout, chunks_of(given[:-1], given[1:])
    true_chunks, true_first = chunks_of(true[:-1], true[1:])
    offsets = (
        layout.targets(chunks, layout.origin(first)[:, None]) - true_chunks + relative * true_first[:, None]
    )
    assert np.ptp(offsets) < 1e-9 and (not relative or np.abs(offsets).max() < 1e-9)
    assert np.ptp(layout.continuous_state(given) - true) < 1e-9
    assert np.allclose(transform.unnormalize(transform.normalize(chunks, first), first), chunks)
    assert np.allclose(layout.errors(given[1:], given[:-1]), np.abs(np.diff(true, axis=0)))


@few
@given(st.integers(0, 2**32 - 1), st.booleans(), st.booleans())
def test_quaternions_are_rotations_whatever_their_sign_and_order(seed, scalar_first, relative):
    rotations = turning(seed)
    signs = np.random.default_rng(seed).choice([-1, 1], (401, 1))
    given = np.hstack([walk(seed, 1), rotations.as_quat(scalar_first=scalar_first) * signs])
    transform = fitted(given[:-1], given[1:], relative="auto" if relative else [])
    layout, (chunks, first) = transform.layout, chunks_of(given[:-1], given[1:])
    assert [each.dimensions for each in layout.rotations + layout.state_rotations] == [(1, 2, 3, 4)] * 2
    assert layout.relative == tuple(range(5 * relative))
    if relative:
        change = rotations[:-1].inv() * rotations[1:]
        targets = layout.targets(given[1:], layout.origin(given[:-1]))[:, 1:]
        assert np.allclose(2 * np.arccos(targets[:, 3]), change.magnitude())
        assert scalar_first or np.allclose(targets, change.as_quat(canonical=True))
    flip = np.array([1, -1, -1, -1, -1])
    normalized = transform.normalize(chunks, first)
    assert np.allclose(transform.normalize(chunks * flip, first), normalized)
    assert np.allclose(transform.normalize_state(first * flip), transform.normalize_state(first))
    assert layout.errors(transform.unnormalize(normalized, first), chunks).max() < 1e-9
    assert np.allclose(np.linalg.norm(transform.unnormalize(normalized + 0.3, first)[..., 1:], axis=-1), 1)


@pytest.mark.parametrize("relative", ["auto", []])
def test_quaternions_come_back_with_the_robots_sign(relative):
    down = Rotation.from_rotvec([np.pi, 0, 0]) * Rotation.from_rotvec(
        np.sin(np.arange(401)[:, None] / [19, 23, 29]) / 3
    )
    given = down.as_quat(canonical=True)
    transform, (chunks, first) = (
        fitted(given[:-1], given[1:], relative=relative),
        chunks_of(given[:-1], given[1:]),
    )
    assert np.abs(np.diff(transform.layout.continuous_state(given), axis=0)).max() < 0.05
    assert np.allclose(transform.unnormalize(transform.normalize(chunks, first), first), chunks)
    with pytest.raises(ValueError, match="all or none"):
        fitted(given[:-1], given[1:], relative=[0])


def test_what_only_looks_like_a_rotation_is_none():
    angle, zeros, rng = np.arange(400)[:, None] / 20, np.zeros((400, 2)), np.random.default_rng(0)
    for values in (
        np.hstack([np.sin(angle), np.cos(angle), zeros]),
        np.hstack([zeros, zeros[:, :1], np.sign(np.cos(angle))]),
        np.eye(4)[np.arange(400) // 100],
        rng.uniform(-np.pi, np.pi, (400, 4)),
    ):
        layout = infer_layout([(values, values)])
        assert layout.rotations == layout.state_rotations == ()
    named = infer_layout([(angle / 9, zeros)], state_names=["yaw"], action_names="xy", angles=["yaw"])
    assert (named.rotations, named.state_rotations[0].dimensions) == ((), (0,))


@few
@seeds
def test_slopes_keep_the_actions_under_noise_on_the_state(seed):
    path = np.hstack([walk(seed, 2), turning(seed).as_quat()])
    state, names = path[:-1, [1, 0, 2, 3, 4, 5]], {"state_names": "yxabcd", "action_names": "xyabcd"}
    transform = fitted(state, path[1:], **names, relative=list("xabcd"))
    (chunks, first), (free, slopes) = chunks_of(state, path[1:]), transform.state_slopes(STEPS)
    assert free.tolist() == [1, 1, 0, 0, 0, 0]
    noise = np.random.default_rng(seed).normal(0, 0.1, first.shape) * free
    moved = transform.normalize(chunks, first) + np.tensordot(noise, slopes, 1)
    back = transform.unnormalize(moved, first + noise * transform.state_scale)
    assert transform.layout.errors(back, chunks).max() < 1e-9
