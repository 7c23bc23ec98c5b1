"""What the solvers do with settings that are left out, and what their results say of them."""

import math

import pandas as pd
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN

from helpers import EVERY_SET, random_arrays, set_name, tabular
from sb3_robust.cli.main import main
from sb3_robust.planning import (
    FiniteMDP,
    episode_return,
    evaluate,
    evaluate_average,
    evaluate_scenarios,
    smallest_contamination,
    smallest_radius,
    solve,
    solve_average,
    solve_scenarios,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MDP = FiniteMDP.from_arrays(**random_arrays(0, episodic=False))
BET = pd.DataFrame(
    [("a", "bet", "won", 0.2, 0.8, 10), ("a", "bet", "lost", 0.2, 0.8, 0), ("a", "pass", "home", 1, 1, 3)],
    columns=["state", "action", "next_state", "lower", "upper", "reward"],
)


def table(*rows, **options):
    return FiniteMDP.from_rows(
        pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward"]), **options
    )


@pytest.mark.parametrize("settings", EVERY_SET, ids=set_name)
def test_a_solution_is_scored_with_its_own_settings_and_prints_them(settings):
    best, average = solve(MDP, 0.7, **settings), solve_average(MDP, **settings)
    assert evaluate(MDP, best).values == pytest.approx(best.values)
    assert evaluate_average(MDP, average).gain == pytest.approx(average.gain)
    size_name = "radius" if "radius" in settings else "contamination"
    assert f"gamma 0.7, the set {settings['uncertainty_set']} with {size_name} {settings[size_name]:g}" in str(best)
    assert f"Reward a step: {average.gain:.6g}" in str(average)


def test_what_is_given_replaces_only_that_setting():
    slipping, ball = solve(MDP, 0.9, 0.2, "action"), solve(MDP, 0.9, uncertainty_set="kl", radius=0.1)
    learner, other = (
        tabular(MDP.to_env(), gamma=0.6, contamination=0.3),
        DQN("MlpPolicy", MDP.to_env(), gamma=0.8, buffer_size=1),
    )
    for policy, given, expected in [
        (slipping, {"gamma": 0.5}, "gamma 0.5, the set action with contamination 0.2"),
        (slipping, {"contamination": 0.1, "horizon": 4}, "gamma 0.9, horizon 4, the set action with contamination 0.1"),
        (slipping, {"uncertainty_set": "global"}, "gamma 0.9, the set global with contamination 0.2"),
        (ball, {"radius": 0.3}, "gamma 0.9, the set kl with radius 0.3"),
        (ball, {"contamination": 0}, "gamma 0.9, the set global with contamination 0."),
        (solve(MDP, 0.9, 0), {"uncertainty_set": "action"}, "gamma 0.9, the set action with contamination 0.01"),
        (learner, {}, "gamma 0.6, the set global with contamination 0.3"),
        (other, {}, "gamma 0.8, the set global with contamination 0."),
        ("uniform", {}, "gamma 0.99, the set global with contamination 0.01"),
    ]:
        assert f"Settings: {expected.rstrip('.')}.\n" in str(evaluate(MDP, policy, **given))
    assert evaluate_scenarios([MDP], slipping).value[0] == evaluate(MDP, slipping.actions, 0.9, 0).start_value
    with pytest.raises(TypeError, match="Pass gamma"):
        evaluate_scenarios([MDP], "uniform")


def test_bounds_are_used_unless_another_set_is_asked_for(capsys):
    mdp = FiniteMDP.from_rows(BET)
    assert (solve(mdp).policy, evaluate(mdp, {"a": "bet"}).start_value) == ({"a": "pass"}, pytest.approx(2))
    nominal = solve(mdp, contamination=0)
    assert (nominal.start_value, evaluate(mdp, nominal, uncertainty_set="interval").start_value) == pytest.approx(
        (5, 2)
    )
    assert "bounds on the probabilities are not used" in str(nominal)
    BET.to_csv("bet.csv")
    main(["plan", "bet.csv"])
    assert "ordinary bet, robust pass" in capsys.readouterr().out
    with pytest.raises(ValueError, match="'interval'"):
        solve_scenarios([mdp, mdp], 0.9)


def test_a_ball_that_changes_nothing_says_so():
    assert "Every move is certain" in str(solve(FiniteMDP.from_env("CliffWalking-v1"), uncertainty_set="kl", radius=1))
    assert "Every move is certain" not in str(solve(MDP, uncertainty_set="kl", radius=1))


def test_global_says_that_it_holds_mean_rewards_fixed_where_they_depend_on_the_next_state(capsys):
    lake, note = FiniteMDP.from_env("FrozenLake-v1"), "holds mean rewards or costs fixed"
    assert note in str(solve(lake))
    for result in (solve(lake, contamination=0), solve(lake, uncertainty_set="action"), solve(MDP)):
        assert note not in str(result)
    lake.to_rows().to_csv("lake.csv")
    main(["plan", "lake.csv", "--contamination", "0.1,0"])
    assert note in capsys.readouterr().out


def test_the_time_limit_is_the_horizon_at_gamma_1_and_is_otherwise_said_to_be_left_out():
    rows = ("a", "near", "end", 1, 1), ("a", "far", "b", 1, 0), ("b", "far", "end", 1, 10)
    mdp, far = table(*rows, start="a", max_episode_steps=1), {"a": "far", "b": "far"}
    assert (
        solve(mdp, 1, 0).start_value,
        solve_scenarios([mdp], 1).objective,
        evaluate(mdp, far, 1, 0).start_value,
    ) == (1, 1, 0)
    assert evaluate_scenarios([mdp], far, 1).regret[0] == 1
    unlimited = solve(mdp, 1, 0, horizon=math.inf)
    assert evaluate(mdp, unlimited).start_value == pytest.approx(10)
    for result in (unlimited, solve(mdp, 0.9), solve_scenarios([mdp], 0.9)):
        assert "time limit of 1 steps is not counted" in str(result)
    # Its episodes all end within the horizon, so a longer limit needs no more actions.
    assert episode_return(mdp, solve(mdp, 1, 0, horizon=2), 50) == 10


def test_a_horizon_is_not_discounted_unless_asked(capsys):
    mdp = table(("a", "go", "a", 1, 1))
    solve(mdp, horizon=50).to_csv("policy.csv")
    assert evaluate(mdp, "policy.csv").start_value == pytest.approx(50) == evaluate(mdp, [0], horizon=50).start_value
    assert solve(mdp, 0.5, horizon=2).start_value == pytest.approx(1.5)
    pd.concat(mdp.to_rows().assign(scenario=name) for name in "xy").to_csv("scenarios.csv")
    main(["plan", "scenarios.csv", "--horizon", "50"])
    assert "over the scenarios is 50." in capsys.readouterr().out


@pytest.mark.parametrize(
    "size_of", [smallest_contamination, lambda *mdps, **more: smallest_radius(*mdps, "total_variation", **more)]
)
def test_no_size_covers_a_lower_reward(size_of):
    nominal, richer, poorer = (
        table(("a", "go", "a", stays, pay), ("a", "go", "end", 1 - stays, pay))
        for stays, pay in [(0.9, 2), (0.8, 3), (0.8, 1)]
    )
    with pytest.raises(ValueError, match="lowers a reward of state 'a'"):
        size_of(nominal, poorer)
    assert size_of(nominal, poorer, ignore_rewards=True) == size_of(nominal, richer) == pytest.approx(0.1, abs=0.012)


def test_a_model_that_expects_masks_is_not_scored_without_them_unasked():
    model = MaskablePPO("MlpPolicy", "Taxi-v4", n_steps=8, batch_size=8, policy_kwargs={"net_arch": []}, seed=0)
    with pytest.raises(ValueError, match="use_masking=True"):
        episode_return(FiniteMDP.from_env("Taxi-v4"), model)
    masked, unmasked = (
        episode_return(FiniteMDP.from_env("Taxi-v4", use_masking=each), model) for each in (True, False)
    )
    assert masked == pytest.approx(-200, abs=5) and unmasked < -250
