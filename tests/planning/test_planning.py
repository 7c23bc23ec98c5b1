import itertools
from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from helpers import SETS, cliff, random_arrays, random_mdp
from sb3_robust.kernels.sets import make_set
from sb3_robust.planning import FiniteMDP, episode_return, evaluate, smallest_contamination, solve
from sb3_robust.planning.solvers.objectives import make_game
from sb3_robust.robustness import ActionSlip, ParameterShift, RandomJump, WorstJump

seeds = st.integers(0, 10_000)
levels = st.floats(0, 1)
SETTINGS = [(0, "global"), (0.05, "global"), (0.2, "global"), (0.1, "adjacent"), (0.1, "action")]


def robust_operator(arrays, q_values, gamma, contamination, uncertainty_set, policy=None):
    """The equations of docs/guides/sets.md, written apart from the package."""
    transitions, rewards, terminal = arrays["transitions"], arrays["rewards"], arrays["terminal"]
    values = q_values.max(axis=1) if policy is None else (policy * q_values).sum(axis=1)
    if uncertainty_set == "action":
        values = (1 - contamination) * values + contamination * q_values.min(axis=1)
    values = np.where(terminal, 0.0, values)
    nominal = rewards + gamma * transitions @ values
    if uncertainty_set == "action":
        return nominal
    if uncertainty_set == "global":
        worst = rewards + gamma * values[(arrays["start_distribution"] > 0) | terminal].min()
    else:
        outcomes = np.where(transitions > 0, rewards[..., np.newaxis] + gamma * values, np.inf)
        worst = outcomes.min(axis=(1, 2))[:, np.newaxis]
    return (1 - contamination) * nominal + contamination * worst


@pytest.mark.parametrize(
    ("env_id", "gamma", "n_live", "expected"),
    [
        ("FrozenLake-v1", 0.96, 11, [0.227263, 0.085021, 0.010315, 0.053183, 0.106312]),
        ("FrozenLake8x8-v1", 0.99, 53, [0.414640, 0.031859, 0.000175, 0.062292, 0.178409]),
        ("CliffWalking-v1", 0.99, 37, [-12.247898, -17.743166, -54.184427, -33.629171, -33.629171]),
        ("Taxi-v4", 0.8, 400, [-2.988256, -3.779216, -4.767358, -7.709354, -7.709354]),
    ],
)
def test_optimal_start_values(env_id, gamma, n_live, expected):
    mdp = FiniteMDP.from_env(env_id)
    assert mdp.live.sum() == n_live
    assert [solve(mdp, gamma, *setting).start_value for setting in SETTINGS] == pytest.approx(expected, abs=6e-7)


@pytest.mark.parametrize(
    ("env_id", "setting", "expected"),
    [
        ("CliffWalking-v1", (0, "global"), [-13, -45.80, -83.48, -127.45]),
        ("CliffWalking-v1", (0.1, "global"), [-13, -45.80, -83.48, -127.45]),
        ("CliffWalking-v1", (0.1, "adjacent"), [-17, -21.93, -28.78, -38.90]),
        ("CliffWalking-v1", (0.1, "action"), [-17, -21.93, -28.78, -38.90]),
        ("FrozenLake8x8-v1", (0, "global"), [0.863, 0.545, 0.334, 0.199]),
        ("FrozenLake8x8-v1", (0.1, "global"), [0.739, 0.446, 0.273, 0.166]),
        ("FrozenLake8x8-v1", (0.1, "adjacent"), [0.847, 0.596, 0.394, 0.244]),
        ("FrozenLake8x8-v1", (0.1, "action"), [0.878, 0.589, 0.374, 0.227]),
    ],
)
def test_returns_of_the_optimal_policies_when_actions_slip(env_id, setting, expected):
    mdp = FiniteMDP.from_env(env_id)
    actions = solve(mdp, 0.99, *setting).actions
    returns = [episode_return(ActionSlip.on_mdp(mdp, slip), actions, 200) for slip in (0, 0.1, 0.2, 0.3)]
    assert returns == pytest.approx(expected, rel=2e-4, abs=6e-4)


@given(seeds, levels, st.sampled_from(SETS), st.booleans(), st.booleans())
def test_solutions_are_fixed_points(seed, contamination, uncertainty_set, episodic, optimal):
    arrays = random_arrays(seed, episodic=episodic, n_unreachable=2)
    mdp, settings = FiniteMDP.from_arrays(**arrays), (0.9, contamination, uncertainty_set)
    policy = None if optimal else np.random.default_rng(seed).dirichlet(np.ones(3), 8)
    q_values = (solve(mdp, *settings) if optimal else evaluate(mdp, policy, *settings)).q_values
    image = robust_operator(arrays, q_values, *settings, policy)
    np.testing.assert_allclose(image[mdp.live], q_values[mdp.live], rtol=0, atol=1e-9)


@given(seeds, levels, st.sampled_from(SETS))
def test_the_operators_contract(seed, contamination, uncertainty_set):
    arrays, gamma = random_arrays(seed, episodic=False), 0.8
    mdp, values = FiniteMDP.from_arrays(**arrays), np.random.default_rng(seed).normal(scale=10, size=(2, 6))
    distance = np.abs(values[0] - values[1]).max()
    game = make_game(mdp, make_set(uncertainty_set, contamination), gamma, None)
    images = [each + game.residual(np.append(each, [0.0, 0.0]))[:6] for each in values]
    assert np.abs(images[0] - images[1]).max() <= gamma * distance + 1e-12


@given(seeds, st.sampled_from(SETS), st.sampled_from([1e-1, 1e-3, 1e-6]))
def test_the_error_bound_holds(seed, uncertainty_set, tolerance):
    mdp = random_mdp(seed, episodic=seed % 2 == 0)
    rough, exact = (solve(mdp, 0.95, 0.1, uncertainty_set, tolerance=each) for each in (tolerance, 0))
    assert np.abs(rough.q_values - exact.q_values).max() <= rough.error_bound + exact.error_bound
    assert rough.error_bound <= tolerance
    assert exact.error_bound < 1e-11


@pytest.mark.parametrize("gamma", [0.3, 0.9, 0.999])
@pytest.mark.parametrize("tolerance", [0, 1e4])
def test_the_error_bound_holds_in_exact_fractions_from_the_first_sweep_to_the_last_bit(gamma, tolerance):
    found = solve(FiniteMDP.from_arrays([[[1.0]]], [[1.0]]), gamma, 0, tolerance=tolerance)
    error = abs(Fraction(found.start_value) - 1 / (1 - Fraction(gamma)))
    assert 0 < error <= found.error_bound


@given(seeds, st.floats(0.01, 1), st.booleans())
def test_no_kernel_of_the_global_set_scores_below_the_certificate_and_the_worst_attains_it(seed, level, episodic):
    arrays, generator = random_arrays(seed, episodic=episodic), np.random.default_rng(seed)
    policy = generator.dirichlet(np.ones(3), 6)
    certified = evaluate(FiniteMDP.from_arrays(**arrays), policy, 0.9, level)

    def values_against(adversary):
        kernel = ((1 - level) * arrays["transitions"] + level * adversary) * ~arrays["terminal"]
        moves, rewards = np.einsum("sa,sat->st", policy, kernel), (policy * arrays["rewards"]).sum(axis=1)
        return np.linalg.solve(np.eye(6) - 0.9 * moves, rewards)[~arrays["terminal"]]

    bound = certified.values[~arrays["terminal"]]
    for _ in range(20):
        assert (values_against(generator.dirichlet(np.full(6, 0.1), (6, 3))) >= bound - 1e-9).all()
    worst = np.where(arrays["terminal"], 0.0, certified.values).argmin()
    np.testing.assert_allclose(values_against(np.eye(6)[worst]), bound, rtol=0, atol=1e-9)


@given(seeds, levels)
def test_global_is_an_ordinary_problem_with_a_shorter_horizon(seed, contamination):
    arrays = random_arrays(seed, episodic=False)
    robust = solve(FiniteMDP.from_arrays(**arrays), 0.9, contamination)
    arrays["rewards"] = arrays["rewards"] + 0.9 * contamination * robust.values.min()
    ordinary = solve(FiniteMDP.from_arrays(**arrays), 0.9 * (1 - contamination), 0.0)
    np.testing.assert_allclose(robust.q_values, ordinary.q_values, rtol=0, atol=1e-8)


@pytest.mark.parametrize("uncertainty_set", SETS)
def test_without_contamination_the_best_of_all_policies_is_found(uncertainty_set):
    arrays, states = random_arrays(0, n_states=4, episodic=False), np.arange(4)
    every_policys = [
        np.linalg.solve(np.eye(4) - 0.9 * arrays["transitions"][states, actions], arrays["rewards"][states, actions])
        for actions in itertools.product(range(3), repeat=4)
    ]
    best = solve(FiniteMDP.from_arrays(**arrays), 0.9, 0.0, uncertainty_set)
    np.testing.assert_allclose(best.values, np.max(every_policys, axis=0), rtol=0, atol=1e-9)


@given(seeds, st.floats(0.01, 1), st.floats(0.1, 1e4))
def test_smoothing_lowers_values_within_its_bound(seed, contamination, smoothing):
    mdp = random_mdp(seed, episodic=seed % 2 == 0)
    hard, soft = (evaluate(mdp, "uniform", 0.9, contamination, smoothing=each).values for each in (None, smoothing))
    gaps = (hard - soft)[mdp.live]
    assert gaps.min() >= -1e-9
    assert gaps.max() <= 0.9 * contamination * np.log(6) / (smoothing * 0.1) + 1e-9


def test_smoothing_attains_its_bound_where_all_states_are_alike():
    mdp = FiniteMDP.from_arrays(np.full((4, 1, 4), 0.25), np.full((4, 1), 1e6))
    soft = evaluate(mdp, "uniform", 0.9, 0.5, smoothing=2.0, tolerance=0).start_value
    assert 1e7 - soft == pytest.approx(0.9 * 0.5 * np.log(4) / (2.0 * 0.1), abs=1e-5)


def test_sparse_and_dense_arrays_agree():
    arrays = random_arrays(0)
    dense = solve(FiniteMDP.from_arrays(**arrays))
    arrays["transitions"] = sparse.coo_array(arrays["transitions"].reshape(-1, 6))
    np.testing.assert_array_equal(solve(FiniteMDP.from_arrays(**arrays)).q_values, dense.q_values)


def test_an_mdp_survives_the_trip_through_an_environment():
    mdp = FiniteMDP.from_env("FrozenLake-v1")
    again = FiniteMDP.from_env(mdp.to_env())
    assert again.max_episode_steps == 100
    np.testing.assert_array_equal(solve(again).q_values, solve(mdp).q_values)


class WindyLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


@pytest.mark.parametrize(
    ("make_env", "reason"),
    [
        (lambda: "Blackjack-v1", "no transition table"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (WindyLake, "step or reset of its own"),
        (lambda: gym.wrappers.TransformReward(cliff(), abs), "TransformReward"),
    ],
)
def test_an_environment_that_departs_from_a_table_is_refused(make_env, reason):
    with pytest.raises(ValueError, match=reason):
        FiniteMDP.from_env(make_env())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"transitions": np.full((6, 3, 6), 0.1)}, "sum to 0.6"),
        ({"transitions": np.ones((6, 3))}, "shape"),
        ({"rewards": np.full((6, 3), np.nan)}, "finite"),
        ({"start_distribution": np.ones(6)}, "start_distribution"),
        ({"terminal": [5]}, "one boolean for each"),
    ],
)
def test_bad_arrays_are_refused(change, reason):
    with pytest.raises(ValueError, match=reason):
        FiniteMDP.from_arrays(**{**random_arrays(0), **change})


@pytest.mark.parametrize("policy", [[0] * 5, [3] * 6, [-1] * 6, [0.5] * 6, np.ones((6, 3)), "greedy"])
def test_a_bad_policy_is_refused(policy):
    with pytest.raises(ValueError, match="policy"):
        evaluate(random_mdp(0), policy)


def test_smallest_contamination_of_known_shifts():
    lake = FiniteMDP.from_env("FrozenLake-v1")
    assert smallest_contamination(lake, lake) == 0
    assert smallest_contamination(lake, WorstJump.on_mdp(lake, 0.3)) == pytest.approx(0.3)
    assert smallest_contamination(lake, RandomJump.on_mdp(lake, 0.2)) == pytest.approx(0.2 * 10 / 11)
    icier = FiniteMDP.from_env(ParameterShift(gym.make("FrozenLake-v1"), 0.6))
    assert smallest_contamination(lake, icier) == pytest.approx(0.4)


@given(seeds, st.floats(0.01, 0.99))
def test_smallest_contamination_is_the_least_that_covers(seed, share):
    arrays = random_arrays(seed, episodic=False)
    nominal = arrays["transitions"]
    shifted = (1 - share) * nominal + share * np.random.default_rng(seed).dirichlet(np.ones(6), (6, 3))
    level = smallest_contamination(*(FiniteMDP.from_arrays(each, arrays["rewards"]) for each in (nominal, shifted)))
    assert (shifted - (1 - level) * nominal).min() >= -1e-12
    assert (shifted - (1 - level + 1e-6) * nominal).min() < 0
