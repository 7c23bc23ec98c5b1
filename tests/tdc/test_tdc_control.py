import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

from helpers import UNIFORM, Scripted, assert_same_model, learned_state, linear, random_mdp
from sb3_robust.envs import Simulator
from sb3_robust.planning import FiniteMDP, evaluate, solve
from sb3_robust.robustness import ActionSlip, robustness_curve
from sb3_robust.tdc.learner import LinearLearner


class DenseLearner:
    """The equations of docs/guides/tdc.md with whole vectors, as a callback that follows the model's transitions."""

    def __init__(self, model, features):
        self.model, self.features, self.live, self.any_terminated = model, features, [], False
        self.theta = model.policy.weights.numpy().copy()
        self.omega = np.zeros_like(self.theta)

    def phi(self, state, action):
        return np.outer(np.eye(len(self.theta))[action], self.features[state])

    def value_gradient(self, state):
        slip = self.model.contamination * (self.model.uncertainty_set == "action")
        q_values = self.theta @ self.features[state]
        return (1 - slip) * self.phi(state, q_values.argmax()) + slip * self.phi(state, q_values.argmin())

    def worst(self):
        gradients = np.array([0 * self.theta] * self.any_terminated + [*map(self.value_gradient, self.live)])
        values, rho = (gradients * self.theta).sum(axis=(1, 2)), self.model.smoothing
        if rho is None:
            return values.min(), gradients[values.argmin()]
        return -logsumexp(-rho * values) / rho, np.tensordot(softmax(-rho * values), gradients, 1)

    def __call__(self, scope, _globals):
        model, state, info = self.model, scope["obs"][0], scope["infos"][0]
        terminated = bool(scope["dones"][0] and not info["TimeLimit.truncated"])
        self.live, self.any_terminated = list({*self.live, state}), self.any_terminated or terminated
        phi = self.phi(state, scope["actions"][0])
        ahead = self.value_gradient(info.get("terminal_observation", scope["new_obs"][0])) * (not terminated)
        jump, (worst, worst_gradient) = model.contamination * (model.uncertainty_set == "global"), self.worst()
        future = (1 - jump) * np.vdot(ahead, self.theta) + jump * worst
        error = float(scope["rewards"][0]) + model.gamma * future - np.vdot(phi, self.theta)
        expected, bracket = np.vdot(phi, self.omega), (1 - jump) * ahead + jump * worst_gradient
        step = model.learning_rate * (error * phi - model.gamma * bracket * expected)
        self.theta += step + model.sharing * (step.sum(axis=0) - step)
        decay = model.regularization * self.omega * (phi != 0)
        self.omega += model.secondary_learning_rate * ((error - expected) * phi - decay)
        for vector in (self.theta, self.omega):
            vector *= min(1.0, (model.projection_radius or np.inf) / max(np.linalg.norm(vector), 1e-300))
        return True


@given(
    st.integers(0, 1000),
    st.sampled_from([("action", None), ("global", None), ("global", 3.0)]),
    st.sampled_from([None, 0.05, 2.0]),
    st.booleans(),
    st.sampled_from([0.0, 0.7]),
)
def test_the_kernel_follows_the_equations(seed, set_and_smoothing, radius, one_hot, sharing):
    generator = np.random.default_rng(seed)
    features = np.eye(6) if one_hot else generator.uniform(size=(6, 4)) / 2
    initial = generator.normal(size=(3, features.shape[1]))
    model = linear(
        random_mdp(seed, 5).to_env(),
        learning_rate=0.2,
        secondary_learning_rate=0.1,
        contamination=0.3,
        uncertainty_set=set_and_smoothing[0],
        smoothing=set_and_smoothing[1],
        projection_radius=radius,
        sharing=sharing,
        policy_kwargs={"features": "one_hot" if one_hot else features, "initial_weights": initial},
        seed=seed,
    )
    dense = DenseLearner(model, features)
    model.learn(300, dense, log_interval=None)
    np.testing.assert_allclose(model.policy.weights, dense.theta, atol=1e-9)
    np.testing.assert_allclose(model.policy.secondary_weights, dense.omega, atol=1e-9)


@pytest.mark.parametrize("uncertainty_set", ["global", "action"])
@pytest.mark.parametrize("seed", range(3))
def test_one_hot_features_reach_the_exact_table(uncertainty_set, seed):
    mdp = random_mdp(seed, 20)
    settings = {"gamma": 0.8, "contamination": 0.3, "uncertainty_set": uncertainty_set, "learning_rate": "lin_0.01"}
    model = linear(mdp.to_env(), seed=seed, **settings, **UNIFORM).learn(1_000_000, log_interval=None)
    robust, ordinary = (
        np.abs(model.predict_q_values(np.arange(6)) - solve(mdp, 0.8, level, uncertainty_set).q_values)[mdp.live].max()
        for level in (0.3, 0.0)
    )
    assert robust < min(0.05, ordinary / 5)


def test_the_defaults_balance_the_pole():
    models = [linear("CartPole-v1", seed=seed).learn(300_000, log_interval=None) for seed in range(3)]
    assert np.median([robustness_curve(model, "CartPole-v1", ActionSlip, [0], 40).means[0] for model in models]) >= 475


def test_the_defaults_end_near_the_optimum_of_a_noisy_table():
    lake = FiniteMDP.from_env("FrozenLake8x8-v1")
    models = [linear("FrozenLake8x8-v1", seed=seed).learn(1_000_000, log_interval=None) for seed in range(4)]
    values = [evaluate(lake, model, 0.99, 0.01).start_value for model in models]
    assert np.mean(values) > 0.97 * solve(lake, 0.99, 0.01).start_value


def scatter(state, parameters, rng):
    for dimension in range(len(state)):
        state[dimension] = rng.uniform(-1, 1)


def compare_two(state, action, parameters, rng):
    return 1.0 * (action == (state[1] * state[-2] > 0)), True


@pytest.mark.parametrize("n_dimensions", [6, 12])
def test_the_default_features_find_two_dimensions_among_many(n_dimensions):
    model = linear(Simulator(scatter, compare_two, spaces.Box(-1, 1, (n_dimensions,)), spaces.Discrete(2)))
    points = np.random.default_rng(0).uniform(-1, 1, (1000, n_dimensions))
    actions, _ = model.learn(100_000, log_interval=None).predict(points, deterministic=True)
    assert np.mean(actions == (points[:, 1] * points[:, -2] > 0)) > 0.9


def steer(state, action, parameters, rng):
    """A puck's position, and then its velocity. Each step pays for being near the middle."""
    n_axes = len(state) // 2
    state[n_axes + action // 2] += 0.4 * (action % 2) - 0.2
    distance = 0.0
    for axis in range(n_axes):
        state[n_axes + axis] = min(max(0.9 * state[n_axes + axis], -1.0), 1.0)
        state[axis] = min(max(state[axis] + 0.2 * state[n_axes + axis], -1.0), 1.0)
        distance += abs(state[axis]) / n_axes
    return 1 - distance, False


@pytest.mark.parametrize(("n_dimensions", "n_steps"), [(6, 250_000), (10, 500_000)])
def test_the_defaults_steer_in_many_dimensions_and_their_values_stay_possible(n_dimensions, n_steps):
    def puck():
        return Simulator(scatter, steer, spaces.Box(-1, 1, (n_dimensions,)), spaces.Discrete(n_dimensions), None, 100)

    model = linear(puck()).learn(n_steps, log_interval=None)
    assert robustness_curve(model, puck, ActionSlip, [0], 20).means[0] > 80  # Random actions give about 33.
    assert 0 < model.predict_values(np.zeros(n_dimensions)) < 1 / (1 - model.gamma)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCar-v0"])
def test_passing_over_anchors_that_cannot_be_the_worst_changes_nothing(env_id, monkeypatch):
    quick = linear(env_id, contamination=0.2).learn(30_000)
    make_anchors = LinearLearner._make_anchors
    monkeypatch.setattr(
        LinearLearner, "_make_anchors", lambda *given: make_anchors(*given)._replace(lower_bounds=np.zeros(0))
    )
    assert_same_model(linear(env_id, contamination=0.2).learn(30_000), quick)


def test_anchors_of_a_box_are_a_uniform_sample_of_the_visited_states():
    steps = [(np.array([step / 4000]), 0.0, False, False) for step in range(4000)]
    env = Scripted(steps, spaces.Box(0, 1, dtype=np.float64), start=np.zeros(1))
    model = linear(env, n_anchors=400, policy_kwargs={"features": lambda observation: observation}).learn(4000)
    anchors = model.policy.anchor_features()[1].ravel()
    assert len(set(anchors)) == 400
    assert np.histogram(anchors, 4, (0, 1))[0] == pytest.approx([100] * 4, abs=35)


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
def test_divergence_names_the_cures_and_leaves_finite_weights(rollout):
    model = linear(gym.make("Taxi-v4"), learning_rate=50, secondary_learning_rate=50, rollout=rollout)
    with pytest.raises(ValueError, match=r"learning_rate .* secondary_learning_rate .* projection_radius"):
        model.learn(1_000_000)
    assert all(np.isfinite(value).all() for value in learned_state(model).values())
    model.projection_radius = 10
    assert model.learn(5000).policy.weights.norm() <= 10 + 1e-9
