import importlib
import sys
from pathlib import Path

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
from sb3_robust.robustness import ActionSlip, DomainRandomization, ParameterShift, robustness_curve, robustness_grid


def start(state, parameters, rng):
    pass


def bowl_step(state, action, parameters, rng):
    x, y, z, steepness = parameters
    return steepness * ((x - 0.25) ** 2 + (y - 1) ** 2 + z) + rng.standard_normal(), True


def bowl(steepness=100):
    """The mean return is lowest, at 0, where x is 0.25, y is 1 and z is 0."""
    parameters = {"x": 0.5, "y": 0.5, "z": 0.0, "steepness": steepness}
    return Simulator(start, bowl_step, spaces.Discrete(1), spaces.Discrete(1), parameters)


PLANE = {"x": (0, 1), "y": (0, 1)}


def test_the_known_worst_point_is_found_and_the_table_holds_each_point():
    grid = robustness_grid(tabular(bowl()), bowl, PLANE, 5, 400, success=0, search=False)
    assert grid.worst_point == {"x": 0.25, "y": 1}
    assert grid.worst_interval[0] < 0 < grid.worst_interval[1] and abs(grid.worst_return) < 0.1
    assert list(grid.table) == ["x", "y", "mean", "low", "high", "quantile_5", "success_rate"]
    truth = 100 * ((grid.table.x - 0.25) ** 2 + (grid.table.y - 1) ** 2)
    np.testing.assert_allclose(grid.table["mean"], truth, atol=0.2)
    np.testing.assert_allclose(grid.table.quantile_5, truth - 1.645, atol=0.35)
    np.testing.assert_allclose(grid.table.success_rate, np.where(truth == 0, 0.5, 1), atol=0.08)
    assert grid.mean_return == pytest.approx(100 * (1 / 12 + 1 / 16 + 1 / 3), abs=0.2)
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
    assert sorted(ax.get_xlabel() for ax in grid.plot(Figure()).axes[1:]) == ["x", "y", "z"]


def test_the_plots_mark_the_nominal_and_the_worst_point():
    model = tabular(bowl())
    heat = robustness_grid(model, bowl, {**PLANE, "z": (1 / 3, 1 / 3)}, 5, search=False).plot(Figure()).axes[0]
    assert {line.get_label(): line.get_xydata().tolist() for line in heat.lines} == {
        "nominal": [[2, 2]],
        "worst": [[1, 4]],
    }
    line = robustness_grid(model, bowl, {"x": (0.125, 2, "log")}, 5, relative=True, search=False)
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
    assert here.worst_return == there.worst_return and "100%" in capsys.readouterr().err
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


def test_a_curve_says_where_its_interval_may_miss_a_rare_failure():
    def nearly_always(env, level):
        return ParameterShift(env, level, "chance")

    curves = [robustness_curve(lambda _: 0, Goal, nearly_always, [1.98], seed=seed) for seed in range(40)]
    misses = [curve for curve in curves if not curve.lows[0] <= 0.99 <= curve.highs[0]]
    assert len(misses) > 5 and sum("can go unseen" not in str(curve) for curve in misses) <= 2
    assert "unseen" not in str(robustness_curve(lambda _: 0, Goal, nearly_always, [1]))


def flood_step(state, action, parameters, rng):
    return -50.0 * ((rng.random() + parameters[0]) % 1 < 0.01), True


def test_the_worst_interval_allows_for_a_disaster_that_another_point_has_shown():
    def river():
        return Simulator(start, flood_step, spaces.Discrete(1), spaces.Discrete(1), {"phase": 0})

    model = tabular(river())
    grids = [robustness_grid(model, river, {"phase": (0, 0.9)}, seed=seed, search=False) for seed in range(40)]
    lucky = [grid for grid in grids if grid.worst_return == 0 and grid.table["mean"].min() < 0]
    assert len(lucky) > 5 and all(-3 < grid.worst_interval[0] < -0.5 for grid in lucky)


def test_the_search_finds_a_dip_between_the_grids_points():
    coarse, searched = (
        robustness_grid(tabular(bowl()), bowl, {"x": (0, 0.7)}, 3, search=each) for each in (False, True)
    )
    assert coarse.worst_point == {"x": 0.35} and searched.worst_point["x"] == pytest.approx(0.25, abs=0.01)
    pd.testing.assert_frame_equal(coarse.table, searched.table)


def legs_step(state, action, parameters, rng):
    total = 0.0
    for leg in range(99):
        total += parameters[leg] * (1 if leg % 2 else -1) * (30 if leg == 40 else 1)
    return total, True


def test_a_hundred_ranges_are_searched_compiled_within_the_budget_and_shown_briefly(monkeypatch):
    def centipede():
        legs = {f"leg{number}": 0.5 for number in range(100)}
        return Simulator(start, legs_step, spaces.Discrete(1), spaces.Discrete(1), legs)

    monkeypatch.setattr("sb3_robust.robustness.episodes.play_model", None)
    grid = robustness_grid(tabular(centipede()), centipede, {"leg*": (0, 1)}, n_eval_episodes=1)
    assert (len(grid.table), grid.worst_return, grid.idle) == (64 + 32, -79, ["leg99"])
    assert grid.n_searched <= 40 + 16 * 100 and len(str(grid)) < 400 and "leg40 1" in str(grid)
    assert (labels := [ax.get_xlabel() for ax in grid.plot(Figure()).axes])[1] == "leg40" and len(labels) == 12


class Crop(gym.Env):
    """Forty days, and then a harvest, which is NaN in a frost."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(1)
    harvest, colour, frost = 10.0, 1.0, 0.0

    def reset(self, *, seed=None, options=None):
        self._day = 0
        return np.float32([0]), {}

    def step(self, action):
        self._day += 1
        pay = np.nan if 0.4 < self.frost < 0.6 else self.harvest
        return np.float32([self._day]), pay if self._day == 40 else 0.0, self._day == 40, False, {}


def test_only_a_range_that_changes_nothing_is_called_idle():
    grid = robustness_grid(lambda _: 0, Crop, {"harvest": (5, 10), "colour": (0, 1)}, 2, 1)
    assert grid.idle == ["colour"] and "changed nothing in any episode: colour" in str(grid)


def test_a_range_that_acts_seldom_is_not_called_idle():
    class Hail(Crop):
        def step(self, action):
            return np.float32([1]), -self.frost * (self._luck < 0.05), True, False, {}

        def reset(self, *, seed=None, options=None):
            self._luck = np.random.default_rng(seed).random()
            return super().reset()

    grids = [robustness_grid(lambda _: 0, Hail, {"frost": (1, 2)}, 2, 5, seed=seed) for seed in range(10)]
    hit_late = [grid for grid in grids if not grid.table["mean"].any() and grid.worst_return < 0]
    assert hit_late and not any(grid.idle for grid in hit_late)


def test_a_point_with_no_finite_return_is_the_worst_and_is_shown():
    grid = robustness_grid(lambda _: 0, Crop, {"frost": (0, 1), "harvest": (-5, 10)}, 3, 1)
    assert grid.worst_point["frost"] == 0.5 and np.isnan([grid.worst_return, grid.mean_return]).all()
    assert "diverged" in str(grid) and grid.plot(Figure()).axes


class OwnDraws(gym.Wrapper):
    def reset(self, **options):
        self.unwrapped.harvest = np.random.uniform(0, 100)
        return self.env.reset(**options)


@pytest.mark.parametrize("randomized", [OwnDraws, lambda env: DomainRandomization(env, {"harvest": (0, 100)})])
def test_a_grid_over_a_randomized_environment_scores_its_own_points(randomized):
    grid = robustness_grid(lambda _: 0, lambda: randomized(Crop()), {"harvest": (1, 2, "relative")}, 2, 2)
    assert grid.table["mean"].tolist() == [10, 20]


def test_a_randomized_slip_gives_way_to_the_grids_and_the_score_is_exact_again():
    model, ranges = tabular(cliff()).learn(50_000), {"action_slip": (0, 0.2)}
    plain, randomized = (
        robustness_grid(model, env, ranges, 2) for env in (cliff, lambda: DomainRandomization(cliff(), ranges))
    )
    assert randomized.table["mean"].tolist() == pytest.approx(plain.table["mean"].tolist())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"points": 101}, "10,201 points"),
        ({"n_eval_episodes": 10**6}, "170,800,000 episodes"),
        ({"points": 1}, "points"),
    ],
)
def test_a_grid_past_the_limits_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        robustness_grid(tabular(bowl()), bowl, PLANE, **options)


def test_workers_play_an_environment_as_it_is_after_an_edit(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "paying", raising=False)

    def means(pay):
        Path("paying.py").write_text(
            "import gymnasium as gym\n"
            f"def make(): return gym.wrappers.TransformReward(gym.make('CartPole-v1', 1), lambda _: {pay})\n"
        )
        make = importlib.reload(importlib.import_module("paying")).make
        return robustness_grid(lambda _: 0, make, {"length": (1, 2)}, 2, 1, search=False, n_jobs=2).table["mean"]

    assert [*means(1), *means(20)] == [1, 1, 20, 20]
