import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from kinoloom.norm_stats import Normalizer, NormStats

MODES = ["quantile", "mean_std", "min_max"]
PRESETS = [None, "openpi", "lingbot", "lerobot", "gr00t", "octo", "openvla"]


def stats_of(data):
    q01, q99 = np.quantile(data, [0.01, 0.99], axis=0)
    return NormStats(mean=data.mean(0), std=data.std(0), min=data.min(0), max=data.max(0), q01=q01, q99=q99)


@pytest.fixture
def data():
    # So narrow that an epsilon shows.
    return np.random.default_rng(0).normal([1, -2, 0], [3, 0.1, 1e-6], (500, 3))


@given(
    hnp.arrays(float, hnp.array_shapes(min_dims=2, max_dims=3, max_side=12), elements=st.floats(-1e6, 1e6)),
    st.sampled_from(MODES),
    st.sampled_from(PRESETS),
)
def test_normalizing_round_trips(values, mode, preset):
    normalizer = pickle.loads(pickle.dumps(Normalizer(stats_of(values), mode, preset=preset)))
    normalized = normalizer.normalize(values)
    assert np.isfinite(normalized).all()
    tolerance = 1e-12 * max(np.abs(values).max(), 1e-6)
    np.testing.assert_allclose(normalizer.unnormalize(normalized), values, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("preset", "std_epsilon", "range_epsilon"),
    [
        (None, 0, 0),
        ("openpi", 1e-6, 1e-6),
        ("lingbot", 1e-6, 1e-6),
        ("lerobot", 1e-8, 0),
        ("gr00t", 0, 0),
        ("octo", 1e-8, 1e-8),
        ("openvla", 1e-8, 1e-8),
    ],
)
def test_each_mode_follows_the_tools_formula(data, preset, std_epsilon, range_epsilon):
    stats = stats_of(data)
    expected = {
        "mean_std": (data - stats.mean) / (stats.std + std_epsilon),
        "quantile": 2 * (data - stats.q01) / (stats.q99 - stats.q01 + range_epsilon) - 1,
        "min_max": 2 * (data - stats.min) / (stats.max - stats.min + range_epsilon) - 1,
    }
    for mode, values in expected.items():
        np.testing.assert_allclose(Normalizer(stats, mode, preset=preset).normalize(data), values, atol=1e-12)


@pytest.mark.parametrize(
    ("preset", "by_mode"),
    [
        (None, [0, 0, 0]),
        ("openpi", [-1, 0, -1]),
        ("lerobot", [-1, 0, -1]),
        ("gr00t", [0, 5, 0]),
        ("octo", [-1, 0, -1]),
        ("openvla", [0, 0, 0]),
    ],
)
def test_a_constant_dimension_lands_where_the_tool_puts_it(preset, by_mode):
    values = np.full((4, 1), 5, np.float32)
    for mode, expected in zip(MODES, by_mode, strict=True):
        normalizer = Normalizer(stats_of(values), mode, preset=preset)
        assert (normalizer.normalize(values) == expected).all()
        assert (normalizer.unnormalize(normalizer.normalize(values)) == 5).all()


def test_a_gripper_that_rarely_closes_stays_in_range():
    values = np.zeros((1000, 1))
    values[:3] = 1
    np.testing.assert_array_equal(Normalizer(stats_of(values)).normalize(values), values)


@pytest.mark.parametrize(("clip", "limit"), [(True, 1), (1.5, 1.5)])
def test_masked_dimensions_are_neither_scaled_nor_clipped(data, clip, limit):
    normalizer = Normalizer(stats_of(data), "mean_std", mask=[False, True, True], clip=clip)
    normalized = normalizer.normalize(data)
    np.testing.assert_array_equal(normalized[:, 0], data[:, 0])
    np.testing.assert_array_equal(normalizer.unnormalize(normalized)[:, 0], data[:, 0])
    assert (normalized[:, 1:].min(), normalized[:, 1:].max()) == (-limit, limit)


def test_the_mask_of_a_file_applies_unless_another_is_given():
    stats = NormStats(mean=[1, 1], std=[2, 2], mask=[True, False])
    assert Normalizer(stats, "mean_std").normalize([5, 5]).tolist() == [2, 5]
    assert Normalizer(stats, "mean_std", mask=[True, True]).normalize([5, 5]).tolist() == [2, 2]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_numpy_keeps_its_dtype(data, dtype):
    assert Normalizer(stats_of(data)).normalize(data.astype(dtype)).dtype == dtype


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_torch_keeps_dtype_device_and_gradients(data, dtype):
    torch = pytest.importorskip("torch")
    normalizer = Normalizer(stats_of(data), clip=True, mask=[True, False, True])
    x = torch.tensor(data, dtype=getattr(torch, dtype), requires_grad=True)
    for apply in (normalizer.normalize, normalizer.unnormalize):
        y = apply(x)
        torch.testing.assert_close(y, torch.tensor(apply(x.detach().double().numpy())).to(x.dtype))
        assert y.requires_grad
        assert apply(x.to("meta")).device.type == "meta"


def test_image_statistics_broadcast_over_pixels():
    stats = NormStats(mean=np.reshape([0, 1, 2], (3, 1, 1)), std=np.ones((3, 1, 1)))
    assert Normalizer(stats, "mean_std").normalize(np.zeros((2, 3, 4, 5)))[1, :, 3, 4].tolist() == [0, -1, -2]


def test_padded_statistics_are_refused_until_cut(data):
    with pytest.raises(ValueError, match=r"stats\.take"):
        Normalizer(stats_of(data)).normalize(data[:, :1])
    cut = Normalizer(stats_of(data).take(range(2))).normalize(data[:, :2])
    np.testing.assert_array_equal(cut, Normalizer(stats_of(data)).normalize(data)[:, :2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "min_max"}, "needs min, but these statistics hold only mean, std"),
        ({"mode": "zscore"}, "use one of quantile"),
        ({"mode": "mean_std"}, "std is nan at dimension 1"),
        ({"preset": "pi"}, "use one of openpi"),
        ({"mask": [True]}, "each of the 2 dimensions"),
        ({"clip": -1}, "positive"),
    ],
)
def test_misuse_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        Normalizer(NormStats(mean=[0, 0], std=[1, np.nan], q01=[0, 0], q99=[1, 1]), **options)


def test_the_package_does_not_import_torch():
    code = "import sys, kinoloom.norm_stats; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
