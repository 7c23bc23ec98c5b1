"""Every set under every objective, with legal actions, against equations written apart from the solver."""

import csv
import pickle

import gymnasium as gym
import numpy as np
import pytest
from scipy import sparse
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from equations import backup
from helpers import EVERY_SET, cliff, linear, masked_arrays, random_mdp, set_name
from sb3_robust.planning import FiniteMDP, episode_return, evaluate, evaluate_average, solve, solve_average
from sb3_robust.planning.solvers.traps import UnsettledError
from sb3_robust.robustness import ActionSlip, robustness_curve

every_set = pytest.mark.parametrize("settings", EVERY_SET, ids=set_name)
seeds = pytest.mark.parametrize("seed", range(3))


def random_policy(arrays):
    weights = np.random.default_rng(0).uniform(0.1, 1, arrays["action_mask"].shape) * arrays["action_mask"]
    return weights / weights.sum(axis=1, keepdims=True)


def assert_close(found, expected, mdp):
    np.testing.assert_allclose(found[mdp.live], expected[mdp.live], rtol=0, atol=2e-6)


def costly_steps(seed):
    """Every step costs, and may end the episode, so that values at gamma 1 are finite under each set."""
    arrays = masked_arrays(seed)
    arrays["transitions"] = 0.6 * arrays["transitions"] + 0.4 * arrays["terminal"]
    return arrays | {"rewards": np.where(arrays["action_mask"], arrays["rewards"] - 1.5, arrays["rewards"])}


@every_set
@seeds
@pytest.mark.parametrize("gamma", [0.9, 1.0])
def test_values_are_the_fixed_point_and_the_worst_mdp_has_them(settings, seed, gamma):
    arrays = masked_arrays(seed, episodic=seed > 0) if gamma < 1 else costly_steps(seed)
    mdp = FiniteMDP.from_arrays(**arrays)
    for policy in (None, random_policy(arrays)):
        found = solve(mdp, gamma, **settings) if policy is None else evaluate(mdp, policy, gamma, **settings)
        assert found.error_bound < 1e-9
        assert_close(found.values, backup(arrays, found.values, gamma, policy, **settings), mdp)
        assert (np.isneginf(found.q_values) == ~mdp.action_mask).all()
        played = evaluate(found.worst_mdp, found if policy is None else policy, gamma, 0)
        assert_close(played.values, found.values, mdp)
        assert found.start_value <= evaluate(mdp, found if policy is None else policy, gamma, 0).start_value + 1e-9


@every_set
def test_a_horizon_is_so_many_backups_and_evaluate_follows_its_steps(settings):
    arrays = masked_arrays(0)
    mdp, values, policy = FiniteMDP.from_arrays(**arrays), np.zeros((2, 6)), random_policy(arrays)
    for _ in range(4):
        values = [
            backup(arrays, each, 1.0, chosen, **settings) for each, chosen in zip(values, (None, policy), strict=True)
        ]
    best = solve(mdp, 1.0, horizon=4, **settings)
    assert best.actions_by_step.shape == (4, 6)
    assert_close(best.values, values[0], mdp)
    assert_close(evaluate(mdp, best, 1.0, horizon=4, **settings).values, values[0], mdp)
    assert_close(evaluate(mdp, policy, 1.0, horizon=4, **settings).values, values[1], mdp)
    with pytest.raises(ValueError, match="horizon"):
        _ = best.worst_mdp


@every_set
@seeds
def test_the_gain_is_what_each_backup_adds(settings, seed):
    arrays = masked_arrays(seed, episodic=False)
    arrays["transitions"] = 0.5 * arrays["transitions"] + 0.5 * np.eye(6)[2]  # No adversary can split it in two.
    mdp = FiniteMDP.from_arrays(**arrays)
    for policy in (None, random_policy(arrays)):
        found = solve_average(mdp, **settings) if policy is None else evaluate_average(mdp, policy, **settings)
        assert_close(found.values + found.gain, backup(arrays, found.values, 1.0, policy, **settings), mdp)
        played = evaluate_average(found.worst_mdp, found if policy is None else policy, 0)
        assert played.gain == pytest.approx(found.gain, abs=1e-8)


def test_a_periodic_chain_has_its_gain_and_a_split_one_is_refused():
    ring = FiniteMDP.from_arrays(np.roll(np.eye(50), 1, axis=1)[:, np.newaxis], np.arange(50.0))
    assert solve_average(ring, 0).gain == pytest.approx(24.5, abs=1e-9)
    with pytest.raises(ValueError, match=r"between 1 and 2.*depend on the start"):
        solve_average(FiniteMDP.from_arrays(np.eye(2)[:, np.newaxis], [1.0, 2.0]), 0)
    assert solve_average(FiniteMDP.from_arrays(np.eye(2)[:, np.newaxis], [1.0, 2.0], [1, 0]), 0).gain == 1
    with pytest.raises(ValueError, match="can terminate"):
        solve_average(random_mdp(0))


@pytest.mark.parametrize("least_stake", [0, 1])
def test_the_gambler_wins_two_times_in_five(least_stake):
    def bet(capital, stake):
        wins = capital + stake == 100
        return [(0.4, capital + stake, float(wins), wins), (0.6, capital - stake, 0.0, capital == stake)]

    stakes = {capital: range(least_stake, min(capital, 100 - capital) + 1) for capital in range(1, 100)}
    table = {capital: {stake: bet(capital, stake) for stake in stakes[capital]} for capital in stakes}
    mdp = FiniteMDP.from_table(table, np.eye(101)[50])
    best = solve(mdp, 1.0, 0)
    assert best.start_value == pytest.approx(0.4, abs=1e-9)
    assert episode_return(mdp, best, 10_000) == pytest.approx(0.4, abs=1e-9)
    assert (best.error_bound < 1e-9) == (least_stake == 1)


def test_the_cliff_and_the_forest_give_their_known_values():
    assert solve(FiniteMDP.from_env(cliff()), 1.0, 0).start_value == pytest.approx(-13, abs=1e-10)
    wait, cut = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
    forest = FiniteMDP.from_arrays([wait, cut], [[0, 0], [0, 1], [4, 2]], action_first=True)
    assert solve(forest, 0.9, 0).values == pytest.approx([26.244, 29.484, 33.484], abs=1e-9)


@pytest.mark.parametrize(
    ("env_id", "slips", "value"),
    [("FrozenLake-v1", False, 1), ("FrozenLake-v1", True, 14 / 17), ("FrozenLake8x8-v1", True, 1)],
)
def test_at_gamma_one_the_policy_does_not_walk_into_a_wall(env_id, slips, value):
    mdp = FiniteMDP.from_env(gym.make(env_id, is_slippery=slips))
    best = solve(mdp, 1.0, 0, horizon=np.inf)
    assert best.start_value == pytest.approx(value, abs=1e-9)
    assert episode_return(mdp, best, 200_000) == pytest.approx(value, abs=1e-6)


def test_at_gamma_one_values_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="not finite"):
        solve(random_mdp(0, episodic=False, lowest_reward=0.1), 1.0, 0)
    with pytest.raises(ValueError, match="adversary keeps the episode from ending"):
        solve(FiniteMDP.from_env(cliff()), 1.0, 1.0, "action", horizon=np.inf)
    with pytest.raises(ValueError, match="no limit"):
        solve(FiniteMDP.from_arrays(np.eye(2)[::-1, np.newaxis], [1.0, -1.0]), 1.0, 0)


def test_at_gamma_one_rare_endings_and_absorbing_states_are_solved():
    rare = FiniteMDP.from_arrays([[[1 - 1e-7, 1e-7]], [[0, 1]]], [-1.0, 0.0], terminal=[False, True])
    found = solve(rare, 1.0, 0)
    assert abs(found.start_value + 1e7) <= found.error_bound < 10
    unmarked = FiniteMDP.from_arrays([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[0.0, 5.0], [0.0, 0.0]], [1, 0])
    assert (solve(unmarked, 1.0, 0).start_value, solve(unmarked, 1.0, 0).actions[0]) == (5, 1)


@every_set
@pytest.mark.parametrize("n_states", [21, 400])
def test_a_gamma_near_one_takes_few_sweeps(settings, n_states, capsys):
    mdp = random_mdp(1, n_states=n_states, episodic=False)
    best = solve(mdp, 0.99999, progress_bar=True, **settings)
    assert int(capsys.readouterr().err.split("\r")[-1].split()[0]) < 500
    assert best.error_bound < 1e-8 * abs(best.start_value)


def test_a_long_corridor_is_solved():
    n, states = 30_000, np.arange(30_000)
    reached = [np.clip(states + step, 0, n - 1) for step in (-1, 1)]
    moves = [sparse.csr_array((np.ones(n), (states, each)), shape=(n, n)) for each in reached]
    best = solve(FiniteMDP.from_arrays(moves, -np.ones(n), np.eye(1, n)[0], states == n - 1), 0.99999, 0)
    assert best.start_value == pytest.approx(-(1 - 0.99999 ** (n - 1)) / (1 - 0.99999), abs=best.error_bound + 1e-6)


@pytest.mark.parametrize("uncertainty_set", ["global", "adjacent", "action"])
@pytest.mark.parametrize("n_states", [3, 700])
def test_the_error_bound_holds_however_many_outcomes_are_summed(uncertainty_set, n_states):
    mdp = FiniteMDP.from_arrays(np.full((n_states, 1, n_states), 1 / n_states), np.ones(n_states))
    found = solve(mdp, 0.9999, 0.1, uncertainty_set)
    assert np.abs(found.values - 1 / (1 - np.longdouble(0.9999))).max() <= found.error_bound < 1e-4


def test_adjacent_takes_the_mean_reward_of_an_outcome():
    mdp = FiniteMDP.from_table({0: {0: [(0.25, 0, -8.0, True), (0.5, 0, 4.0, True), (0.25, 1, 1.0, True)]}}, [1, 0])
    assert solve(mdp, 0.9, 1.0, "adjacent").start_value == pytest.approx(0.0)


def test_a_solution_goes_wherever_a_model_goes():
    mdp = FiniteMDP.from_env(cliff())
    best = pickle.loads(pickle.dumps(solve(mdp, 0.99, 0.1, "action")))
    assert evaluate_policy(best, Monitor(cliff()), 2)[0] == -17
    curve = robustness_curve(best, cliff, ActionSlip, [0, 0.2], 2000)
    assert curve.means[0] == -17
    assert curve.means[1] == pytest.approx(-28.78, abs=0.005)
    assert linear(cliff(), target_policy=best).target_policy.argmax(axis=1).tolist() == best.actions.tolist()
    assert best.predict(36, action_masks=[0, 1, 1, 0])[0] == 2


def test_with_a_horizon_predict_counts_steps_and_the_file_has_them():
    # Investing pays 3 a step later, and cashing in pays 1 now.
    rows = {
        "state": ["poor", "poor", "rich"],
        "action": ["cash", "=invest", "cash"],
        "next_state": ["poor", "rich", "poor"],
    }
    mdp = FiniteMDP.from_rows(rows | {"probability": [1, 1, 1], "reward": [1, 0, 3]}, start="poor")
    best = solve(mdp, 1.0, 0, horizon=3)
    assert best.start_value == episode_return(mdp, best) == evaluate_policy(best, Monitor(mdp.to_env(3)), 3)[0] == 4
    assert robustness_curve(best, lambda: mdp.to_env(3), ActionSlip, [0], 25).means == [4]
    best.to_csv("policy.csv")
    with open("policy.csv") as file:
        written = [row for row in csv.reader(file) if row[1] != "rich"]
    assert written == [
        ["step", "state", "action"],
        ["0", "poor", "cash"],
        ["1", "poor", "'=invest"],
        ["2", "poor", "cash"],
    ]
    for play in (lambda: episode_return(mdp, best, 5), lambda: evaluate_policy(best, Monitor(mdp.to_env(5)), 1)):
        with pytest.raises(ValueError, match="past the policy's horizon"):
            play()
    with pytest.raises(ValueError, match="horizon"):
        linear(mdp.to_env(), target_policy=best)


@pytest.mark.parametrize("settings", [{"contamination": 0}, *EVERY_SET[:4]], ids=set_name)
def test_at_gamma_one_a_policy_earns_its_values_or_none_is_given(settings, monkeypatch):
    """Tiny tables full of ties, and of loops that earn nothing."""
    # These tables are tiny, so fewer sweeps show as well that their values have no limit.
    monkeypatch.setattr("sb3_robust.planning.solvers.episodic._WORK_BEFORE_GIVING_UP", 1_000_000)
    n_solved = 0
    for generator in map(np.random.default_rng, range(25)):

        def outcome(share, generator=generator):
            return share, generator.integers(3), generator.choice([0, 0, 0, 0, 1, -1]), generator.random() < 0.3

        table = {
            s: {a: [outcome(1 / n) for n in [generator.integers(1, 3)] for _ in range(n)] for a in range(2)}
            for s in range(3)
        }
        mdp = FiniteMDP.from_table(table, [1, 0, 0])
        try:
            best = solve(mdp, 1.0, **settings)
        except UnsettledError:
            continue
        n_solved += 1
        assert evaluate(mdp, best, 1.0, **settings).start_value == pytest.approx(best.start_value, abs=1e-6)
    assert n_solved >= 12


def test_at_gamma_one_the_adversarys_tie_is_no_way_to_the_end():
    gamble = [(0.5, 1, 0, False), (0.5, 1, 1, True)]
    mdp = FiniteMDP.from_table(
        {0: {0: [(1, 1, 0, False)]}, 1: {0: [(1, 1, 0, False)], 1: [(1, 0, 0, False)], 2: gamble}}, [1, 0]
    )
    assert solve(mdp, 1, 0.1, "adjacent").actions.tolist() == [0, 2]
