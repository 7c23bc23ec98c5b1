import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from helpers import ALGORITHMS, UNIFORM, assert_same_model, linear, make, tabular
from sb3_robust.common.spaces import Observations
from sb3_robust.kernels.scaling import Grid

starts, sizes = st.integers(-5, 5), st.integers(1, 3)
discretes = st.builds(spaces.Discrete, sizes, start=starts)
multi_discretes = st.lists(st.tuples(sizes, starts), min_size=1, max_size=2).map(
    lambda parts: spaces.MultiDiscrete([size for size, _ in parts], start=[start for _, start in parts])
)
finite_parts = discretes | multi_discretes | st.builds(spaces.MultiBinary, st.integers(1, 2))
boxes = st.builds(
    spaces.Box, st.sampled_from([-np.inf, -1.0]), st.sampled_from([np.inf, 2.0]), st.sampled_from([(1,), (2,), (1, 2)])
)


def composites(parts):
    lists = st.lists(parts, min_size=1, max_size=2)
    return parts | lists.map(spaces.Tuple) | lists.map(lambda each: spaces.Dict(dict(zip("ab", each, strict=False))))


class Guessing(gym.Env):
    """One-step episodes that pay for one action, and refuse any outside the space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        action_space.seed(0)
        self.observations, self.right = [observation_space.sample() for _ in range(3)], action_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observations[self.np_random.integers(3)], {}

    def step(self, action):
        assert action in self.action_space
        return self.observations[0], float(np.array_equal(action, self.right)), True, False, {}


@given(st.sampled_from(ALGORITHMS), composites(finite_parts | boxes), discretes | multi_discretes, st.integers(1, 2))
def test_every_supported_space_learns_predicts_and_saves(algorithm, observation_space, action_space, n_envs):
    env = Guessing(observation_space, action_space)
    vec_env = make_vec_env(lambda: Guessing(observation_space, action_space), n_envs)
    model = make(algorithm, vec_env, **UNIFORM).learn(500, log_interval=None)
    model.save("model")
    loaded = algorithm.load("model")
    assert_same_model(loaded, model)
    for observation in env.observations:
        assert env.step(loaded.predict(observation, deterministic=True)[0])[1] == 1
        assert loaded.predict(observation)[0] in action_space
    batch = concatenate(observation_space, env.observations, create_empty_array(observation_space, 3))
    np.testing.assert_array_equal(loaded.predict(batch, deterministic=True)[0], [env.right] * 3)
    np.testing.assert_array_equal(loaded.predict_values(batch), [*map(model.predict_values, env.observations)])


@given(composites(finite_parts))
def test_finite_observations_and_states_correspond_one_to_one(space):
    observations = Observations(space)
    grid = Grid(observations)
    restored = [observations.restore_one(point) for point in grid.all_points()]
    assert all(each in space for each in restored)
    assert [grid.locate(observations.parse(each)[0])[0] for each in restored] == list(range(grid.n_states))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_spaces_that_do_not_start_at_zero(algorithm):
    env = Guessing(spaces.Discrete(3, start=5), spaces.Discrete(3, start=-1))
    env.observations, env.right = [5, 6, 7], -1
    assert make(algorithm, env).learn(500).predict(np.array([5, 6, 7]), deterministic=True)[0].tolist() == [-1] * 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_blackjack_trains_predicts_evaluates_and_saves(algorithm):
    make(algorithm, make_vec_env("Blackjack-v1", 2), gamma=1, learning_rate=0.05).learn(30_000).save("model")
    model, stick, hit = algorithm.load("model"), 0, 1
    assert model.predict((20, 10, 0), deterministic=True)[0] == stick
    batch = (np.array([20, 11]), np.array([10, 10]), np.array([0, 0]))
    assert model.predict(batch, deterministic=True)[0].tolist() == [stick, hit]
    assert evaluate_policy(model, make_vec_env("Blackjack-v1", 2, seed=0), 2000)[0] > -0.2  # Random play gets -0.4.


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_raw_environment_accepts_the_action(algorithm, deterministic):
    env = gym.make("FrozenLake-v1")
    action, _ = make(algorithm, "FrozenLake-v1").predict(env.reset(seed=0)[0], deterministic=deterministic)
    assert env.step(action)[0] in (0, 1, 4)


@pytest.mark.parametrize("bound", [np.inf, 3.4e38])
def test_unbounded_dimensions_are_squashed(bound):
    grid = Grid(Observations(spaces.Box(-bound, bound)), bins=4)
    assert grid.locate(np.array([[-1e30], [-1.1], [-0.9], [0.9], [1.1], [1e30]])).tolist() == [0, 0, 1, 2, 3, 3]


def test_cartpole_needs_no_policy_kwargs():
    models = [tabular("CartPole-v1", seed=seed).learn(50_000) for seed in range(3)]
    returns = [evaluate_policy(model, make_vec_env("CartPole-v1", seed=0), 10)[0] for model in models]
    assert np.median(returns) > 60  # Random play gets 22.


def test_a_box_of_integers_has_a_bin_for_each_value():
    grid = Grid(Observations(spaces.Box(-3, 46, (1,), int)))
    assert grid.locate(np.arange(-3.0, 47)[:, np.newaxis]).tolist() == list(range(50))


def test_an_image_is_accepted_as_the_raw_environment_gives_it():
    env = Guessing(spaces.Box(0, 255, (3, 3, 1), np.uint8), spaces.Discrete(3))
    model = linear(env).learn(300)
    assert [model.predict(each, deterministic=True)[0] for each in env.observations] == [env.right] * 3
