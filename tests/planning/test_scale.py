"""Answers must not depend on the rewards' unit, on huge penalties elsewhere, or on states that can be avoided."""

import itertools
from decimal import Decimal, localcontext

import numpy as np
import pandas as pd
import pytest

from helpers import EVERY_SET, random_arrays, set_name
from sb3_robust.planning import FiniteMDP, evaluate, evaluate_average, plan_from_log, solve, solve_average
from sb3_robust.planning.solvers.traps import UnsettledError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COLUMNS = ["state", "action", "next_state", "probability", "reward"]
ORDINARY, BALL = {"contamination": 0}, {"uncertainty_set": "kl", "radius": 0.1}
OBJECTIVES = {
    "discounted": lambda mdp, **settings: solve(mdp, 0.95, **settings),
    "horizon": lambda mdp, **settings: solve(mdp, 1, horizon=9, **settings),
    "episodic": lambda mdp, **settings: solve(mdp, 1, **settings),
    "average": solve_average,
}


def table(*rows, start=None):
    return FiniteMDP.from_rows(pd.DataFrame(rows, columns=COLUMNS), start=start)


def arrays_for(objective, n_states=6):
    arrays = random_arrays(0, n_states, episodic=objective != "average")
    arrays["transitions"] = 0.7 * arrays["transitions"] + 0.3 * np.eye(n_states)[-1]
    return arrays


def figure(solution):
    return getattr(solution, "gain", solution.start_value)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("settings", [*EVERY_SET[:3], BALL], ids=set_name)
def test_the_unit_of_the_rewards_changes_nothing(objective, settings):
    arrays = arrays_for(objective)
    arrays["rewards"] = arrays["rewards"] - 2
    expected = OBJECTIVES[objective](FiniteMDP.from_arrays(**arrays), **settings)
    for unit in (1e-30, 1e-12, 1e25):
        found = OBJECTIVES[objective](
            FiniteMDP.from_arrays(**arrays | {"rewards": unit * arrays["rewards"]}), **settings
        )
        assert found.actions.tolist() == expected.actions.tolist()
        assert figure(found) / unit == pytest.approx(figure(expected), rel=1e-8)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("settings", [ORDINARY, BALL], ids=set_name)
@pytest.mark.parametrize("n_states", [6, 400])
def test_a_huge_penalty_acts_as_a_ban(objective, settings, n_states):
    arrays = arrays_for(objective, n_states)
    banned = np.random.default_rng(0).random((n_states, 3)) < [0, 0.5, 0.5]
    expected = OBJECTIVES[objective](FiniteMDP.from_arrays(**arrays, action_mask=~banned), **settings)
    found = OBJECTIVES[objective](
        FiniteMDP.from_arrays(**arrays | {"rewards": np.where(banned, -1e20, arrays["rewards"])}), **settings
    )
    assert found.actions.tolist() == expected.actions.tolist()
    assert figure(found) == pytest.approx(figure(expected), abs=1e-9)
    assert found.error_bound < 1e-9


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_a_state_of_huge_loss_does_not_blur_the_others(gamma):
    rows = [("a", "jump", "pit", 1, 9), ("pit", "pay", "end", 1, -1e20), ("a", "quit", "end", 1, 1)]
    rows += [
        ("a", "on", "b", 1, 0),
        ("b", "quit", "end", 1, 1),
        ("b", "wait", "b", 0.5, 2),
        ("b", "wait", "end", 0.5, 2),
    ]
    best = solve(table(*rows, start="a"), gamma, 0)
    assert best.policy == {"a": "on", "pit": "pay", "b": "wait"}
    assert best.start_value == pytest.approx(gamma * 2 / (1 - gamma / 2), rel=1e-10)


def test_a_log_in_a_tiny_unit_or_with_a_huge_penalty_gives_the_same_plan():
    rows = pd.DataFrame(
        [("a", "stay", "a", 1), ("a", "go", "b", 0), ("b", "stay", "b", 5)] * 20, columns=[*COLUMNS[:3], "reward"]
    )
    ruin = pd.DataFrame([("b", "go", "a", -1e20)], columns=rows.columns)
    for log, unit in ((rows.assign(reward=rows.reward * 1e-15), 1e-15), (pd.concat([rows, ruin]), 1)):
        plan = plan_from_log(log, 0.9, caution=0, start="a")
        assert (plan.policy["a"], plan.estimate / unit) == ("go", pytest.approx(45))


@pytest.mark.parametrize("gamma", [1 - 1e-7, 1 - 1e-11])
def test_a_small_lead_is_no_tie_however_long_the_future(gamma):
    best = solve(table(("s", "poor", "s", 1, 1), ("s", "good", "s", 1, 1.009)), gamma, 0)
    assert (best.policy["s"], best.start_value) == ("good", pytest.approx(1.009 / (1 - gamma), rel=1e-4))
    rows = [
        ("s", action, *outcome, pay)
        for action, pay in (("poor", 1), ("good", 1.009))
        for outcome in (("s", 1 - 1e-7), ("end", 1e-7))
    ]
    assert solve(table(*rows), 1, 0).policy["s"] == "good"


def chi_square_minimum(p, z, radius):
    """The maximum over c of the dual, in 120 digits."""
    with localcontext(prec=120):
        p, z, radius = [*map(Decimal, p)], [*map(Decimal, z)], Decimal(radius)
        p = [each / sum(p) for each in p]

        def dual(c):
            return (
                c - ((1 + radius) * sum(share * max(c - each, 0) ** 2 for share, each in zip(p, z, strict=True))).sqrt()
            )

        low, high = min(z), max(z) + (max(z) - min(z)) / radius.sqrt()
        for _ in range(330):
            left, right = (2 * low + high) / 3, (low + 2 * high) / 3
            low, high = (left, high) if dual(left) < dual(right) else (low, right)
        return float(dual(low))


@pytest.mark.parametrize("radius", [1e-30, 1e-9, 1, 1e6, 1e12, 1e14, 1e300])
def test_chi_square_keeps_its_error_bound_at_extreme_radii(radius):
    for p, z in [([1e-15, 1 - 1e-15], [-7, 3]), ([1e-13, 1e-7, 0.3, 0.7 - 1e-7], [-1, 0.3, 0.7, 0.7 + 1e-9])]:
        mdp = FiniteMDP.from_table({0: {0: [(share, 0, pay, True) for share, pay in zip(p, z, strict=True)]}}, [1])
        found = solve(mdp, 0, uncertainty_set="chi_square", radius=radius)
        assert abs(found.start_value - chi_square_minimum(p, z, radius)) <= found.error_bound < 1e-12


TRAP = [("a", "safe", "end", 1, -1e6), ("a", "risk", "b", 1, 0), ("b", "on", "end", 0.999, 0), ("b", "on", 0, 0.001, 0)]


@pytest.mark.parametrize("settings", [ORDINARY, BALL], ids=set_name)
@pytest.mark.parametrize("pays", [[-1e-3], [1, -3], [-1] + [0] * 500])
def test_at_gamma_one_a_trap_that_can_be_avoided_is_worth_minus_infinity(settings, pays):
    rows = [*TRAP, *((index, "on", (index + 1) % len(pays), 1, pay) for index, pay in enumerate(pays))]
    mdp = table(*rows, start="a")
    best = solve(mdp, 1, **settings)
    assert (best.policy["a"], best.start_value) == ("safe", -1e6)
    assert best.values[mdp.state_labels.index("b")] == best.q_values[0, 1] == -np.inf
    assert evaluate(mdp, best, 1, **settings).start_value == evaluate(best.worst_mdp, best, 1, 0).start_value == -1e6
    with pytest.raises(ValueError, match="start state 'b' is not finite"):
        solve(table(*rows, start="b"), 1, **settings)


@pytest.mark.parametrize("uncertainty_set", ["global", "adjacent", "action"])
def test_a_trap_that_the_adversary_can_force_is_an_error(uncertainty_set):
    with pytest.raises(ValueError, match="start state 'a' is not finite"):
        solve(table(*TRAP, (0, "on", 0, 1, -1), start="a"), 1, 0.1, uncertainty_set)


def test_the_average_reward_ignores_a_trap_that_can_be_avoided():
    rows = [("a", "stay", "a", 1, 1), ("a", "risk", "trap", 1, 1000), ("trap", "stay", "trap", 1, 0.9)]
    best = solve_average(table(*rows, start="a"), 0)
    assert (best.policy["a"], best.gain) == ("stay", pytest.approx(1, abs=1e-10))
    assert np.isnan(best.values[1])
    richer = table(*rows[:2], ("trap", "stay", "trap", 1, 5), start="a")
    assert evaluate_average(richer, best, 0).gain == pytest.approx(1, abs=1e-10)
    assert solve_average(richer, 0).gain == pytest.approx(5, abs=1e-10)


def test_at_gamma_one_a_prize_for_putting_off_the_end_is_not_counted():
    rows = [("a", "wait", "a", 1, 0), ("a", "borrow", "b", 1, 5), ("b", "repay", "end", 1, -3)]
    assert solve(table(*rows, start="a"), 1, 0).start_value == 2
    best = solve(table(*rows[:2], ("b", "repay", "end", 1, -8), start="a"), 1, 0)
    assert (best.start_value, best.policy["a"]) == (0, "wait")
    swing = [
        ("a", "up", "b", 1, 1),
        ("b", "down", "a", 1, -1),
        ("a", "quit", "end", 1, -2),
        ("b", "quit", "end", 1, -2),
    ]
    assert solve(table(*swing, start="a"), 1, 0).start_value == -1


def test_at_gamma_one_the_value_is_that_of_the_best_deterministic_policy():
    """Tiny tables full of traps, and of loops that earn nothing. Only endings can pay."""
    n_solved = 0
    for generator in map(np.random.default_rng, range(50)):
        moves = np.zeros((4, 2, 5))
        for pair in np.ndindex(4, 2):
            np.add.at(moves[pair], generator.integers(5, size=(n := generator.integers(1, 3))), 1 / n)
        rewards = generator.choice([0, -1], (4, 2)) + moves[..., 4] * generator.choice([-4, 0, 3], (4, 2)) * (
            moves[..., 4] == 1
        )
        totals = []
        for actions in itertools.product(range(2), repeat=4):
            chain, total = moves[range(4), actions][:, :4], rewards[range(4), actions]
            for _ in range(20):
                total, chain = total + chain @ total, chain @ chain
            totals.append(total[0])
        mdp = FiniteMDP.from_arrays(
            np.vstack([moves, moves[:1]]), np.vstack([rewards, [0, 0]]), np.eye(5)[0], np.arange(5) == 4
        )
        if max(totals) < -1000:
            with pytest.raises(UnsettledError, match="not finite"):
                solve(mdp, 1, 0)
        else:
            assert solve(mdp, 1, 0).start_value == pytest.approx(max(totals), abs=1e-8)
            n_solved += 1
    assert 25 < n_solved < 50
