"""What a map shows of a solution."""

import pandas as pd
import pytest

from sb3_robust.planning import FiniteMDP, evaluate, solve
from sb3_robust.robustness import plot_maps

LAKE = FiniteMDP.from_env("FrozenLake-v1")


def shown_values(agent):
    map_axes, bar_axes = plot_maps({"": agent}, "FrozenLake-v1").axes
    return map_axes.images[0].get_array().compressed(), bar_axes.get_ylabel()


@pytest.mark.parametrize(("horizon", "label"), [(None, "value"), (7, "value with 7 steps to go")])
def test_a_solution_shows_its_own_values_whatever_the_order_of_its_labels(horizon, label):
    settings = {"gamma": 0.8, "contamination": 0.1, "horizon": horizon}
    expected = solve(LAKE, **settings)
    rows = LAKE.to_rows()
    # A state that the environment lacks moves all the others by one position.
    longer = FiniteMDP.from_rows(pd.concat([rows, rows.head(1).assign(state=-1, probability=1, start_probability=0)]))
    for solution in (expected, solve(longer, **settings)):
        assert shown_values(solution) == (pytest.approx(expected.values[LAKE.live]), label)


def test_a_file_with_steps_shows_the_values_of_its_horizon():
    solve(LAKE, horizon=7).to_csv("policy.csv")
    expected = evaluate(LAKE, "policy.csv", 1, 0, horizon=7).values[LAKE.live]
    assert shown_values("policy.csv") == (pytest.approx(expected), "value with 7 steps to go")
