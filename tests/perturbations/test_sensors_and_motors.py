"""Faults of one sensor or motor, and the lag."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_robust.robustness import ActionLag, DomainRandomization


class Echo(gym.Env):
    """It shows the action that arrived."""

    observation_space = spaces.Box(-9, 9, (3,), np.float64)
    action_space = spaces.Box(-1, 1, (3,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(3), {}

    def step(self, action):
        return np.array(action), 0.0, False, False, {}


def readings(env, n_steps=400):
    _, info = env.reset(seed=0)
    return np.array([env.step(np.full(3, 0.5))[0] for _ in range(n_steps)]), info.get("parameters")


@pytest.mark.parametrize("fault", ["observation_noise", "action_noise"])
def test_noise_on_one_entry_leaves_the_others_alone(fault):
    seen, _ = readings(DomainRandomization(Echo(), {f"{fault}.1": (0.1, 0.1)}))
    np.testing.assert_allclose(seen.std(axis=0), [0, 0.1, 0], rtol=0.15, atol=1e-12)


def test_a_pattern_gives_each_motor_its_own_draw():
    seen, drawn = readings(DomainRandomization(Echo(), {"action_gain.*": (0.5, 1.5)}), 1)
    gains = [drawn[f"action_gain.{motor}"] for motor in range(3)]
    assert len(set(gains)) == 3
    np.testing.assert_allclose(seen[0], 0.5 * np.array(gains))


class Keyed(Echo):
    observation_space = spaces.Dict(speed=spaces.Box(-9, 9, (1,), np.float64), tilt=spaces.Box(-9, 9, (2,), np.float64))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"speed": np.zeros(1), "tilt": np.zeros(2)}, {}


def test_a_sensor_is_named_by_its_key():
    first, _ = DomainRandomization(Keyed(), {"observation_noise.tilt": (1, 1)}).reset(seed=0)
    assert not first["speed"].any() and first["tilt"].all()


def test_an_entry_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="names no sensor"):
        DomainRandomization(Echo(), {"observation_bias.3": (0, 1)})


@pytest.mark.parametrize("steps", [0, 2.5])
def test_a_lag_follows_a_step_with_its_time_constant(steps):
    env = ActionLag(Echo(), steps)
    env.reset(seed=0)
    seen = np.array([env.step(np.full(3, action))[0] for action in [0.0] + 6 * [0.5]])[1:]
    left = np.exp(-np.arange(1, 7) / steps) if steps else 0
    np.testing.assert_allclose(seen[:, 0], 0.5 * (1 - left))
