import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from helpers import linear
from sb3_robust.common.spaces import Observations
from sb3_robust.tdc.features import make_features

MIXED = Observations(spaces.Box(np.float32([-1, -np.inf, 0]), np.float32([1, np.inf, 3.4e38])))
OTHERS = ("partial_tiles", "fourier", "rbf", "one_hot")
LINE = Observations(spaces.Box(0, 1))


@given(
    st.sampled_from([("tiles", {}), ("tiles", {"max_size": 64}), *((name, {}) for name in OTHERS)]),
    arrays(np.float64, (5, 3), elements=st.floats(-1e300, 1e300)),
)
def test_built_in_features_stay_in_range_with_norm_at_most_one(kind, points):
    features = make_features(MIXED, *kind)
    indices, values = features.of(points)
    assert ((indices >= 0) & (indices < features.size)).all()
    assert all(len(set(row)) == features.width for row in indices)
    assert (np.linalg.norm(values, axis=1) <= 1 + 1e-12).all()
    assert np.abs(values).max(axis=1).min() > 0


def test_shared_tiles_fall_off_in_a_straight_line():
    indices, _ = make_features(LINE, "tiles", {"n_tilings": 4, "n_tiles": 2}).of(0.01 + np.arange(6)[:, None] / 8)
    assert (indices == indices[0]).sum(axis=1).tolist() == [4, 3, 2, 1, 0, 0]


def test_eight_dimensions_are_hashed_into_the_stated_size():
    features = make_features(Observations(spaces.Box(0, 1, (8,))), "tiles", None)
    indices, _ = features.of(np.random.default_rng(0).uniform(size=(1000, 8)))
    assert features.size == 2**20
    assert len(np.unique(indices)) > 0.98 * indices.size


def test_fourier_features_are_cosines():
    _, values = make_features(LINE, "fourier", {"order": 2, "decay": 0}).of(np.array([[1 / 3]]))
    assert values[0] * np.sqrt(3) == pytest.approx([1, 0.5, -0.5])


def test_radial_features_are_gaussians():
    _, values = make_features(LINE, "rbf", {"n_centers": 3, "width": 1}).of(np.array([[0.0]]))
    assert values[0] / values[0, 0] == pytest.approx(np.exp([0, -0.5, -2]))


def test_low_and_high_replace_the_bounds():
    features = make_features(MIXED, "one_hot", {"bins": [1, 4, 1], "low": [None, 0, None], "high": [None, 8, None]})
    assert features.of(np.array([[0, value, 0] for value in (-5, 1, 3, 5, 7, 50.0)]))[0].ravel().tolist() == [
        *(0, 0, 1, 2, 3, 3)
    ]


def test_a_function_and_a_matrix_of_its_results_learn_the_same():
    def describe(state, scale):
        return [scale, state / 16, state % 4 / 4]

    function = {"features": describe, "features_kwargs": {"scale": 0.5}, "initial_weights": 1}
    matrix = {"features": [describe(state, 0.5) for state in range(16)], "initial_weights": 1}
    weights = [linear("FrozenLake-v1", policy_kwargs=each).learn(2000).policy.weights for each in (function, matrix)]
    np.testing.assert_array_equal(*weights)
    assert (weights[0] != 1).all()
