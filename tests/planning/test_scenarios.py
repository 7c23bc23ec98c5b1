import functools
import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from helpers import tabular
from sb3_robust.cli.main import main
from sb3_robust.planning import (
    FiniteMDP,
    episode_return,
    evaluate,
    evaluate_scenarios,
    read_scenarios,
    solve,
    solve_scenarios,
)
from sb3_robust.planning.scenarios.joint_problem import JointProblem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
every_criterion = pytest.mark.parametrize("criterion", ["worst", "regret", "mean"])
COLUMNS = ["scenario", "state", "action", "next_state", "probability", "reward"]


def draw(seed, n_states, n_actions, n_scenarios=3):
    generator = np.random.default_rng(seed)
    moves = generator.dirichlet(np.full(n_states, 0.3), (n_scenarios, n_states, n_actions))
    return moves, generator.normal(size=(n_scenarios, n_states, n_actions))


def mdps(moves, rewards):
    return [FiniteMDP.from_arrays(*each, action_first=False) for each in zip(moves, rewards, strict=True)]


def values_of(moves, rewards, policy, gamma, horizon):
    states = np.arange(moves.shape[1])
    if horizon is None:
        system = np.eye(len(states)) - gamma * moves[:, states, policy[0]]
        return np.linalg.solve(system, rewards[:, states, policy[0], np.newaxis]).mean(axis=(1, 2))
    values = np.zeros(rewards.shape[:2])
    for actions in policy[::-1]:
        values = rewards[:, states, actions] + gamma * np.einsum("kst,kt->ks", moves[:, states, actions], values)
    return values.mean(axis=1)


@functools.cache
def every_value(seed, n_states, n_actions, gamma, horizon, n_scenarios=3):
    """Of each deterministic policy, in each scenario."""
    moves, rewards = draw(seed, n_states, n_actions, n_scenarios)
    policies = itertools.product(range(n_actions), repeat=n_states * (horizon or 1))
    return np.array([values_of(moves, rewards, np.reshape(each, (-1, n_states)), gamma, horizon) for each in policies])


def every_score(values, criterion, weights):
    """Higher is better. Also gives the scenarios' own optima."""
    best = values.max(axis=0)
    return {"worst": values.min(axis=1), "regret": (values - best).min(axis=1), "mean": values @ weights}[
        criterion
    ], best


@every_criterion
@pytest.mark.parametrize(
    ("n_states", "n_actions", "gamma", "horizon"), [(5, 3, 0.9, None), (3, 2, 1, 3), (2, 3, 0.8, 3)]
)
def test_no_deterministic_policy_is_better_and_a_search_cut_short_has_a_valid_bound(
    criterion, n_states, n_actions, gamma, horizon
):
    weights, sign, n_cut = np.array([0.5, 0.3, 0.2]), -1 if criterion == "regret" else 1, 0
    options = {"horizon": horizon, "weights": 10 * weights if criterion == "mean" else None}
    for seed in range(4):
        moves, rewards = draw(seed, n_states, n_actions)
        scores, best_values = every_score(every_value(seed, n_states, n_actions, gamma, horizon), criterion, weights)
        scenarios = mdps(moves, rewards)
        best = solve_scenarios(scenarios, gamma, criterion, **options)
        assert best.is_optimal
        assert (sign * best.objective, sign * best.bound) == pytest.approx((scores.max(),) * 2, abs=1e-7)
        policy = best.actions_by_step if horizon else [best.actions]
        assert best.by_scenario.value.tolist() == pytest.approx(values_of(moves, rewards, policy, gamma, horizon))
        assert best.by_scenario.best_value.tolist() == pytest.approx(best_values)
        pd.testing.assert_frame_equal(evaluate_scenarios(scenarios, best, gamma), best.by_scenario, atol=1e-8)
        for max_nodes in (1, 3):
            # With no local search, the first nodes' policies are seldom the best.
            with mock.patch("sb3_robust.planning.scenarios.branch_and_bound.Search._start"):
                cut = solve_scenarios(scenarios, gamma, criterion, max_nodes=max_nodes, **options)
            assert sign * cut.objective - 1e-9 <= scores.max() <= sign * cut.bound
            assert not cut.is_optimal or sign * cut.objective == pytest.approx(scores.max())
            n_cut += not cut.is_optimal
    assert n_cut


@pytest.mark.parametrize("n_calls", [2, 9, 25])
def test_ctrl_c_keeps_the_best_policy_and_a_valid_bound(n_calls, capsys):
    moves, rewards = draw(0, 5, 3, 6)
    calls, original = itertools.count(1), JointProblem.values

    def interrupted(*arguments):
        if next(calls) == n_calls:
            raise KeyboardInterrupt
        return original(*arguments)

    with mock.patch.object(JointProblem, "values", interrupted), pytest.warns(UserWarning, match="interrupted"):
        best = solve_scenarios(mdps(moves, rewards), 0.9, "regret", progress_bar=True)
    assert not best.is_optimal
    scores, _ = every_score(every_value(0, 5, 3, 0.9, None, n_scenarios=6), "regret", np.ones(6))
    assert best.objective + 1e-9 >= -scores.max() >= best.bound
    assert best.objective == pytest.approx(evaluate_scenarios(mdps(moves, rewards), best, 0.9).regret.max())
    assert "nodes" in capsys.readouterr().err


def test_the_unit_of_the_rewards_and_a_huge_penalty_change_nothing():
    moves, rewards = draw(0, 5, 3)
    expected = solve_scenarios(mdps(moves[:, :, :2], rewards[:, :, :2]), 0.9)
    for unit in (1e-14, 1):
        best = solve_scenarios(mdps(moves, unit * (rewards - [0, 0, 1e20])), 0.9)
        assert best.is_optimal
        assert (best.objective / unit, best.bound / unit) == pytest.approx((expected.objective,) * 2)


def as_rows(moves, rewards):
    rows = [
        (f"k{k}", f"s{s}", f"a{a}", f"s{t}", moves[k, s, a, t], rewards[k, s, a])
        for k, s, a, t in np.ndindex(moves.shape)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


@pytest.mark.parametrize("horizon", [None, 3])
def test_scenarios_are_matched_by_label_and_the_result_is_a_policy_in_each(horizon):
    moves, rewards = draw(1, 4, 3)
    expected = solve_scenarios(mdps(moves, rewards), 0.9, horizon=horizon)
    rows = as_rows(moves, rewards).sample(frac=1, random_state=0)
    apart = {name: FiniteMDP.from_rows(own) for name, own in rows.groupby("scenario")}
    assert len({tuple(mdp.state_labels) for mdp in apart.values()}) > 1
    for scenarios in (apart, read_scenarios(rows), read_scenarios(rows.rename(columns={"scenario": "idoutcome"}))):
        best = solve_scenarios(scenarios, 0.9, horizon=horizon)
        assert best.policy == {f"s{state}": f"a{action}" for state, action in expected.policy.items()}
        best.to_csv("policy.csv")
        for policy in (best, "policy.csv"):
            assert evaluate_scenarios(apart, policy, 0.9).value.tolist() == pytest.approx(expected.by_scenario.value)
    assert episode_return(apart["k1"], best, horizon or 400, 0.9) == pytest.approx(best.by_scenario.value["k1"])
    with pytest.raises(ValueError, match="number their states or actions differently"):
        evaluate_scenarios(apart, [0, 0, 0, 0], 0.9)


def test_the_policy_for_the_mean_is_that_of_the_weighted_mean_mdp():
    moves, rewards = draw(2, 8, 3)
    weights = np.array([0.7, 0.3, 0])
    best = solve_scenarios(
        dict(zip("xyz", mdps(moves, rewards), strict=True)), 0.9, "mean", weights={"z": 0, "y": 3, "x": 7}
    )
    planned = solve(FiniteMDP.from_arrays(*(np.tensordot(weights, each, 1) for each in (moves, rewards))), 0.9, 0)
    assert best.mean_model_by_scenario.value.tolist() == pytest.approx(
        values_of(moves, rewards, [planned.actions], 0.9, None)
    )
    assert best.start_value == pytest.approx(best.objective) == best.values.mean()


def test_an_sb3_model_is_scored_in_scenarios_whose_labels_are_in_another_order():
    rows = as_rows(*draw(3, 4, 2)).sample(frac=1, random_state=0)
    apart = {name: FiniteMDP.from_rows(own) for name, own in rows.groupby("scenario")}
    model = tabular(apart["k0"].to_env(20), gamma=0.5, contamination=0).learn(30_000)
    expected = evaluate_scenarios(apart, solve(apart["k0"], 0.5, 0), 0.5)
    pd.testing.assert_frame_equal(evaluate_scenarios(apart, model, 0.5), expected)


def test_what_only_some_scenarios_have_is_named():
    both = [(name, "a", "stay", "a", 1, 1) for name in ("dry", "wet")]
    rows = pd.DataFrame([*both, ("dry", "a", "ford", "a", 1, 9)], columns=COLUMNS)
    best = solve_scenarios(read_scenarios(rows), 0.5, "regret")
    assert "some scenario has no rows for it: state 'a' and action 'ford'" in str(best)
    assert (best.policy, best.objective) == ({"a": "stay"}, pytest.approx(16))
    with pytest.raises(ValueError, match=r"In the scenario 'wet'.*illegal"):
        evaluate_scenarios(read_scenarios(rows), {"a": "ford"}, 0.5)

    flood = [("wet", "a", "stay", "mud", 1, 0), ("wet", "mud", "sink", "mud", 1, -1), ("wet", "mud", "dig", "a", 1, 3)]
    rows = pd.DataFrame([both[0], *flood], columns=COLUMNS)
    apart = {name: FiniteMDP.from_rows(own, "a") for name, own in rows.groupby("scenario")}
    for scenarios in (read_scenarios(rows), apart):
        best = solve_scenarios(scenarios, 0.5)
        assert best.policy == {"a": "stay", "mud": "dig"}
        assert evaluate_scenarios(scenarios, best, 0.5).value.tolist() == pytest.approx([2, 2])

    for wrong, cause in [
        ([both[0], ("wet", "a", "swim", "a", 1, 0)], "No action of the state 'a'"),
        ([both[0], ("wet", "b", "stay", "b", 1, 0)], "No state has rows in every scenario"),
        ([both[0], ("wet", "a", "stay", "a", 0.5, 0)], "In the scenario 'wet'.*sum to 0.5"),
        ([both[0], ("", "a", "stay", "a", 1, 0)], "row 1: the scenario is missing"),
    ]:
        with pytest.raises(ValueError, match=cause):
            solve_scenarios(read_scenarios(pd.DataFrame(wrong, columns=COLUMNS)), 0.5)


def test_a_state_that_a_scenario_can_reach_and_leaves_out_is_refused_until_it_is_marked_as_an_ending():
    rows = [("dry", "a", "go", "b", 1, 1), ("wet", "a", "go", "b", 1, 1), ("dry", "b", "go", "b", 1, -1)]
    rows = pd.DataFrame(rows, columns=COLUMNS)
    apart = {name: FiniteMDP.from_rows(own, "a") for name, own in rows.groupby("scenario")}
    for use in (
        lambda: read_scenarios(rows),
        lambda: solve_scenarios(apart, 0.5),
        lambda: evaluate_scenarios(apart, "uniform", 0.5),
    ):
        with pytest.raises(ValueError, match="'wet' can reach the state 'b'"):
            use()
    marked = read_scenarios(rows.assign(terminated=[False, True, False]))
    assert solve_scenarios(marked, 0.5).by_scenario.value.tolist() == pytest.approx([0, 1])


def test_a_state_that_has_no_rows_in_any_scenario_is_shown_as_an_ending():
    rows = pd.DataFrame([("dry", "a", "go", "**a**", 1, 1), ("wet", "a", "go", "a", 1, 1)], columns=COLUMNS)
    assert "Terminal states: **a** (they have no rows" in str(solve_scenarios(read_scenarios(rows), 0.5))


def test_weights_ask_for_the_mean_and_may_stand_in_the_table():
    rows = [(name, "a", "safe", "end", 1, 1) for name in ("usual", "rare")]
    rows = pd.DataFrame(
        [*rows, ("usual", "a", "bold", "end", 1, 8), ("rare", "a", "bold", "end", 1, 0)], columns=COLUMNS
    )
    weighted = read_scenarios(rows.assign(Weight=[3, 1, 3, None]))
    assert solve_scenarios(read_scenarios(rows), 0.9, weights=[3, 1]).objective == pytest.approx(6)
    assert [solve_scenarios(weighted, 0.9, each).objective for each in (None, "worst")] == pytest.approx([6, 1])
    # It differs within a scenario, so it weighs something else.
    assert solve_scenarios(read_scenarios(rows.assign(weight=[70, 80, 90, 60])), 0.9).criterion == "worst"


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (["3", "1", "n/a", "1"], "row 2: the weight 'n/a'"),
        ([3, 1, 4, 1], r"scenario 'usual'.*one weight"),
        ([3, None, 3, None], r"scenario 'rare'.*one weight"),
    ],
)
def test_a_faulty_weight_is_refused_and_does_not_drop_the_others(weights, cause):
    rows = [(name, "a", action, "end", 1, 1) for action in ("safe", "bold") for name in ("usual", "rare")]
    with pytest.raises(ValueError, match=cause):
        read_scenarios(pd.DataFrame(rows, columns=COLUMNS).assign(weight=weights))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gamma": 1}, "below 1, or a horizon"),
        ({"criterion": "best"}, "'worst', 'regret', 'mean'"),
        ({"criterion": "mean", "weights": [1, 1]}, "shape"),
        ({"criterion": "mean", "weights": {0: 1, 1: 1, 3: 1}}, "name each"),
        ({"criterion": "mean", "weights": [1, 1, -1]}, "at least 0"),
        ({"criterion": "worst", "weights": [1, 1, 1]}, "takes no weights"),
        ({"max_nodes": 0}, "max_nodes"),
        ({"horizon": 10**9}, "too large"),
        ({"scenarios": "file.csv"}, "read_scenarios"),
        ({"scenarios": []}, "empty"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        solve_scenarios(**{"scenarios": mdps(*draw(0, 2, 2)), "gamma": 0.9, **options})


def test_the_command_knows_scenarios_by_their_column(capsys):
    rows = as_rows(*draw(4, 4, 3))
    rows.assign(cost=-rows.reward).drop(columns="reward").to_csv("costs.csv", index=False)
    main(
        [
            "plan",
            "costs.csv",
            "--gamma",
            "0.9",
            "--start",
            "s1",
            "--criterion",
            "mean",
            "--weights",
            "k2=2,k0=1,k1=1",
            "-o",
            "policy.csv",
        ]
    )
    printed, scenarios = capsys.readouterr().out, read_scenarios(rows, "s1")
    best = solve_scenarios(scenarios, 0.9, "mean", weights=[1, 1, 2])
    assert f"mean cost over the scenarios is {-best.objective:.6g}. It is optimal" in printed
    [line] = [line for line in printed.splitlines() if line.startswith("k2")]
    own, other = best.by_scenario.loc["k2"], best.mean_model_by_scenario.loc["k2"]
    expected = [-own.best_value, -own.value, own.regret, -other.value, other.regret]
    assert [*map(float, line.split()[1:])] == pytest.approx(expected, rel=1e-5, abs=1e-8)
    assert evaluate(scenarios["k2"], "policy.csv", 0.9, 0).start_value == pytest.approx(own.value)
    with pytest.raises(SystemExit, match="holds several scenarios, and takes no --radius"):
        main(["plan", "costs.csv", "--radius", "0.1"])
    with pytest.raises(ValueError, match="read_scenarios"):
        FiniteMDP.from_rows(rows)


def test_a_scenario_column_that_only_names_outcomes_leaves_a_table_as_it_was(capsys):
    Path("table.csv").write_text(",".join(COLUMNS) + "\nlow,a,go,a,0.05,0\nhigh,a,go,a,0.95,20\n")
    main(["plan", "table.csv", "--gamma", "0.5", "--contamination", "0", "-o", "policy.csv"])
    assert "not read: scenario" in capsys.readouterr().out
    assert pd.read_csv("policy.csv").value[0] == pytest.approx(38)
