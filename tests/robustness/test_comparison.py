import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure

from helpers import cliff, tabular
from sb3_robust.envs import Simulator
from sb3_robust.planning import FiniteMDP, solve
from sb3_robust.robustness import ActionSlip, compare


def start(state, parameters, rng):
    state[0] = 0


def throw(state, action, parameters, rng):
    """It costs the distance between the aim and the target. Throws of different lengths share no noise."""
    target, noise = parameters
    for _ in range(int(10 * action[0])):
        rng.standard_normal()
    return -abs(action[0] - target) + noise * rng.standard_normal(), True


def darts(noise=0.0):
    return Simulator(start, throw, spaces.Box(0, 1, (1,)), spaces.Box(0, 4, (1,)), {"target": 1.0, "noise": noise})


def aim(place):
    return lambda observation: place


TARGETS = {"target": (0, 4)}


def test_the_table_holds_the_exact_figures_and_names_stay_text():
    result = compare({"=near": aim(1), "middle": [aim(2), aim(2.5)]}, darts, TARGETS, points=5, n_eval_episodes=2)
    expected = {
        "worst": [-3, -2.25],
        "mean": [-1.25, -1.03125],
        "nominal": [0, -1.25],
        "regret": [1.25] * 2,
        "n_models": [1, 2],
    }
    assert result.table[list(expected)].to_dict("list") == {
        name: pytest.approx(each) for name, each in expected.items()
    }
    assert result.runs[["name", "run", "worst"]].to_numpy().tolist() == [
        ["=near", 0, -3],
        ["middle", 0, -2],
        ["middle", 1, -2.5],
    ]
    assert len(result.by_point) == 3 * 5 and result.best == "middle"
    assert not result.is_lead_shown and "within the noise" in " ".join(str(result).split())
    result.to_csv("table.csv")
    assert pd.read_csv("table.csv")["name"].tolist() == ["'=near", "middle"]
    assert [text.get_text() for text in result.plot(Figure()).axes[0].get_legend().get_texts()][:2] == [
        "=near",
        "middle",
    ]


def dip_step(state, action, parameters, rng):
    """Both actions fail at 0.3125. Only the first shows a slope that leads there."""
    distance = abs(parameters[0] - 0.3125)
    return distance if action == 0 else 1.0 - 5.0 * (distance < 0.001), True


def test_each_policy_meets_the_worst_points_found_for_the_others():
    def valley():
        return Simulator(start, dip_step, spaces.Box(0, 1, (1,)), spaces.Discrete(2), {"x": 0.0})

    options = {"ranges": {"x": (0, 1)}, "points": 3, "n_eval_episodes": 2}
    assert compare({"flat": aim(1)}, valley, **options).table["worst"].tolist() == [1]
    result = compare({"flat": aim(1), "sloped": aim(0)}, valley, **options)
    assert (result.table["worst"].tolist(), result.best, result.is_lead_shown) == ([-4, 0], "sloped", True)


def test_a_lead_that_is_only_noise_is_seldom_called_shown():
    options = {"ranges": {"target": (2, 2)}, "n_eval_episodes": 4}
    alike = [compare({"short": aim(1), "long": aim(3)}, lambda: darts(1), seed=seed, **options) for seed in range(40)]
    assert sum(each.is_lead_shown for each in alike) <= 3
    assert compare({"short": aim(0), "right": aim(2)}, lambda: darts(1), **options).is_lead_shown


def test_models_and_solutions_are_compared_exactly_at_levels():
    careful = solve(FiniteMDP.from_env(cliff()), 0.99, 0.1, "action")
    policies = {"learned": tabular(cliff(), contamination=0).learn(100_000), "careful": careful}
    result = compare(policies, cliff, perturbation=ActionSlip, levels=[0, 0.2], n_eval_episodes=2)
    assert result.table.loc["careful", ["worst", "nominal", "regret"]].tolist() == pytest.approx(
        [-28.78, -17, 4], abs=0.01
    )
    assert (result.best, result.is_lead_shown) == ("careful", True)


def test_two_ranges_get_a_heat_map_each_and_a_diverging_policy_never_leads():
    def pendulum_rule(observation):
        return [np.nan if abs(observation[2]) > 2 else 0.0]

    ranges = {"m": (0.5, 2), "g": (5, 15)}
    result = compare(
        {"wild": pendulum_rule, "idle": aim([0])}, "Pendulum-v1", ranges, points=2, n_eval_episodes=1, search=False
    )
    assert result.best == "idle" and np.isnan(result.table.loc["wild", "worst"]) and "diverged" in str(result)
    assert [ax.get_title() for ax in result.plot(Figure()).axes if ax.images] == ["wild", "idle"]


@pytest.mark.parametrize(
    ("policies", "cause"),
    [([aim(1)], "dict from names"), ({"none": []}, "dict from names"), ({"odd": "a.zip"}, "odd cannot")],
)
def test_bad_policies_are_named(policies, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        compare(policies, darts, TARGETS)
