"""The statistics of observations and rewards go wherever the parameters go, and never hold NaN."""

import copy
import os
import signal
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from helpers import tabular, tiny
from sb3_robust import RobustDQN, RobustPPO, RobustQLearning, export_onnx
from sb3_robust.robustness import ActionSlip, robustness_curve


class Scales(gym.Env):
    """One step, which pays 50 for saying whether it shows 70 or 90."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)
    n_resets_to_nan = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_heavy = self.np_random.integers(2)
        self.n_resets_to_nan -= 1
        return np.float32([np.nan if self.n_resets_to_nan == 0 else 70 + 20 * self.is_heavy]), {}

    def step(self, action):
        return np.float32([80]), 50.0 * (action == self.is_heavy), True, False, {}


def normalized(make_env=Scales, **settings):
    return VecNormalize(make_vec_env(make_env, seed=0), **settings)


def score(model):
    return robustness_curve(model, Scales, ActionSlip, [0], 20).means[0]


@pytest.fixture(scope="module")
def trained():
    return tabular(normalized(clip_obs=3)).learn(500)


def by_load(model, env):
    model.save("model")
    return RobustQLearning.load("model", env=env)


def by_file(model, env):
    model.save("model")
    other = tabular(env)
    other.set_parameters("model")
    return other


def by_dict(model, env):
    other = tabular(env)
    other.set_parameters(model.get_parameters())
    return other


def by_set_env(model, env):
    other = copy.deepcopy(model)
    other.set_env(env)
    return other


@pytest.mark.parametrize("carry", [by_load, by_file, by_dict, by_set_env])
def test_a_used_vec_normalize_gets_the_models_statistics(trained, carry):
    env = normalized()
    env.reset()
    model = carry(trained, env)
    own = trained.get_env()
    assert (env.obs_rms.mean, env.ret_rms.var, env.clip_obs) == (own.obs_rms.mean, own.ret_rms.var, 3)
    assert score(model) == 50


def test_a_copy_and_a_policy_saved_alone_keep_them(trained):
    trained.policy.save("policy.pth")
    assert score(type(trained.policy).load("policy.pth")) == score(trained.policy) == 50
    assert score(copy.deepcopy(trained).learn(50, reset_num_timesteps=False)) == 50


@pytest.mark.parametrize("algorithm", [RobustPPO, RobustDQN])
def test_a_model_of_raw_observations_does_not_go_on_under_z_scores(algorithm):
    model = tiny(algorithm, normalized(norm_obs=False)).learn(20)
    model.set_env(normalized())
    with pytest.raises(ValueError, match="takes raw observations"):
        model.learn(20)


def workers():
    return SubprocVecEnv([lambda: wrappers.NormalizeObservation(Scales())] * 2, start_method="fork")


def test_ctrl_c_under_workers_leaves_a_model_whose_statistics_new_workers_get():
    def press_ctrl_c(_locals, _globals):
        if model.num_timesteps < 600:
            return True
        for process in env.processes:
            os.kill(process.pid, signal.SIGINT)
        raise KeyboardInterrupt

    env = workers()
    model = tabular(env)
    with pytest.raises(KeyboardInterrupt):
        model.learn(1000, press_ctrl_c)
    with closing(workers()) as new:
        assert score(by_load(model, new)) == 50
        assert new.get_attr("obs_rms")[1].mean == pytest.approx([80], abs=2)


def test_the_unknown_wrappers_of_closed_workers_are_not_left_out_of_an_export():
    with closing(workers()) as env:
        model = A2C("MlpPolicy", env)
    with pytest.raises(ValueError, match="has been closed"):
        export_onnx(model, "policy.onnx")


def glitching():
    env = Scales()
    env.n_resets_to_nan = 30
    return env


@pytest.mark.parametrize("algorithm", [RobustQLearning, RobustDQN, RobustPPO])
@pytest.mark.parametrize(
    "make_env", [lambda: normalized(glitching), lambda: wrappers.NormalizeObservation(glitching())]
)
def test_nan_does_not_stay_in_the_statistics(algorithm, make_env):
    model = tiny(algorithm, make_env())
    with pytest.raises(ValueError, match="not finite"):
        model.learn(100)
    env = model.learn(50).get_env()
    statistics = env.obs_rms if isinstance(env, VecNormalize) else env.get_attr("obs_rms")[0]
    assert statistics.mean == pytest.approx([80], abs=5)
