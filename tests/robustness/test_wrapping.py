"""A model is scored as it saw and acted in training, or refused by the name of the wrapper that is missing."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from helpers import tabular, tiny
from sb3_robust import RobustQLearning, RobustSAC
from sb3_robust.robustness import ActionSlip, robustness_curve


class Thermometer(gym.Env):
    """One step, which pays 1 for saying whether it shows 300 or 310."""

    observation_space, action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_hot = self.np_random.integers(2)
        return np.float32([300 + 10 * self.is_hot]), {}

    def step(self, action):
        return np.float32([300 + 10 * self.is_hot]), float(action == self.is_hot), True, False, {}


def normalized():
    return wrappers.NormalizeObservation(Thermometer())


def score(model, env=Thermometer, **options):
    return robustness_curve(model, env, ActionSlip, [0], 30, **options).means[0]


@pytest.mark.parametrize(
    "make_env",
    [
        normalized,
        lambda: VecNormalize(make_vec_env(Thermometer, 2)),
        lambda: VecFrameStack(VecNormalize(make_vec_env(Thermometer)), 2),
        lambda: SubprocVecEnv([normalized] * 2, start_method="fork"),
    ],
)
def test_a_model_loaded_alone_has_its_statistics(make_env):
    with closing(make_env()) as env:
        tabular(env).learn(1000).save("model")
    RobustQLearning.load("model").save("again")
    assert score(RobustQLearning.load("again")) == 1


def test_a_new_normalizer_gets_the_models_statistics():
    tabular(normalized()).learn(1000).save("model")
    assert score(RobustQLearning.load("model"), normalized) == 1
    tabular(VecNormalize(make_vec_env(Thermometer))).learn(1000).save("model")
    model = RobustQLearning.load("model", env=VecNormalize(make_vec_env(Thermometer)))
    assert model.get_vec_normalize_env().obs_rms.mean == pytest.approx([305], abs=1)


def test_statistics_that_are_known_to_be_lost_are_refused():
    A2C("MlpPolicy", VecNormalize(make_vec_env(Thermometer))).learn(5).save("scaled")
    A2C("MlpPolicy", normalized()).learn(5).save("wrapped")
    with closing(SubprocVecEnv([normalized], start_method="fork")) as env:
        closed = A2C("MlpPolicy", env).learn(5)
        score(closed)
    for model, env in (
        (A2C.load("scaled"), Thermometer),
        (A2C.load("scaled", env=VecNormalize(make_vec_env(Thermometer))), Thermometer),
        (A2C.load("wrapped"), normalized),
        (closed, Thermometer),
    ):
        with pytest.raises(ValueError, match="statistics"):
            score(model, env)
    with pytest.raises(ValueError, match="takes observations from"):
        score(A2C.load("wrapped"))


def test_rescaled_actions_are_applied_where_the_environment_does_not():
    def rescaled():
        return wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=9), np.float32(5), np.float32(6))

    model = tiny(RobustSAC, rescaled())
    assert score(model, lambda: gym.make("Pendulum-v1", max_episode_steps=9)) == pytest.approx(score(model, rescaled))


class Contrary(gym.Wrapper):
    def step(self, action):
        action = 1 - action
        return self.env.step(action)


class Doubled(gym.Wrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        observation[0] *= 2
        return observation, info


class Repeated(gym.Wrapper):
    def step(self, action):
        for _ in range(2):
            result = self.env.step(action)
        return result


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward - 0.1 * action, terminated, truncated, info | {"shaped": True}


@pytest.mark.parametrize("wrapper", [Contrary, Doubled, Repeated])
def test_a_wrapper_that_cannot_be_applied_is_refused_by_name(wrapper):
    tabular(wrapper(Thermometer())).save("model")
    model = RobustQLearning.load("model")
    with pytest.raises(ValueError, match=f"{wrapper.__name__}.*already_wrapped"):
        score(model)
    assert 0 < score(model, lambda: wrapper(Thermometer())) < 1 and 0 < score(model, already_wrapped=True) < 1


def test_wrappers_that_leave_observations_and_actions_alone_are_not_refused():
    env = Shaped(wrappers.RecordEpisodeStatistics(wrappers.ClipReward(ActionSlip(normalized(), 0.1), 0, 1)))
    assert score(tabular(env).learn(1000)) == 1
