import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from helpers import ALGORITHMS, Scripted, learned_state, linear, make, tabular

REFUSED = (ValueError, TypeError)
both = pytest.mark.parametrize("algorithm", ALGORITHMS)


@both
@pytest.mark.parametrize(("name", "value"), [("exploration_final_eps", 2), ("rollout", "fast"), ("use_masking", "yes")])
def test_a_bad_setting_is_named(algorithm, name, value):
    with pytest.raises(REFUSED, match=name):
        make(algorithm, "FrozenLake-v1", **{name: value})
    model = make(algorithm, "FrozenLake-v1").learn(100)
    before = learned_state(model)
    setattr(model, name, value)
    with pytest.raises(REFUSED, match=name):
        model.learn(100)
    np.testing.assert_equal(learned_state(model), before)


@both
def test_habits_from_dqn_are_answered_with_what_to_write(algorithm):
    with pytest.raises(ValueError, match=f'Write "{next(iter(algorithm.policy_aliases))}"'):
        algorithm("MlpPolicy", "FrozenLake-v1")
    with pytest.raises(TypeError, match=r"buffer_size.*Remove it"):
        make(algorithm, "FrozenLake-v1", buffer_size=1000)
    with pytest.raises(TypeError, match=r"net_arch.*Remove it"):
        make(algorithm, "FrozenLake-v1", policy_kwargs={"net_arch": [64]})


@both
@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
def test_a_schedule_that_turns_bad_stops_training_there(algorithm, rollout):
    model = make(algorithm, "Taxi-v4", rollout=rollout, learning_rate=lambda left: 0.1 if left > 0.4565 else np.nan)
    with pytest.raises(ValueError, match="learning_rate"):
        model.learn(2000)
    assert model.num_timesteps == 1087


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy_kwargs": {"features": np.ones((15, 2))}}, r"shape \(16, d\)"),
        ({"policy_kwargs": {"features": np.full((16, 2), np.nan)}}, "finite"),
        ({"policy_kwargs": {"features": lambda state: 1.0}}, "vector"),
        ({"policy_kwargs": {"features": lambda state: [1.0] * (state + 1)}}, "shape"),
        ({"policy_kwargs": {"features": "tile"}}, "'tiles'"),
        ({"policy_kwargs": {"features": "tiles", "features_kwargs": {"n_tiling": 4}}}, "Did you mean 'n_tilings'"),
        ({"policy_kwargs": {"initial_weights": [1, 2]}}, "initial_weights"),
        ({"target_policy": np.ones((16, 3)) / 3}, "shape"),
        ({"target_policy": np.ones((16, 4))}, "summing to 1"),
        ({"target_policy": "uniform", "behavior_policy": [0] * 16}, "cover"),
        ({"target_policy": "uniform", "uncertainty_set": "action"}, "uncertainty_set"),
        ({"behavior_policy": "uniform"}, "needs a target_policy"),
        ({"uncertainty_set": "adjacent"}, "uncertainty_set"),
        ({"uncertainty_set": "action."}, "must be one of"),
        ({"smoothing": 0}, "smoothing"),
        ({"projection_radius": -1}, "projection_radius"),
        ({"n_anchors": 0}, "n_anchors"),
        ({"sharing": 1}, "sharing"),
    ],
)
def test_bad_settings_of_tdc(options, cause):
    with pytest.raises(REFUSED, match=cause):
        linear("FrozenLake-v1", **options).learn(10)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bins": 10**6}, "too large"),
        ({"bins": [3, 3]}, "4 of them"),
        ({"bins": 0}, "bins"),
        ({"low": 1, "high": -1}, "low must be below high"),
        ({"initial_value": np.inf}, "initial_value"),
    ],
)
def test_bad_settings_of_the_table(options, cause):
    with pytest.raises(ValueError, match=cause):
        tabular("CartPole-v1", policy_kwargs=options)


@both
def test_a_table_past_the_limit_is_refused_before_it_is_allocated(algorithm):
    with pytest.raises(ValueError, match="limit is 100,000,000"):
        make(algorithm, Scripted([], spaces.MultiDiscrete([1000] * 10)))


@both
def test_a_broken_table_never_reaches_the_compiled_loop(algorithm):
    env = gym.make("FrozenLake-v1")
    env.unwrapped.P[14][2] = [(1.0, 99, 0.0, False)]
    with pytest.raises(ValueError, match="outside 0 to 15"):
        make(algorithm, env, rollout="compiled").learn(1000)


@pytest.mark.parametrize("name", ["target_policy", "behavior_policy", "n_anchors", "policy_kwargs"])
def test_an_assignment_that_cannot_take_effect_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} cannot change"):
        setattr(linear("FrozenLake-v1"), name, "uniform")
