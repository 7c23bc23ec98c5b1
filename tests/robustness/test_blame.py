"""Successes, costs, effects, recorded steps and margins, on a world in which each is known."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure
from stable_baselines3 import PPO

from helpers import Recorder, read_tensorboard
from sb3_robust import RobustPPO, RobustQLearning
from sb3_robust.robustness import (
    RobustnessCallback,
    choose,
    compare,
    record,
    robustness_grid,
    robustness_margin,
)
from sb3_robust.robustness.intervals import cost_of, mean_of, paired_gain, rate_of

RANGES = {"heat": (0, 1), "wear": (0, 1), "gift": (-1, 1), "spare": (0, 1)}


class Oven(gym.Env):
    """Its two steps earn 10 - 6 heat - 2 wear + gift + the action. It succeeds with probability 1 - risk."""

    observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, heat=0.0, wear=0.0, gift=0.0, spare=0.0, risk=0.0, size=2.0, count=0, luck=0.0):
        vars(self).update(heat=heat, wear=wear, gift=gift, spare=spare, risk=risk, size=size, count=count, luck=luck)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._n_steps, self._reading = 0, self.np_random.random(8)
        return self._reading, {}

    def step(self, action):
        self._n_steps += 1
        self._reading[6] += self.heat  # In place.
        total = 12 - 6 * self.heat - 2 * self.wear + self.gift - self.size - self.count + float(action[0])
        info = {"made": self.np_random.random() >= self.risk, "fuel": self.heat}
        if self.heat > 0.75:
            info["overheated"] = True
        return self._reading, total / 2 + self.luck * self.np_random.normal(), self._n_steps == 2, False, info


def rests(_observation):
    return [0.0]


def pushes(_observation):
    return [0.5]


@pytest.fixture(scope="module")
def grid():
    return robustness_grid(rests, Oven, RANGES, 4, 5, success=3, costs=["overheated", "fuel"], search=False)


def test_successes_and_costs_at_the_worst_point_and_overall(grid):
    draws = np.random.default_rng(0).random((3, 100_000))
    truths = {
        "success_rate": (0, np.mean(9 - 6 * draws[0] - 2 * draws[1] + 2 * draws[2] >= 3)),
        "overheated": (2, 0.5),
        "fuel": (2, 1),
    }
    for name, (at_worst, overall) in truths.items():
        row = grid.outcomes.loc[name]
        assert row["worst"] == at_worst and row["worst_low"] <= at_worst <= row["worst_high"]
        assert row["mean"] == pytest.approx(overall, abs=0.04) and row["mean_low"] < overall < row["mean_high"]
    np.testing.assert_allclose(grid.table["cost fuel"], 2 * grid.table["heat"])
    printed = str(grid)
    assert printed.startswith("Worst return") and len(printed.splitlines()) <= 15
    assert "0% (0% to 14%)" in printed and "overheated" in printed and "too wide" in printed


def test_effects_rank_the_ranges(grid):
    assert grid.effects["effect"].round(9).to_dict() == {"heat": -6, "wear": -2, "gift": 2, "spare": 0}
    assert grid.effects.index[0] == "heat" and grid.effects.index[-1] == "spare"
    noisy = robustness_grid(rests, lambda: Oven(luck=5.0), {"heat": (0, 1)}, 2, 1, search=False)
    np.testing.assert_allclose(noisy.effects.loc["heat"], -6)  # Both ends meet the same luck.


def test_each_line_of_a_plot_joins_points_that_differ_in_its_range_alone(grid):
    bars, *panels = grid.plot(Figure()).axes
    assert [bar.get_width() for bar in bars.patches] == pytest.approx(grid.effects["effect"].tolist())
    for ax in panels:
        name = ax.get_xlabel()
        values, returns = ax.lines[0].get_data()
        point = grid.worst_point | {name: np.array(values)}
        np.testing.assert_allclose(returns, 10 - 6 * point["heat"] - 2 * point["wear"] + point["gift"])
    assert len(panels) == 4


def test_a_record_has_the_grids_episodes_step_by_step():
    ranges = {"size": (1, 3, "relative")}
    noisy = robustness_grid(pushes, lambda: Oven(heat=1.0, luck=1.0), ranges, 2, 3, search=False)
    steps = record(pushes, lambda: Oven(heat=1.0, luck=1.0), noisy.worst_point, 3)
    assert noisy.worst_point == {"size": 3}
    assert steps["reward"].sum() / 3 == pytest.approx(noisy.table["mean"].iloc[-1])
    assert steps[["episode", "step", "action_0", "terminated"]].iloc[3].tolist() == [1, 1, 0.5, True]
    assert steps["observation_6"].diff().iloc[1] == pytest.approx(1) and steps["info_overheated"].all()
    assert len(record(0 * np.ones(16, int), "FrozenLake-v1")["observation"]) > 0


def test_plot_worst_shows_what_differs_most_or_what_is_named(grid):
    figure = grid.plot_worst(Figure())
    labels = [ax.get_ylabel() for ax in figure.axes]
    assert len(labels) == 6 and "observation 6" in labels and labels[-2:] == ["action 0", "reward"]
    assert [line.get_ydata().sum() for line in figure.axes[-1].lines] == pytest.approx([1, 10])
    named = grid.plot_worst(Figure(), observations={2: "$door"}, actions=[])
    assert [ax.get_ylabel() for ax in named.axes] == ["$door", "reward"]
    with pytest.raises(ValueError, match="no observation 9"):
        grid.plot_worst(Figure(), observations=[9])


def test_a_comparison_has_gains_outcomes_and_one_episode_under_each_policy():
    policies = {"old": rests, "new": lambda _: [0.5]}
    result = compare(policies, partial(Oven, luck=0.1), RANGES, points=0, n_eval_episodes=2, success=5, costs="fuel")
    np.testing.assert_allclose(result.gains.loc["new"], 0.5)
    assert result.outcomes.loc[("new", "fuel"), "worst"] == 2
    assert str(result).startswith("new has the highest") and "may be too wide" in str(result)
    old, new = pickle.loads(pickle.dumps(result)).plot_worst(Figure()).axes[-1].lines
    np.testing.assert_allclose(new.get_ydata() - old.get_ydata(), 0.25)
    assert len(result.plot(Figure()).axes) == 5
    options = {"points": 2, "n_eval_episodes": 1}
    seeds = compare({"both": [rests, pushes]}, Oven, {"heat": (0, 1)}, success=4.2, costs="fuel", **options).outcomes
    assert seeds.loc[("both", "success_rate"), ["worst", "worst_low", "worst_high"]].tolist() == [0.5, 0, 1]
    assert "too wide" not in str(compare(policies, Oven, {"heat": (0, 1)}, success=4.2, **options))
    assert "already fails at the nominal" in str(compare(policies, Oven, {"heat": (0, 1)}, success=11, **options))


def test_later_pictures_are_of_the_policy_as_it_was_scored():
    model = PPO("MlpPolicy", Oven(), n_steps=64, learning_rate=0.1, seed=0)
    setting = [0.0]
    grids = [robustness_grid(each, Oven, {"heat": (0, 1)}, 2, 1) for each in (model, lambda _: setting)]
    before = grids[0].record_worst()
    model.learn(64)
    setting[0] = 1.0
    pd.testing.assert_frame_equal(grids[0].record_worst(), before)
    with pytest.raises(ValueError, match="has changed since"):
        grids[1].plot_worst(Figure())


@pytest.mark.parametrize("keys", [{"success": "mad"}, {"costs": ["fuel", "mad"]}])
def test_a_key_that_no_info_holds_is_named(keys):
    ranges = {"heat": (0, 1)}
    with pytest.raises(ValueError, match=r"key 'mad'.*'made'"):
        robustness_grid(rests, Oven, ranges, **keys)
    with pytest.raises(ValueError, match="key 'mad'"):
        compare({"rule": rests}, Oven, ranges, **keys)
    with pytest.raises(ValueError, match="key 'mad'"):
        choose(PPO, Oven, ranges=ranges, points=2, n_eval_episodes=1, **keys)


@pytest.mark.parametrize(
    ("ranges", "success", "share", "failure"),
    [
        ({"heat": (0, 1), "wear": (0, 1), "gift": (-1, 1)}, 7, 1 / 3, {"heat": 1 / 3, "wear": 1 / 3, "gift": -1 / 3}),
        ({"size": (0.5, 2.5, "relative")}, 8.5, 0.5, {"size": 1.75}),
        ({"size": (1, 32, "log")}, 8, 0.25, {"size": 4}),
        ({"count": (0, 10, "int")}, 6.5, 0.4, {"count": 4}),
        ({"risk": (0, 0.1), "heat": (0, 1)}, lambda info: info["fuel"] < 0.6, 0.6, {"heat": 0.6}),
        ({"heat": (0, 1)}, 3, 1, None),
    ],
)
def test_the_margin_is_where_the_first_point_fails(ranges, success, share, failure):
    margin = robustness_margin(rests, Oven, ranges, success, n_eval_episodes=1, points=2)
    assert share - 1 / 128 <= margin.share <= share
    if failure is None:
        assert margin.first_failure is None and "100%" in str(margin)
    else:
        assert {name: margin.first_failure[name] for name in failure} == pytest.approx(failure, rel=0.03)
        held = robustness_grid(rests, Oven, margin.ranges, 2, 1, success=success, search=False)
        assert held.table["success_rate"].min() == 1


def test_by_the_info_a_point_fails_below_95_percent_even_where_the_return_is_best():
    ranges = {"risk": (0, 0.2), "gift": (0, 1)}
    margin = robustness_margin(rests, Oven, ranges, "made", n_eval_episodes=100, points=2)
    assert margin.share == pytest.approx(0.25, abs=0.09)


def test_a_margin_says_when_the_nominal_point_fails_or_nothing_tells_of_success():
    margin = robustness_margin(rests, Oven, {"heat": (0, 1)}, success=11, n_eval_episodes=1)
    assert (margin.share, margin.first_failure) == (0, {"heat": 0}) and "already fails at the nominal" in str(margin)
    with pytest.raises(ValueError, match="needs success"):
        robustness_margin(rests, Oven, {"heat": (0, 1)}, n_eval_episodes=1)


@pytest.mark.parametrize("shape", ["normal", "uniform", "cliff"])
def test_the_intervals_cover_the_truth_in_93_percent_of_studies(shape):
    rng = np.random.default_rng(0)
    draw, truth = {
        "normal": (lambda: rng.normal(3, 2, 64), 3),
        "uniform": (lambda: rng.random(64), 0.5),
        "cliff": (lambda: 200.0 * (rng.random(64) > 0.2), 160),
    }[shape]
    covered = []
    for _ in range(1000):
        shared, events = draw(), (rng.random(64) < 0.02).astype(float)
        gain = paired_gain((shared + draw())[np.newaxis], shared[np.newaxis])
        pairs = [(mean_of(shared), truth), (gain, truth), (rate_of(events), 0.02), (cost_of(7 * events, 7), 0.14)]
        covered.append([estimate.low <= true <= estimate.high for estimate, true in pairs])
    assert np.mean(covered, axis=0).min() >= 0.93


def test_choose_goes_by_the_success_rate_and_shows_the_baseline_everywhere():
    options = {"n_seeds": 2, "n_eval_episodes": 1, "n_jobs": 1, "points": 2, "search": False, "n_steps": 64}
    keys = {"success": 8, "costs": ["fuel"], "criterion": "success_rate", "baseline": lambda _: [1.0]}
    choice = choose(PPO, Oven, total_timesteps=64, ranges={"heat": (0, 1)}, trainings="randomized", **options | keys)
    for rows in (choice.evidence, choice.confirmation):
        own = rows[rows["candidate"] == "baseline"]
        assert own[["success_rate", "worst success_rate", "worst cost fuel"]].mean().tolist() == [0.5, 0, 2]
    assert str(choice).startswith("Keep your baseline: no way of training beat its success rate")
    assert "baseline" in [label.get_text() for label in choice.plot().axes[0].get_yticklabels()]
    choice.to_csv("choice.csv")
    assert "baseline" in pd.read_csv("choice.csv")["set"].tolist()


def test_under_the_one_call_the_callback_logs_keeps_the_best_model():
    def model():
        return RobustPPO(
            "MlpPolicy", Oven, ranges={"heat": (0, 1)}, n_steps=16, batch_size=64, tensorboard_log="tb", seed=0
        )

    callback = RobustnessCallback(Oven, ranges={"heat": (0, 1)}, success=7, costs=["fuel"], best_model_save_path=".")
    trained = model().learn(2048, callback)
    logged = read_tensorboard("tb/RobustPPO_1")
    names = ("worst_return", "mean_return", "success_rate", "worst_cost_fuel")
    worst, mean, rate, fuel = (logged.Scalars(f"robustness/{name}")[-1] for name in names)
    assert worst.step == 2048 and mean.value - worst.value == pytest.approx(3, abs=0.3)
    assert 0.5 <= rate.value <= 0.7 and fuel.value == 2
    best = robustness_grid(RobustPPO.load("best_robust_model"), Oven, {"heat": (0, 1)}, 7, 2, search=False)
    assert best.worst_return == pytest.approx(callback.best_worst_return)
    # With more episodes it evaluates at other moments, and those play no part in what is learned.
    again = model().learn(2048, RobustnessCallback(Oven, ranges={"heat": (0, 1)}, n_eval_episodes=9))
    assert again.predict_values(np.ones(8)) == trained.predict_values(np.ones(8))


def test_with_a_frequency_the_callback_keeps_to_it_for_any_model():
    model = RobustQLearning("TabularPolicy", "FrozenLake-v1", seed=0)
    recorder = Recorder(model)
    model.learn(300, RobustnessCallback("FrozenLake-v1", ranges={"action_slip": (0, 0.2)}, eval_freq=100), None)
    assert [dump["step"] for dump in recorder.dumps if "robustness/worst_return" in dump] == [100, 200, 300]
