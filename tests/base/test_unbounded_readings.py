"""The table and the features tell apart the readings of an unbounded Box, whatever their size."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from helpers import ALGORITHMS, assert_same_model, counting_compiled_steps, make, tabular
from sb3_robust.envs import Simulator

both = pytest.mark.parametrize("algorithm", ALGORITHMS)


def show(state, parameters, rng):
    state[0] = parameters[0] + parameters[1] * int(3 * rng.random())


def guess(state, action, parameters, rng):
    is_right = action == round((state[0] - parameters[0]) / parameters[1])
    return 1.0 * is_right, True


def meter(lowest, gap, bounds=(-np.inf, np.inf)):
    """It shows one of three readings, and pays 1 for saying which."""
    return Simulator(show, guess, spaces.Box(*bounds), spaces.Discrete(3), {"lowest": lowest, "gap": gap})


def readings(lowest, gap):
    return np.float32(lowest + gap * np.arange(3)).reshape(3, 1)


@both
@pytest.mark.parametrize(
    ("lowest", "gap", "bounds"),
    [
        (-3e6, 2e6, (-np.inf, np.inf)),
        (101_300, 20, (0, np.inf)),
        (-90, 30, (-np.inf, 0)),
        (1e-4, 1e-4, (-3.4e38, 3.4e38)),
    ],
)
def test_readings_of_any_size_are_told_apart_also_once_loaded(algorithm, lowest, gap, bounds):
    make(algorithm, meter(lowest, gap, bounds)).learn(3000).save("model")
    model = algorithm.load("model")
    assert model.predict(readings(lowest, gap), deterministic=True)[0].tolist() == [0, 1, 2]
    assert model.predict_values(readings(lowest, gap)) == pytest.approx([1, 1, 1], abs=0.05)


@both
def test_both_rollouts_fit_the_same_scale_on_several_environments(algorithm):
    with counting_compiled_steps() as counts:
        compiled, stepwise = (
            make(algorithm, make_vec_env(lambda: meter(500, 100), 3), rollout=rollout).learn(3000)
            for rollout in ("compiled", "stepwise")
        )
    assert sum(counts) > 500
    assert compiled.policy.view("reading_fit").all()
    assert_same_model(compiled, stepwise)


def test_readings_that_are_told_apart_keep_their_scale_which_is_then_fixed():
    model = tabular(gym.make("CartPole-v1")).learn(12_000)
    assert model.policy.visits.sum() == 12_000
    assert not model.policy.is_fitting_scale


def test_the_file_of_a_policy_has_the_fitted_edges():
    tabular(meter(500, 100)).learn(3000).to_csv("policy.csv")
    rows, shown = pd.read_csv("policy.csv"), readings(500, 100).ravel()
    assert rows.action.tolist() == [0, 1, 2]
    assert ((rows.state_from <= shown) & (shown < rows.state_to)).all()
