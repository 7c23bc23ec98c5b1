"""What users do to a RobustPPO that its compiled update must notice."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import learned_state, tiny
from sb3_robust import RobustPPO


def test_no_schedule_goes_below_zero():
    model = tiny(RobustPPO, learning_rate=lambda left: left).learn(11)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0


@pytest.mark.parametrize("network", ["policy", "adversary"])
def test_frozen_parameters_stay(network):
    model = tiny(RobustPPO, contamination=0.5)
    layer = getattr(model, network).action_net
    layer.weight.requires_grad_(False)
    weight, bias = layer.weight.clone(), layer.bias.clone()
    model.learn(20)
    assert layer.weight.equal(weight) and not layer.bias.equal(bias)


def test_an_optimizer_state_or_a_head_of_another_size_never_reaches_the_kernels():
    narrow = tiny(RobustPPO, policy_kwargs={"net_arch": [2]}).learn(10)
    model = tiny(RobustPPO)
    model.set_parameters({"policy.optimizer": narrow.get_parameters()["policy.optimizer"]}, exact_match=False)
    with pytest.raises(ValueError, match="optimizer's state"):
        model.learn(10)
    model = tiny(RobustPPO, rollout="compiled")
    model.policy.action_net = th.nn.Linear(8, 1)
    with pytest.raises(ValueError, match="layers have been replaced"):
        model.learn(10)


class ReadsTheBuffer(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        next(self.model.rollout_buffer.get())


def test_a_callback_that_reads_the_buffer_changes_nothing():
    plain, read = (
        tiny(RobustPPO, make_vec_env("Pendulum-v1", 3)).learn(60, callback)
        for callback in (lambda *_: True, ReadsTheBuffer())
    )
    np.testing.assert_equal(learned_state(plain), learned_state(read))


@pytest.mark.parametrize("rollout", ["compiled", "stepwise"])
def test_vec_normalize_clips_no_reward(rollout):
    env = VecNormalize(make_vec_env("CartPole-v1", seed=0), clip_reward=1e-3)
    model = tiny(RobustPPO, env, rollout=rollout).learn(10)
    assert model.rollout_buffer.rewards.min() > 0.1 and env.clip_reward == 1e-3


def test_a_file_of_ppo_has_no_adversary_and_goes_on_in_more_environments():
    PPO("MlpPolicy", gym.make("CartPole-v1"), n_steps=8, batch_size=8).learn(8).save("ppo")
    model = RobustPPO.load("ppo", env=make_vec_env("CartPole-v1", 2), force_reset=False)
    assert model.contamination == 0
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 24
