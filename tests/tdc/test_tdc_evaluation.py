import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from helpers import Scripted, assert_same_model, linear, random_arrays, random_mdp
from sb3_robust import RobustTDC
from sb3_robust.base.online.update_interface import update_from_all
from sb3_robust.planning import FiniteMDP, TDCObjective, evaluate
from sb3_robust.planning.mdp.chains import chain_of, stationary_distribution
from sb3_robust.robustness import ExactErrorCallback

seeds = st.integers(0, 10_000)
smoothings = st.sampled_from([None, 0.5, 5.0])


def random_problem(seed):
    """Features, theta, a target and a behaviour."""
    generator = np.random.default_rng(seed)
    return generator.uniform(size=(6, 3)), generator.normal(size=3), *generator.dirichlet(np.full(3, 3), (2, 6))


@given(seeds, st.floats(0, 1), smoothings, st.booleans())
def test_the_gradient_agrees_with_finite_differences(seed, contamination, smoothing, episodic):
    features, theta, target, behavior = random_problem(seed)
    mdp = random_mdp(seed, episodic=episodic)
    objective = TDCObjective(mdp, target, features, 0.9, contamination, smoothing=smoothing, behavior_policy=behavior)
    differences = approx_fprime(theta, lambda weights: objective(weights).value, 1e-7)
    np.testing.assert_allclose(objective(theta).gradient, differences, atol=1e-5)


@given(seeds, st.floats(0, 1), smoothings, st.booleans(), st.booleans())
def test_the_expected_step_at_the_ideal_omega_descends_the_objective(seed, level, smoothing, episodic, off_policy):
    features, theta, target, behavior = random_problem(seed)
    behavior = behavior if off_policy else target
    arrays = random_arrays(seed, episodic=episodic)
    mdp, settings = FiniteMDP.from_arrays(**arrays), {"smoothing": smoothing, "behavior_policy": behavior}
    exact = TDCObjective(mdp, target, features, 0.9, level, **settings)(theta)
    settings.update(gamma=0.9, contamination=level, target_policy=target, policy_kwargs={"features": features})
    model = linear(mdp.to_env(), learning_rate=0, **settings).learn(3000, log_interval=None)  # Finds the anchors.

    shares = stationary_distribution(chain_of(mdp._table, behavior), mdp.start_distribution, None)
    weights, omega = model.policy.view("weights"), model.policy.view("secondary_weights")
    learner, mean_steps = model._make_learner(is_masked=False), np.zeros((2, 3))
    for state, action, reached in np.argwhere(arrays["transitions"] * mdp.live[:, None, None]):
        weights[:], omega[:] = theta, exact.ideal_secondary_weights
        transition = (state, action, arrays["rewards"][state, action], reached, arrays["terminal"][reached])
        *columns, ending = (np.array([each]) for each in transition)
        update_from_all(learner.arrays, *columns, None, ending.astype(np.int8), 1.0, 1.0, model._stream, np.zeros(4))
        probability = shares[state] * behavior[state, action] * arrays["transitions"][state, action, reached]
        mean_steps += probability * np.array([weights - theta, omega - exact.ideal_secondary_weights])
    np.testing.assert_allclose(mean_steps, [-exact.gradient / 2, np.zeros(3)], atol=1e-8)


@pytest.mark.parametrize("smoothing", [None, 2.0])
@pytest.mark.parametrize("off_policy", [False, True])
@pytest.mark.parametrize("episodic", [False, True])
def test_one_hot_features_reach_the_exact_smoothed_value(smoothing, off_policy, episodic):
    mdp, target = (
        random_mdp(0, 50, episodic=episodic, lowest_reward=0.5, n_unreachable=2),
        np.tile([0.6, 0.3, 0.1], (8, 1)),
    )
    model = linear(
        mdp.to_env(),
        learning_rate=LinearSchedule(0.01, 0.0, 1.0),
        secondary_learning_rate=LinearSchedule(0.02, 0.0, 1.0),
        gamma=0.7,
        contamination=0.3,
        smoothing=smoothing,
        target_policy=target,
        behavior_policy="uniform" if off_policy else None,
    ).learn(2_000_000, log_interval=None)

    def distance(policy, contamination, smoothing):
        exact = evaluate(mdp, policy, 0.7, contamination, smoothing=smoothing).values
        return np.abs(model.predict_values(np.arange(8)) - exact)[mdp.live].max()

    assert distance(target, 0.3, smoothing) < 0.02
    assert min(distance(target, 0.0, None), distance("uniform", 0.3, smoothing)) > 0.06


@pytest.mark.parametrize("start", [-1e12, 1e12])
def test_large_values_and_large_smoothing_do_not_overflow(start):
    mdp, theta = random_mdp(0), start * np.arange(1, 7)
    settings = {"contamination": 0.5, "target_policy": "uniform", "policy_kwargs": {"initial_weights": theta}}
    soft, hard = (linear(mdp.to_env(), smoothing=each, **settings).learn(1000) for each in (1e12, None))
    np.testing.assert_allclose(soft.policy.weights, hard.policy.weights, rtol=1e-9)
    objectives = [TDCObjective(mdp, "uniform", np.eye(6), smoothing=each)(theta).value for each in (1e12, None)]
    assert objectives[0] == pytest.approx(objectives[1])


def test_with_the_papers_settings_the_gradient_falls_ten_thousand_times():
    histories = []
    for seed in range(10):
        features = np.random.default_rng([seed, 1]).uniform(size=(16, 5))
        callback = ExactErrorCallback(100_000)
        linear(
            "FrozenLake-v1",
            learning_rate=0.1,
            secondary_learning_rate=0.5,
            gamma=0.9,
            contamination=0.1,
            smoothing=100,
            target_policy="uniform",
            policy_kwargs={"features": features, "initial_weights": 1.0},
            seed=seed,
        ).learn(100_000, callback)
        histories.append(callback.history["gradient_norm_squared"])
    first, last = np.median(histories, axis=0)
    assert first / last >= 10_000


@pytest.mark.parametrize("contamination", [0.0, 0.1])
@pytest.mark.parametrize("seed", range(3))
def test_on_bairds_counterexample_only_the_correction_keeps_it_bounded(contamination, seed):
    transitions = np.zeros((7, 2, 7))
    transitions[:, 0, :6], transitions[:, 1, 6] = 1 / 6, 1
    features = np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]])
    mdp, theta = FiniteMDP.from_arrays(transitions, np.zeros((7, 2))), np.array([1, 1, 1, 1, 1, 1, 10, 1.0])
    target, behavior = np.tile([0.0, 1.0], (7, 1)), np.tile([6 / 7, 1 / 7], (7, 1))

    def weights_after_learning(beta):
        settings = {"contamination": contamination, "target_policy": target, "behavior_policy": behavior, "seed": seed}
        policy_kwargs = {"features": features, "initial_weights": theta}
        model = linear(
            mdp.to_env(), learning_rate=0.005, secondary_learning_rate=beta, policy_kwargs=policy_kwargs, **settings
        )
        return model.learn(20_000).policy.weights.numpy()

    objective = TDCObjective(mdp, target, features, 0.99, contamination, behavior_policy=behavior)
    corrected = weights_after_learning(0.05)
    assert np.abs(corrected).max() < 20
    assert objective(corrected).value < objective(theta).value / 10_000
    assert np.abs(weights_after_learning(0.0)).max() > 1e5  # Omega stays 0, which leaves plain TD.


def test_updates_and_the_projection_worked_out_on_paper():
    steps = [(1, 10.0, False, False)]
    settings = {"learning_rate": 1, "secondary_learning_rate": 0.1, "gamma": 0.5, "contamination": 0}
    settings.update(target_policy="uniform", policy_kwargs={"initial_weights": [0, 6, 0]})
    free, bound = (linear(Scripted(steps), projection_radius=each, **settings).learn(1).policy for each in (None, 1))
    assert free.weights.tolist() == [13, 6, 0]
    assert free.secondary_weights.tolist() == [1.3, 0, 0]
    assert bound.weights.tolist() == pytest.approx(np.array([13, 6, 0]) / np.sqrt(205))
    assert bound.secondary_weights.tolist() == pytest.approx([1, 0, 0])


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_an_sb3_model_as_the_target_on_a_table(algorithm):
    mdp = random_mdp(0, 20)
    agent = algorithm("MlpPolicy", mdp.to_env(), seed=0)
    settings = {"gamma": 0.7, "contamination": 0.3, "learning_rate": "lin_0.01"}
    model = linear(mdp.to_env(), target_policy=agent, behavior_policy="uniform", **settings).learn(1_000_000)
    states = np.flatnonzero(mdp.live)
    np.testing.assert_allclose(model.predict_values(states), evaluate(mdp, agent, 0.7, 0.3).values[states], atol=0.03)
    np.testing.assert_array_equal(model.predict(states)[0], agent.predict(states, deterministic=True)[0])


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_an_sb3_model_as_the_target_on_a_box_is_frozen_and_saved(algorithm):
    agent = algorithm("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": []}, seed=0)
    observations = np.random.default_rng(0).normal(scale=100, size=(50, 4)).astype(np.float32)
    actions = agent.predict(observations, deterministic=True)[0]
    model = linear("CartPole-v1", target_policy=agent).learn(300)
    for parameter in agent.policy.parameters():
        parameter.data.zero_()
    model.save("model")
    loaded = RobustTDC.load("model")
    assert len(set(actions)) == 2
    np.testing.assert_array_equal(loaded.predict(observations)[0], actions)
    assert_same_model(loaded, model)


def test_predict_draws_from_the_target():
    model = linear(gym.make("FrozenLake-v1"), target_policy=np.tile([0.7, 0.0, 0.3, 0.0], (16, 1)))
    shares = np.bincount(model.predict(np.zeros(10_000, dtype=int))[0], minlength=4) / 10_000
    assert shares == pytest.approx([0.7, 0, 0.3, 0], abs=0.02)
    assert model.predict(0, deterministic=True)[0] == 0
    with pytest.raises(ValueError, match="predict_values"):
        model.predict_q_values(0)


@pytest.mark.parametrize("gamma", [0.9, 0.99])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_critic_finds_a_bad_state_three_wrong_moves_away(gamma, is_masked):
    # Action 0 goes home and pays 1. The others go on toward the last state, which costs 1 for ever.
    transitions, rewards = np.zeros((4, 3, 4)), np.zeros((4, 3))
    transitions[:3, 0, 0], rewards[:3, 0], transitions[3, :, 3], rewards[3] = 1, 1, 1, -1
    transitions[:3, 1:] = np.eye(4)[1:, np.newaxis]
    legal = np.tile([True, True, not is_masked], (4, 1))
    mdp = FiniteMDP.from_arrays(transitions, rewards, [1, 0, 0, 0], action_mask=legal)
    critic = linear(mdp.to_env(20), gamma=gamma, contamination=0.1, target_policy=[0] * 4).learn(300_000)
    exact = evaluate(mdp, [0] * 4, gamma, 0.1).values
    np.testing.assert_allclose(critic.predict_values(np.arange(4)), exact, atol=0.02 / (1 - gamma))


def test_without_an_adversary_a_critic_keeps_to_its_target():
    env = Scripted([(0, 0.0, False, False)] * 50, n_actions=2)
    linear(env, contamination=0, target_policy=[1, 1, 1]).learn(50)
    assert set(env.actions) == {1}


def test_a_target_sees_observations_as_it_did_in_training():
    env = VecNormalize(make_vec_env("CartPole-v1", seed=0))
    agent = linear(env, policy_kwargs={"features_kwargs": {"n_tilings": 4}}).learn(2000)
    observations = np.random.default_rng(0).normal(scale=0.1, size=(200, 4)).astype(np.float32)
    actions, _ = agent.predict(env.normalize_obs(observations), deterministic=True)
    linear("CartPole-v1", target_policy=agent).learn(20).save("critic")
    np.testing.assert_array_equal(RobustTDC.load("critic").predict(observations)[0], actions)

    with pytest.raises(ValueError, match="training=False"):
        linear(VecNormalize(make_vec_env("CartPole-v1"), training=False), target_policy=agent)
    env.training = False
    np.testing.assert_array_equal(linear(env, target_policy=agent).predict(env.normalize_obs(observations))[0], actions)


def test_the_exact_objective_of_a_critic_that_strays_is_over_the_states_that_it_visits():
    mdp, target, callback = FiniteMDP.from_env("FrozenLake-v1"), np.ones(16, dtype=int), ExactErrorCallback(1000)
    model = linear("FrozenLake-v1", target_policy=target, exploration_final_eps=0.2).learn(1000, callback)
    behavior = 0.8 * np.eye(4)[target] + 0.2 / 4
    objective = TDCObjective(mdp, target, np.eye(16), behavior_policy=behavior)
    assert callback.history["objective"][-1] == pytest.approx(objective(model.policy.weights.numpy()).value)
