"""The quick path over Python environments, in one process and in several."""

import os
import signal

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_robust import RobustPPO
from sb3_robust.robustness import episodes, record, robustness_grid

EVERY_KIND = {
    "body_mass.torso": (0.8, 1.2, "relative"),
    "body_ipos.*.x": (-0.01, 0.01, "added"),
    "geom_friction.floor": (2, 3, "log"),
    "actuator_gear.*": (0.8, 1.1, "relative", "shared"),
    "wind.x": (-2, 2),
    "density": (0, 2),
    "forward_reward_weight": (0.5, 2),
    "observation_noise.3": (0, 0.1),
    "observation_bias.*": (-0.01, 0.01),
    "action_gain.*": (0.8, 1.1),
    "action_noise": (0, 0.1),
    "action_lag": (0, 3),
    "action_slip": (0, 0.1),
    "stuck_action": (0, 0.1),
    "delayed_action": (0, 2),
    "delayed_observation": (0, 2),
    "push": (0, 20),
}


def hopper(forward_reward_weight=1.0):
    return gym.make("Hopper-v5", forward_reward_weight=forward_reward_weight, max_episode_steps=25)


def wrapped_hopper(forward_reward_weight=1.0):
    env = gym.wrappers.TransformReward(hopper(forward_reward_weight), lambda reward: 2 * reward)
    return gym.wrappers.TransformObservation(env, np.tanh, env.observation_space)


@pytest.mark.parametrize("make", [hopper, wrapped_hopper])
def test_on_mujoco_the_quick_and_the_stepwise_path_agree_under_every_kind_of_range(make, monkeypatch):
    def collect(rollout):
        model = RobustPPO(
            "MlpPolicy", make, ranges=EVERY_KIND, n_envs=2, n_steps=64, batch_size=64, rollout=rollout, seed=0
        )
        model.train = lambda: None
        return model.learn(1)

    quick = collect("compiled")
    actions = iter(th.tensor(quick.rollout_buffer.actions))
    monkeypatch.setattr(type(quick.policy.action_dist), "get_actions", lambda *_, **__: next(actions))
    stepwise = collect("stepwise")
    for name in ("observations", "rewards", "episode_starts", "advantages"):
        found, expected = (getattr(each.rollout_buffer, name) for each in (quick, stepwise))
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, err_msg=name)
    assert [each["l"] for each in quick.ep_info_buffer] == [each["l"] for each in stepwise.ep_info_buffer]
    assert len(quick.ep_info_buffer) >= 4


def test_scoring_takes_the_quick_path_and_gives_the_plain_loops_returns(monkeypatch):
    model = RobustPPO("MlpPolicy", hopper, ranges=EVERY_KIND, n_envs=2, n_steps=32, batch_size=64, seed=0).learn(64)
    ranges = {name: EVERY_KIND[name] for name in ("body_mass.torso", "action_lag", "observation_noise.3")}
    with monkeypatch.context() as patch:
        patch.delattr(episodes, "play_model")
        grid = robustness_grid(model, hopper, ranges, 0, 2, search=False, costs=["reward_ctrl"])
    row = grid.table.iloc[-1]
    point = {"body_mass.torso": (1.2, "relative"), "action_lag": 3, "observation_noise.3": 0.1}
    steps = record(model, hopper, point, 2)
    assert row["mean"] == pytest.approx(steps["reward"].sum() / 2, rel=1e-4)
    assert row["cost reward_ctrl"] == pytest.approx(steps["info_reward_ctrl"].sum() / 2, rel=1e-3)


class Fragile(gym.Env):
    observation_space = spaces.Box(-9, 9, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, size=1.0):
        self.size, self.mishap, self._count = size, None, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._count = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self._count += 1
        if self.mishap == "error":
            raise RuntimeError("the valve is stuck")
        if self.mishap == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.mishap == "interrupt":
            self.mishap = None
            os.kill(os.getppid(), signal.SIGINT)
        return self.np_random.random(1, np.float32), -abs(float(action[0]) - self.size), self._count == 7, False, {}


def in_processes(n_jobs):
    return RobustPPO(
        "MlpPolicy",
        Fragile,
        ranges={"action_gain": (0.5, 1)},
        n_envs=4,
        n_steps=64,
        batch_size=64,
        n_jobs=n_jobs,
        seed=0,
    )


class Counting(BaseCallback):
    n_episodes = 0

    def _on_step(self):
        self.n_episodes += sum("episode" in info for info in self.locals["infos"])
        return True


def test_processes_learn_what_one_does_and_each_mishap_ends_cleanly():
    before = set(psutil.Process().children())
    model = in_processes(2).learn(256)
    th.testing.assert_close(
        model.policy.state_dict(), in_processes(1).learn(256).policy.state_dict(), rtol=0, atol=1e-5
    )
    assert len(set(psutil.Process().children()) - before) == 2
    callback = Counting()
    model.learn(256, callback)
    assert callback.n_episodes == 4 * (64 // 7)
    mishaps = {
        "error": (RuntimeError, "stuck"),
        "death": (Exception, "process"),
        "interrupt": (KeyboardInterrupt, None),
    }
    for mishap, (error, words) in mishaps.items():
        model.env.env_method("set_wrapper_attr", "mishap", mishap, indices=[3])
        with pytest.raises(error, match=words):
            model.learn(100_000)
        assert set(psutil.Process().children()) <= before
        model.save("model")
        assert RobustPPO.load("model").n_jobs == 2
