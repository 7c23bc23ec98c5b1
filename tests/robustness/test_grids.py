import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from helpers import cliff, tabular
from sb3_robust.envs import Simulator
from sb3_robust.planning import FiniteMDP, episode_return
from sb3_robust.robustness import ActionSlip, ParameterShift, robustness_curve, robustness_grid


def start(state, parameters, rng):
    pass


def bowl_step(state, action, parameters, rng):
    x, y, z, steepness = parameters
    return steepness * ((x - 0.25) ** 2 + (y - 1) ** 2 + z) + rng.standard_normal(), True


def bowl(steepness=100):
    """The mean return is lowest, at 0, where x is 0.25, y is 1 and z is 0."""
    parameters = {"x": 0.5, "y": 0.5, "z": 0, "steepness": steepness}
    return Simulator(start, bowl_step, spaces.Discrete(1), spaces.Discrete(1), parameters)


PLANE = {"x": (0, 1), "y": (0, 1)}


def test_the_known_worst_point_is_found_and_the_table_holds_each_point():
    grid = robustness_grid(tabular(bowl()), bowl, PLANE, 5, 400, success=0)
    assert grid.worst_point == {"x": 0.25, "y": 1}
    assert grid.worst_interval[0] < 0 < grid.worst_interval[1] and abs(grid.worst_return) < 0.1
    assert list(grid.table) == ["x", "y", "mean", "low", "high", "quantile_5", "success_rate"]
    truth = 100 * ((grid.table.x - 0.25) ** 2 + (grid.table.y - 1) ** 2)
    np.testing.assert_allclose(grid.table["mean"], truth, atol=0.2)
    np.testing.assert_allclose(grid.table.quantile_5, truth - 1.645, atol=0.35)
    np.testing.assert_allclose(grid.table.success_rate, np.where(truth == 0, 0.5, 1), atol=0.08)
    assert grid.mean_return == pytest.approx(truth.mean(), abs=0.2)
    grid.to_csv("grid.csv")
    pd.testing.assert_frame_equal(pd.read_csv("grid.csv"), grid.table)


def scrambled_step(state, action, parameters, rng):
    for _ in range(int(parameters[0])):  # So that the points share no noise.
        rng.standard_normal()
    return rng.standard_normal(), True


def test_the_worst_return_has_no_bias_where_the_lowest_mean_has():
    def flat():
        return Simulator(start, scrambled_step, spaces.Discrete(1), spaces.Discrete(1), {"x": 0})

    model = tabular(flat())
    grids = [robustness_grid(model, flat, {"x": (0, 10, "int")}, n_eval_episodes=4, seed=seed) for seed in range(30)]
    assert np.mean([grid.table["mean"].min() for grid in grids]) < -0.6
    assert abs(np.mean([grid.worst_return for grid in grids])) < 3 / np.sqrt(30 * 20)


def test_more_names_get_their_corners_and_sobol_points():
    grid = robustness_grid(tabular(bowl()), bowl, {**PLANE, "z": (0, 1), "steepness": (50, 50)}, 10, 2)
    assert len(grid.table) == 18 and grid.table[["x", "y", "z"]].isin([0, 1]).all(axis=1).sum() == 8
    assert [ax.get_xlabel() for ax in grid.plot(Figure()).axes] == ["x", "y", "z"]


def test_the_plots_mark_the_nominal_and_the_worst_point():
    model = tabular(bowl())
    heat = robustness_grid(model, bowl, {**PLANE, "z": (1 / 3, 1 / 3)}, 5).plot(Figure()).axes[0]
    assert {line.get_label(): line.get_xydata().tolist() for line in heat.lines} == {
        "nominal": [[2, 2]],
        "worst": [[1, 4]],
    }
    line = robustness_grid(model, bowl, {"x": (0.125, 2, "log")}, 5, relative=True)
    assert line.table.x.tolist() == [0.125, 0.25, 0.5, 1, 2] and line.worst_point == {"x": 0.5}
    assert line.plot(Figure()).axes[0].get_xscale() == "log"


def test_a_transition_table_gives_exact_means():
    model = tabular(cliff()).learn(50_000)
    grid = robustness_grid(model, cliff, {"action_slip": (0, 0.2), "success_rate": (0.9, 1)}, 2, 5)
    worst = FiniteMDP.from_env(ActionSlip(ParameterShift(cliff(), value=0.9), 0.2))
    assert grid.worst_point == {"action_slip": 0.2, "success_rate": 0.9}
    assert grid.worst_return == grid.table.low.min() == episode_return(worst, model)
    assert grid.table.success_rate_parameter.tolist() == [0.9, 1, 0.9, 1] and grid.plot(Figure()).axes[0].images


def test_a_rare_disaster_counts_in_a_table_with_no_time_limit():
    ridge = FiniteMDP.from_table({0: {0: [(0.999, 1, 1.0, True), (0.001, 1, -10_000.0, True)]}}, [1, 0])
    grid = robustness_grid([0, 0], ridge, {"action_slip": (0, 0.2)}, 2)
    assert grid.worst_return == pytest.approx(0.999 - 10)


def test_processes_give_the_same_grid_through_the_models_wrappers(capsys):
    env = VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2, seed=0)), 2)
    model, ranges = PPO("MlpPolicy", env, n_steps=64, seed=0).learn(512), {"length": (0.5, 0.9)}
    here, there = (robustness_grid(model, "CartPole-v1", ranges, 3, 4, n_jobs=n, progress_bar=True) for n in (1, 2))
    pd.testing.assert_frame_equal(here.table, there.table)
    assert here.worst_return == there.worst_return and "44/44" in capsys.readouterr().err
    with warnings.catch_warnings(record=True):
        assert here.table["mean"][0] == robustness_curve(model, "CartPole-v1", ParameterShift, [1], 4).means[0]


class Goal(gym.Env):
    observation_space, action_space, chance = spaces.Discrete(1), spaces.Discrete(1), 0.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        is_success = self.np_random.random() < self.chance
        return 0, float(is_success), True, False, {"is_success": True} if is_success else {}


def test_success_comes_from_the_info_or_is_nan():
    grid = robustness_grid(tabular(Goal()), Goal, {"chance": (0.2, 0.8)}, 2, 50)
    curve = robustness_curve(tabular(Goal()), Goal, lambda env, _: env, [0], 50)
    assert grid.table.success_rate.tolist() == grid.table["mean"].tolist()
    assert (curve.success_rates[0], curve.quantiles_5[0]) == (curve.means[0], 0)
    assert robustness_grid(tabular(bowl()), bowl, PLANE, 2, 2).table.success_rate.isna().all()


def test_an_interval_that_misses_a_rare_failure_is_warned_of():
    model, n_silent_misses = tabular(Goal()), 0
    for seed in range(60):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            curve = robustness_curve(
                model, Goal, lambda env, level: ParameterShift(env, level, "chance"), [1.98], seed=seed
            )
        n_silent_misses += not (
            curve.lows[0] <= 0.99 <= curve.highs[0] or "too narrow" in str(caught[0].message if caught else "")
        )
    assert n_silent_misses <= 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        robustness_curve(model, Goal, lambda env, _: env, [0])
        robustness_curve(tabular(cliff()), cliff, ActionSlip, [0])  # Its returns are alike, and exactly right.


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"points": 101}, "10,201 points"),
        ({"n_eval_episodes": 10**6}, "59,000,000 episodes"),
        ({"points": 1}, "points"),
    ],
)
def test_a_grid_past_the_limits_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        robustness_grid(tabular(bowl()), bowl, PLANE, **options)
