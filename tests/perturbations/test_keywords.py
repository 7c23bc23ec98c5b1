"""Parameters that only a constructor reads, that lie in odd places, or whose ranges change."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from helpers import tiny
from sb3_robust import RobustPPO
from sb3_robust.robustness import DomainRandomization, ObservationNoise, list_parameters, robustness_grid


class Spring(gym.Env):
    """One step, which shows its length and pays its stiffness, as the constructor saw that."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, stiffness=1.0):
        self.stiffness = stiffness
        self._pay = float(stiffness)
        self.length = 3.0
        self.gains = [1.0, 0.0]

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.length = 3.0
        return np.float32([self.length]), {}

    def step(self, action):
        return np.float32([self.length]), self._pay + self.gains[1], True, False, {}


def make_spring(softness=1.0):
    return Monitor(Spring(1 / softness))


@pytest.fixture(autouse=True)
def spring_id(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Spring-v0", EnvSpec("Spring-v0", Spring, disable_env_checker=True, order_enforce=False)
    )


def means(env, ranges):
    return list(robustness_grid(lambda _: 0, env, ranges, 2, 2, search=False).table["mean"])


@pytest.mark.parametrize("env", [Spring, "Spring-v0", lambda: Spring(7.0), partial(Spring, stiffness=7.0)])
def test_a_keyword_makes_the_environment_again(env):
    assert means(env, {"stiffness": (2.0, 4.0)}) == [2, 4]


def test_a_functions_keywords_and_a_lists_entries_are_parameters():
    assert {"softness": 1, "gains.1": 0}.items() <= list_parameters(make_spring).items()
    assert means(make_spring, {"softness": (0.5, 2.0), "gains.1": (10, 10)}) == [12, 10.5]


@pytest.mark.parametrize("make_env", [Spring, partial(gym.make, "Spring-v0")])
def test_the_draw_that_is_reported_is_the_one_at_work_and_shows_at_once(make_env):
    env = DomainRandomization(make_env(), {"stiffness": (2.0, 3.0), "length": (0.0, 1.0)})
    for seed in (0, None, None):
        observation, info = env.reset(seed=seed)
        assert [env.step(0)[1], observation[0]] == pytest.approx(list(info["parameters"].values()))


def test_noise_leaves_a_reading_outside_its_bounds_there():
    assert ObservationNoise(Spring(), 1e-3).reset(seed=0)[0] == pytest.approx([3], abs=0.01)


def test_relative_randomizations_multiply():
    inner = DomainRandomization(Spring(2.0), {"stiffness": (3, 3, "relative")})
    env = DomainRandomization(inner, {"stiffness": (5, 5, "relative")})
    assert env.reset(seed=0)[1]["parameters"] == {"stiffness": 15}
    assert env.step(0)[1] == 30


def test_new_ranges_count_from_the_next_reset_and_from_the_nominal_value():
    env = DomainRandomization(gym.make("CartPole-v1"), {"length": (2, 2, "relative"), "masspole": (1, 1)})
    env.reset(seed=0)
    env.ranges = {"length": (4, 4, "relative"), "action_slip": (1, 1)}
    assert env.unwrapped.length == 1
    assert env.reset()[1]["parameters"] == {"length": 4, "action_slip": 1}
    assert (env.unwrapped.length, env.unwrapped.masspole) == (2, 0.1)
    env.ranges["length"] = (6, 6, "relative")
    env.reset()
    with pytest.raises(ValueError, match="lenght"):
        env.ranges = {"lenght": (1, 2)}
    assert env.unwrapped.length == 3


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
def test_ranges_are_widened_between_rollouts_under_an_adversary_and_a_privileged_critic(rollout):
    keywords = {"ranges": {"length": (0.4, 0.6)}, "adversary": 0.5}
    envs = make_vec_env("CartPole-v1", 2, seed=0, wrapper_class=DomainRandomization, wrapper_kwargs=keywords)
    model = tiny(RobustPPO, envs, privileged_critic=True, rollout=rollout).learn(40)
    envs.set_attr("ranges", {"masspole": (0.1, 0.2), "length": (2.0, 3.0)})
    before = model.policy.mlp_extractor.value_net[0].weight.detach().clone()
    model.learning_rate = 0
    model.learn(200, reset_num_timesteps=False)
    assert min(envs.get_attr("length")) >= 2
    after = model.policy.mlp_extractor.value_net[0].weight
    assert after[:, [0, 1, 2, 3, 5]].equal(before) and not after[:, 4].any()
