import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from equations import DIVERGENCES, worst_mean
from helpers import (
    BALLS,
    UNIFORM,
    Scripted,
    assert_same_model,
    linear,
    make,
    masked_arrays,
    random_arrays,
    random_mdp,
    tabular,
)
from sb3_robust import RobustDQN, RobustQLearning
from sb3_robust.planning import FiniteMDP, evaluate, smallest_radius, solve

every_ball = pytest.mark.parametrize("name", BALLS)
outcomes = st.lists(
    st.tuples(
        st.sampled_from([0.0, 0.02, 1.0, 3.0]) | st.floats(0.1, 1), st.sampled_from([-5.0, 0.0, 2.0]) | st.floats(-9, 9)
    ),
    min_size=1,
    max_size=6,
).filter(lambda pairs: any(weight for weight, _ in pairs))


def one_step(p, z):
    """An MDP whose only value is that of one pair."""
    row = [(share, state, reward, True) for state, (share, reward) in enumerate(zip(p, z, strict=True))]
    return FiniteMDP.from_table({0: {0: row}}, np.eye(len(p))[0])


def worst_probabilities(solution, n):
    q = np.zeros(n)
    for share, state, *_ in solution.worst_mdp.to_env().unwrapped.P[0][0]:
        q[state] += share
    return q


@every_ball
@settings(max_examples=60)
@given(outcomes, st.sampled_from([0, 1e-14, 1e-7, 1e-3, 0.05, 0.3, 0.9, 3, 50, 1e9]), st.booleans())
def test_a_ball_agrees_with_a_general_solver(name, pairs, radius, has_distance):
    weights, z = map(np.array, zip(*pairs, strict=True))
    p, radius, states = weights / weights.sum(), min(radius, 0.999) if name == "cvar" else radius, np.arange(len(z))
    distance = np.abs(states - states[:, np.newaxis]).astype(float)
    options = {}
    if name == "wasserstein" and has_distance:
        distance = np.random.default_rng(len(p)).integers(0, 4, distance.shape) * (distance > 0)
        options = {"set_kwargs": {"distance": distance}}
    found = solve(one_step(p, z), 0.5, uncertainty_set=name, radius=radius, **options)
    q, kept = worst_probabilities(found, len(p)), p > 0
    assert (q[~kept] == 0).all()
    assert (q.sum(), q @ z) == pytest.approx((1, found.start_value), abs=1e-12)
    if name in DIVERGENCES:
        assert DIVERGENCES[name](p[kept], q[kept]) <= radius * (1 + 1e-9) + 1e-12
    if radius < 1e-6 and name in (
        "kl",
        "likelihood",
        "chi_square",
    ):  # Too fine for the solver, and known in closed form.
        loss = np.sqrt((1 if name == "chi_square" else 2) * radius * (p @ (z - p @ z) ** 2))
        assert p @ z - found.start_value == pytest.approx(loss, rel=0.01, abs=1e-13)
    else:
        expected = worst_mean(name, p[kept], z[kept], radius, distance[np.ix_(kept, kept)])
        assert found.start_value == pytest.approx(expected, abs=2e-5)
    assert found.error_bound < 1e-11


@every_ball
def test_many_outcomes_of_very_different_sizes_stay_in_the_ball(name):
    generator = np.random.default_rng(0)
    p, z = generator.dirichlet(np.full(200, 0.2)) + 1e-15, 1e6 * generator.standard_cauchy(200)
    values = [solve(one_step(p, z), 0, uncertainty_set=name, radius=each) for each in (0, 1e-9, 0.01, 0.5)]
    assert values[0].start_value == pytest.approx(p @ z)
    assert (np.diff([each.start_value for each in values]) < 0).all()
    assert max(each.error_bound for each in values) < 1e-11 * np.ptp(z)
    if name in DIVERGENCES:
        assert DIVERGENCES[name](p, worst_probabilities(values[2], 200)) == pytest.approx(0.01, rel=1e-6)


@every_ball
@pytest.mark.parametrize("tolerance", [1e-1, 1e-4])
def test_the_error_bound_holds(name, tolerance):
    mdp = random_mdp(3, n_states=400, episodic=False)
    rough, exact = (solve(mdp, 0.95, uncertainty_set=name, radius=0.2, tolerance=each) for each in (tolerance, 0))
    assert np.abs(rough.q_values - exact.q_values).max() <= rough.error_bound + exact.error_bound
    assert rough.error_bound <= tolerance


@every_ball
def test_a_ball_does_nothing_on_the_plain_cliff_and_keeps_the_slippery_cliffs_rewards_apart(name):
    plain = solve(FiniteMDP.from_env("CliffWalking-v1"), 0.99, uncertainty_set=name, radius=0.3)
    assert plain.start_value == pytest.approx(-12.247898, abs=1e-6)
    found = solve(FiniteMDP.from_env("CliffWalkingSlippery-v1"), 0.0, uncertainty_set=name, radius=0.1)
    # Up from the start: the same state at -1 or at -100, or the one above.
    p, z = (np.array([2, 1]) / 3, [-50.5, -1]) if name == "wasserstein" else (np.full(3, 1 / 3), [-1, -100, -1])
    expected = worst_mean(name, p, np.array(z, dtype=float), 0.1, 12 * (1 - np.eye(2)))
    assert found.q_values[36, 0] == pytest.approx(expected, abs=1e-4)


@every_ball
def test_the_learner_reaches_the_planners_values(name):
    masked = FiniteMDP.from_arrays(**masked_arrays(0), max_episode_steps=3)
    slippery = FiniteMDP.from_env(gym.make("CliffWalkingSlippery-v1", max_episode_steps=100))
    radii = np.random.default_rng(0).uniform(0.05, 0.3, (6, 3))
    for mdp, radius, n_steps, slack in ((masked, radii, 200_000, 0.03), (slippery, 0.1, 1_500_000, 0.05)):
        options = {"gamma": 0.7, "uncertainty_set": name, "radius": radius}
        model = tabular(mdp.to_env(), **options, **UNIFORM).learn(n_steps, log_interval=None)
        exact = solve(mdp, **options)
        often = (model.policy.visits.numpy() > 4000) & mdp.action_mask
        assert often.sum() >= 8
        learned = model.predict_q_values(np.arange(mdp.n_states))
        np.testing.assert_allclose(learned[often], exact.q_values[often], rtol=slack, atol=slack)
        assert np.abs(solve(mdp, 0.7, 0).q_values[often] - exact.q_values[often]).max() > 2 * slack


def test_noisy_rewards_do_not_grow_the_counts_without_limit():
    rewards = np.random.default_rng(0).normal(size=3000)
    env = Scripted([(0, reward, True, False) for reward in rewards])
    model = tabular(env, uncertainty_set="cvar", radius=0.5, learning_rate=1).learn(3000)
    means, counts = model.policy.ball_rewards.numpy().T
    assert (np.count_nonzero(counts), counts.sum(), means @ counts) == pytest.approx(
        (16, 3000, rewards.sum()), abs=1e-3
    )
    assert model.predict_values(0) == pytest.approx(np.sort(rewards)[:1500].mean(), abs=0.03)


def toward_the_worst(probabilities, returns, radius):
    worst = (1 - radius) * probabilities
    worst[np.argmin(returns)] += radius
    return worst


def test_a_users_function_plans_learns_and_survives_saving():
    mdp, options = random_mdp(0, 20), {"gamma": 0.7, "uncertainty_set": toward_the_worst, "radius": 1.0}
    exact = solve(mdp, **options)
    assert exact.values == pytest.approx(solve(mdp, 0.7, uncertainty_set="total_variation", radius=1).values)
    by_path = solve(mdp, 0.7, uncertainty_set="test_balls.toward_the_worst", radius=1)
    assert by_path.start_value == exact.start_value
    model = tabular(mdp.to_env(), **options, **UNIFORM).learn(50_000)
    assert model.predict_values(np.arange(5)) == pytest.approx(exact.values[:5], abs=0.01)
    model.save("model")
    model.set_env(mdp.to_env())
    assert_same_model(RobustQLearning.load("model", env=mdp.to_env()).learn(3000), model.learn(3000))
    assert RobustQLearning.load("model", uncertainty_set="action").radius is None


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda p, z, radius: dict(enumerate(object())), "numba cannot compile <lambda>"),
        (lambda p, z, radius: p * 2, "no distribution"),
        (lambda p, z, radius: p * np.nan, "no distribution"),
        (lambda p, z, radius: np.ones(1), "no distribution"),
        (lambda p, z, radius: 1.0, "return a distribution"),
    ],
)
def test_a_bad_function_is_named(function, cause):
    with pytest.raises(ValueError, match=cause):
        solve(random_mdp(0), uncertainty_set=function, radius=0.1)
    with pytest.raises(ValueError, match=cause):
        tabular(random_mdp(0, 20).to_env(), uncertainty_set=function, radius=0.1).learn(3000)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"uncertainty_set": "kl"}, "needs a radius"),
        ({"uncertainty_set": "interval"}, "needs a radius"),
        ({"uncertainty_set": "kl", "radius": 0.1, "contamination": 0.1}, "contamination"),
        ({"uncertainty_set": "action", "radius": 0.1}, "not a radius"),
        ({"uncertainty_set": "cvar", "radius": 1}, "below 1"),
        ({"uncertainty_set": "kl", "radius": -1}, "at least 0"),
        ({"uncertainty_set": "kl", "radius": np.ones(6)}, r"shape \(6, 3\)"),
        ({"uncertainty_set": "kl", "radius": 1, "set_kwargs": {"distance": 1}}, "distance"),
        ({"uncertainty_set": "wasserstein", "radius": 1, "set_kwargs": {"distance": np.ones((6, 6))}}, "to itself"),
    ],
)
def test_a_size_that_does_not_suit_the_set_is_refused(options, cause):
    for use in (lambda: solve(random_mdp(0), **options), lambda: tabular(random_mdp(0).to_env(), **options)):
        with pytest.raises((ValueError, TypeError), match=cause):
            use()


def test_an_algorithm_that_cannot_take_a_ball_names_those_that_can():
    for build in (linear, lambda env, **options: make(RobustDQN, env, **options)):
        with pytest.raises(ValueError, match="RobustQLearning and the planner"):
            build("FrozenLake-v1", uncertainty_set="kl", radius=0.1)


def test_the_default_distance_is_refused_where_it_means_nothing_and_follows_whole_labels():
    def rows(near, far):
        columns = {"state": [near] * 2, "action": [0, 0], "next_state": [near, far], "terminated": [1, 1]}
        return FiniteMDP.from_rows(columns | {"probability": [0.5, 0.5], "reward": [1, 0]})

    options = {"uncertainty_set": "wasserstein", "radius": 1.0}
    assert solve(rows(0, 10), **options).start_value == pytest.approx(0.4)
    assert tabular(rows(0, 10).to_env(), **options).learn(50_000).predict_values(0) == pytest.approx(0.4, abs=0.01)
    for use in (
        lambda: solve(rows("a", "b"), **options),
        lambda: tabular("CartPole-v1", **options),
        lambda: tabular("Blackjack-v1", **options),
    ):
        with pytest.raises(ValueError, match="Give your own"):
            use()


def test_a_switch_on_loading_drops_the_old_size():
    tabular("FrozenLake-v1", contamination=0.3).save("model")
    model = RobustQLearning.load("model", uncertainty_set="kl", radius=0.2)
    assert (model.contamination, model.radius) == (None, 0.2)
    model.save("model")
    assert RobustQLearning.load("model", uncertainty_set="cvar").radius == 0.2
    back = RobustQLearning.load("model", uncertainty_set="action")
    assert (back.contamination, back.radius) == (0.01, None)


def test_an_interval_mdp_is_solved_between_its_own_bounds():
    arrays = random_arrays(0)
    p = arrays.pop("transitions")
    mdp = FiniteMDP.from_intervals(np.maximum(p - 0.1, 0), (p + 0.1) * (p > 0), **arrays)
    expected = solve(FiniteMDP.from_arrays(p, **arrays), 0.9, uncertainty_set="interval", radius=0.1)
    assert solve(mdp, 0.9, uncertainty_set="interval").values == pytest.approx(expected.values, abs=1e-9)
    with pytest.raises(ValueError, match="takes no radius"):
        solve(mdp, 0.9, uncertainty_set="interval", radius=0.1)

    rows = {"state": ["a"] * 2, "action": ["go"] * 2, "next_state": ["won", "lost"], "reward": [1, 0]}
    bet = FiniteMDP.from_rows(rows | {"lower": [0.2, 0.1], "upper": [0.9, 0.7]})
    assert solve(bet, uncertainty_set="interval").start_value == pytest.approx(0.3)
    assert evaluate(bet, {"a": "go"}, 0.9, 0).start_value == pytest.approx(0.2 + 0.7 * 0.7 / 1.3)
    for lower, upper in (([0.6, 0.6], [1, 1]), ([0, 0], [0.4, 0.4]), ([0.5, 0.4], [0.4, 0.9])):
        with pytest.raises(ValueError, match="state 'a' and action 'go' hold no distribution"):
            FiniteMDP.from_rows(rows | {"lower": lower, "upper": upper})


@every_ball
def test_the_smallest_radius_is_the_least_that_holds_the_feared_mdp(name):
    nominal, feared = one_step([0.5, 0.5], [0, 1]), one_step([0.7, 0.3], [0, 1])
    radius = smallest_radius(nominal, feared, name)
    assert solve(nominal, uncertainty_set=name, radius=radius).start_value == pytest.approx(0.3)
    lakes = [FiniteMDP.from_env(gym.make("FrozenLake-v1", success_rate=rate)) for rate in (0.8, 0.7)]
    radii = smallest_radius(*lakes, name, per_pair=True)
    assert radii.max() == smallest_radius(*lakes, name)
    robust = solve(lakes[0], 0.9, uncertainty_set=name, radius=radii)
    assert 0 < robust.start_value <= evaluate(lakes[1], robust, 0.9, 0).start_value + 1e-9
    with pytest.raises(ValueError, match="No radius covers"):
        smallest_radius(one_step([1, 0], [0, 1]), feared, name)


def test_the_smallest_radius_takes_a_distance():
    distance = {"distance": [[0, 9], [3, 0]]}
    assert smallest_radius(
        one_step([0.5, 0.5], [0, 1]), one_step([0.7, 0.3], [0, 1]), "wasserstein", distance
    ) == pytest.approx(0.6)
